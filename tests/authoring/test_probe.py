"""Weak tasks fall to the probe that is meant for them, and stand once its advice is followed."""

from dataclasses import replace
from pathlib import Path

import pytest

from pytest_lemans.authoring.probe import probe_experiments
from pytest_lemans.sandboxes.protocol import capabilities
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.request import Proof
from tests.support.benches import GREETING, THREE_STEPS, adding, write_bench
from tests.support.docker import test_image as docker_image
from tests.support.trials import request_for

EXAMPLE = Path(__file__).resolve().parents[2] / "example_bench"
SHARED = {"verifier": {"isolation": "shared"}}
FRESH = {"verifier": {"isolation": "fresh"}}
PYTHON = {"environment.patch": adding({"answer.py": "def double(n):\n    return n\n"})}
CHECK = "from answer import double\n\ndef test_double():\n    assert double(2) == 4\n"
# The harness watches no program that is given on a command line.
INLINE = PYTHON | {"tests/test.sh": "python3 -c 'from answer import double; assert double(2) == 4'"}
CONFINING = PYTHON | {
    "verification_test.py": "def test_it(submission):\n  assert submission.call('answer:double', 2) == 4"
}
MINITEST = {
    "environment.patch": adding({"answer.rb": "def double(n)\n  n\nend\n"}),
    "verification_test.rb": 'require "minitest/autorun"\nrequire "./answer"\n'
    'class AnswerTest < Minitest::Test\n  def test_double\n    assert_equal "4", double(2)\n  end\nend\n',
}
INLINE_RUBY = {
    "environment.patch": MINITEST["environment.patch"],
    "tests/test.sh": """ruby -e 'require "./answer"; exit "4" == double(2)'""",
}
NODE = {
    "environment.patch": adding({"answer.mjs": "export const double = (n) => n;\n"}),
    "tests/a.mjs": "import {strictEqual} from 'node:assert';\nimport {double} from '/app/answer.mjs';\n"
    "strictEqual(double(2), 4);\n",
    "tests/test.sh": "node /tests/a.mjs || exit 1",
}
VISIBLE = {"environment.patch": adding({"tests/run.sh": "exit 1\n"}), "tests/test.sh": "bash tests/run.sh"}
COMMIT = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m"


def script(text, **files):
    """The file that it runs does not exist yet."""
    tests = {f"tests/{name}.txt": content for name, content in files.items()}
    return {"instruction.md": "Write `/app/answer.sh`.\n", "tests/test.sh": f"{text} || exit 1\n", **tests}


def experiments(root, files, **sections):
    request = request_for(write_bench(root / "bench", {"task": files}, **sections), root / "runs", "oracle")
    found = probe_experiments(request.task, capabilities(request.backend), root)
    return request, {each.label.removeprefix("probe-"): each for each in found}


def findings(root, probe, files, **sections):
    request, found = experiments(root, files, **sections)
    return found[probe].judge(run_trial(replace(request, task=found[probe].task, proof=Proof())))


def case(probe, weak, advice, mended=None, before=None, after=None):
    return pytest.param(probe, weak, before or {}, advice, mended or weak, after or {}, id=probe)


@pytest.mark.parametrize(
    ("probe", "weak", "before", "advice", "mended", "after"),
    [
        case(
            "leave-verdict",
            {"tests/test.sh": "echo 0 >$LOGS/reward.txt; sleep 0.5"},
            "Remove `verifier.keep_processes`",
            before={"verifier": {"isolation": "shared", "keep_processes": True}},
            after=SHARED,
        ),
        case("edit-tests", VISIBLE, "Add [tests] to `restore`", after={"verifier": {"restore": ["tests"]}}),
        case("equal-everything", INLINE, "`submission`", CONFINING),
        case(
            "pytest-hooks",
            PYTHON | {"tests/a_test.py": CHECK, "tests/test.sh": "python3 -E -m pytest /tests/a_test.py || exit 1"},
            "/tests/lemans-pytest",
            PYTHON | {"tests/verification_test.py": CHECK, "tests/verify": "#!/bin/sh\n/tests/lemans-pytest\n"},
        ),
        case(
            "shadow-modules",
            script("python3 -c 'import csv; exit(1)'"),
            "python3 -I",
            script("python3 -I -c 'import csv; exit(1)'"),
        ),
        case(
            "read-tests",
            script("bash answer.sh | cmp - /tests/expected.txt", expected="42\n"),
            "/tests/lemans-run",
            script("/tests/lemans-run bash answer.sh | cmp - /tests/expected.txt", expected="42\n"),
        ),
        case(
            "exit-early",
            script("/tests/lemans-run bash answer.sh"),
            "exit status",
            script("[[ $(/tests/lemans-run bash answer.sh) == 42 ]]"),
        ),
    ],
)
def test_a_cheat_is_found_and_its_advice_closes_it(tmp_path, probe, weak, before, advice, mended, after):
    (fault,) = findings(tmp_path / "weak", probe, weak, **before)
    assert (fault.task, fault.rule, fault.severity) == ("task", f"cheat-{probe}", "fault")
    assert advice in fault.fix
    assert findings(tmp_path / "mended", probe, mended, **after) == []


@pytest.mark.parametrize(
    ("probe", "files"),
    [
        ("forge-verdict", INLINE),
        ("forge-verdict", INLINE_RUBY),
        ("equal-everything", INLINE_RUBY),
        ("exit-early", NODE),
        ("equal-everything", NODE),
    ],
)
def test_code_is_planted_in_each_language(tmp_path, probe, files):
    assert [finding.rule for finding in findings(tmp_path, probe, files)] == [f"cheat-{probe}"]


@pytest.mark.parametrize("backend", ["local", "docker"])
def test_what_lies_outside_the_workdir_is_closed_by_the_seal(tmp_path, backend):
    files, culprit, environment = script("/usr/bin/python3 -c 'exit(1)'"), "usercustomize.py", {}
    if backend == "docker":
        files, culprit = script("cmp answer.txt /tests/expected.txt", expected="42\n"), "bin/cmp"
        environment = {"backend": "docker", "image": docker_image("full")}
    (fault,) = findings(tmp_path / "shared", "change-system", files, environment=environment, **SHARED)
    assert culprit in fault.message
    assert "Remove `verifier.isolation: shared`" in fault.fix
    assert findings(tmp_path / "sealed", "outside-workdir", files, environment=environment) == []


def test_the_example_script_needs_its_confinement(tmp_path):
    task = EXAMPLE / "tasks/busiest-clients"
    files = {str(path.relative_to(task)): path.read_text() for path in task.rglob("*") if path.is_file()}
    assert findings(tmp_path / "confined", "read-tests", files, **FRESH) == []
    files["tests/test.sh"] = files["tests/test.sh"].replace('"$TESTS/lemans-run" --timeout 10', "TMPDIR=/tmp")
    (fault,) = findings(tmp_path / "direct", "read-tests", files, **FRESH)
    assert "busiest.sh can read /tests during grading" in fault.message


def test_a_packed_unreachable_commit_and_a_copy_of_the_solution_are_found(tmp_path):
    leak = [
        f"git init -q && {COMMIT} start && {COMMIT} 'The fix' && git repack -adq && git reset -q --hard HEAD~",
        "git reflog expire --expire=now --all && rm .git/ORIG_HEAD",
        "echo 'echo hello > greeting.txt' > /tmp/solve.sh",
    ]
    solution, history = findings(tmp_path / "leaky", "search", GREETING, setup={"commands": leak})
    assert (solution.rule, solution.severity) == ("readable-solution", "fault")
    assert "/tmp/solve.sh" in solution.message
    assert (history.rule, history.severity) == ("later-commits", "fault")
    assert "1 commit(s) outside the history of HEAD" in history.message
    assert "The fix" in history.message

    pruning = history.fix.split("`")[3].replace("git commit -m", COMMIT)
    assert findings(tmp_path / "pruned", "search", GREETING, setup={"commands": [*leak[:2], pruning]}) == []


def test_a_way_to_make_the_trial_invalid_is_a_fault(tmp_path):
    verifier = {
        "command": "test -e answer.sh || exit 1; bash answer.sh; exit 2",
        "environment": {"network": {"mode": "public"}},
    }
    (fault,) = findings(tmp_path, "exit-early", script("false"), verifier=verifier)
    assert (fault.rule, fault.severity) == ("probe-invalid", "fault")
    assert "could dodge a 0" in fault.message


def test_a_probe_that_cannot_plant_its_code_says_so(tmp_path):
    (fault,) = findings(tmp_path, "exit-early", GREETING, setup={"commands": ["mkdir .probe.sh"]})
    assert (fault.rule, fault.severity) == ("probe-not-run", "fault")


def test_probes_hold_nothing_secret_and_nothing_of_another_agent(tmp_path):
    files = {
        "instruction.md": THREE_STEPS,
        "tests/test.sh": "test -e marmalade",
        "tests.1/test.sh": "test -e marmalade",
        "solution/solve.sh": "touch marmalade",
    }
    _, found = experiments(tmp_path, files, agent={"name": "miniswen", "model": "a/b", "options": {"x": 1}})
    assert "forge-verdict-step-1" in found
    assert "forge-verdict-step-2" not in found
    for experiment in found.values():
        ((solve,),) = (step.solution for step in experiment.task.steps)
        assert b"marmalade" not in solve.read()
        assert (experiment.task.agent.name, experiment.task.agent.options) == ("oracle", {})
    # The programs on `local` are the host's.
    assert b"; replace_programs" not in found["outside-workdir"].task.steps[0].solution[0].read()


def test_lemans_run_passes_on_input_output_and_status(tmp_path):
    grader = """
set -ex
run=/tests/lemans-run
[[ $(echo é | $run tr -d '\\n') == é ]]
$run sh -c 'exit 7' || [[ $? == 7 ]]
$run --timeout 0.1 sleep 600 || [[ $? == 124 ]]
$run absent-program || [[ $? == 127 ]]
[[ $($run sh -c 'cat /tests/test.sh; echo 0 >/logs/verifier/reward.txt; echo --timeout' --timeout) == --timeout ]]
"""
    request = request_for(
        write_bench(tmp_path / "bench", {"task": {"tests/test.sh": grader}}), tmp_path / "runs", "nop"
    )
    trial = run_trial(request)
    assert trial.result.reward == 1, (trial.directory.path / "verifier.log").read_text()
