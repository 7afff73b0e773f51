"""A task is proven where it stands before a trial of it is paid for."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from pytest_lemans.cli.main import main
from tests.session.project import BENCH, words
from tests.support.benches import GREETING
from tests.support.provider import wait_until

SOLVING = {**GREETING, "instruction.md": "solve"}
WITHOUT_SOLUTION = {name: text for name, text in SOLVING.items() if name != "solution/solve.sh"}


@pytest.fixture
def bench(project):
    def bench(tasks, **sections):
        project.scripted_bench({}, proven=True)
        sections["agent"] = {"name": "scripted", **sections.get("agent", {})}
        sections["verifier"] = {"isolation": "shared", **sections.get("verifier", {})}
        project.bench(tasks, environment={"backend": "counting", **sections.pop("environment", {})}, **sections)

    return bench


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_task_that_fails_its_proof_is_never_tried_and_every_summary_names_it(project, bench, workers, capsys):
    bench({"good": SOLVING, "rotten": {**SOLVING, "tests/test.sh": "echo the date has passed; exit 1\n"}})

    result = project.run(BENCH, workers, "-v", "--lemans-attempts=2", "--lemans-fail-under=0")

    assert words(result) == {f"good[scripted-{n}]": "SOLVED" for n in (1, 2)} | {
        f"rotten[scripted-{n}]": "BROKEN" for n in (1, 2)
    }
    assert (result.ret, project.verdicts()["rotten[scripted-1]"], project.count("rotten")) == (1, "error", 0)
    assert "| the date has passed" in result.text
    assert "--lemans-fail-under 0 is not met: 1 task broken: rotten" in result.text
    assert len(list(project.path.glob("runs/**/result.json"))) == 2
    summary = project.summary()
    assert (summary["trials"], summary["solve_rate"]) == (2, 1)
    assert [(each["task"], each["trials"]) for each in summary["broken"]] == [("rotten", 2)]
    capsys.readouterr()
    for command in ("report", "leaderboard"):
        assert main([command]) == 0
        assert "rotten: its own solution scores 0 here" in capsys.readouterr().out
    assert "rotten: its own solution scores 0 here" in Path("runs/summary.md").read_text()


def test_the_likely_cause_is_named(project, bench):
    faults = {
        "toolchain": ({"tests/test.sh": "zigzag-cc --version || exit 1\n"}, "--lemans-host-path"),
        "library": ({"tests/test.sh": "python3 -c 'import zigzag' || exit 1\n"}, "No module named 'zigzag'"),
        "lenient": ({"tests/test.sh": "true\n"}, "doing nothing scores 1"),
        "stale": ({"solution/solve.sh": "exit 3\n"}, "its own solution exited with status 3"),
        "no-verdict": (
            {"tests/test.sh": "grep -qx hello greeting.txt\n"},
            "cannot be graded here when nothing is done",
        ),
    }
    tasks = {name: {**SOLVING, **files} for name, (files, _) in faults.items()}
    bench({**tasks, "unsolved-lenient": {**WITHOUT_SOLUTION, "tests/test.sh": "true\n"}, "unsolved": WITHOUT_SOLUTION})

    project.run(BENCH).assert_outcomes(passed=1, errors=6)

    reasons = {each["task"]: each["reason"] for each in project.summary()["broken"]}
    assert {name: cause in reasons[name] for name, (_, cause) in faults.items()} == dict.fromkeys(faults, True)
    assert "doing nothing scores 1" in reasons["unsolved-lenient"]
    assert project.outcomes() == [("unsolved", "completed")]


def test_tests_that_need_more_memory_than_the_task_has_are_no_0(project, bench):
    from tests.support.docker import test_image

    hungry = "python3 -c 'b\"x\" * 300_000_000' || exit 1\n" + GREETING["tests/test.sh"]
    environment = {"backend": "docker", "image": test_image("full"), "resources": {"memory": "128MB"}}
    bench({"a": {**SOLVING, "tests/test.sh": hungry}}, environment=environment)

    result = project.run(BENCH)

    result.assert_outcomes(errors=1)
    assert "killed for want of memory; raise the task's memory, now 128 MB" in result.text
    assert project.count("a") == 0


def test_a_proof_is_shared_and_kept_for_a_day_and_for_what_it_proved(project, bench, capfd):
    def sandboxes_for_proofs(*arguments):
        before = project.count("sandboxes") - project.count("a")
        project.run(BENCH, *arguments)
        return project.count("sandboxes") - project.count("a") - before

    bench({"a": SOLVING}, agent={"variants": {"one": {}, "two": {"step_limit": 3}}})
    assert sandboxes_for_proofs("--lemans-model=x/y", "--lemans-model=x/z") == 2
    assert "proof 1/1: a holds: its solution scores 1, doing nothing scores 0" in capfd.readouterr().err
    bench({"a": SOLVING})
    assert sandboxes_for_proofs() == 0

    [record] = project.path.glob("runs/.proofs/*")
    record.write_text(json.dumps({"time": time.time() - 25 * 3600}))
    assert sandboxes_for_proofs() == 2

    (project.path / "tools").mkdir()
    assert sandboxes_for_proofs("--lemans-host-path=tools") == 2
    bench({"a": SOLVING}, verifier={"timeout": 99})
    assert sandboxes_for_proofs("--lemans-no-proof") == 0
    assert sandboxes_for_proofs() == 2


def test_a_task_that_rots_is_caught_and_a_mended_machine_is_tried_at_once(project, bench):
    project.write({"tools/linter": ""})
    needing = f"test -e {project.path}/tools/linter || exit 1\n" + GREETING["tests/test.sh"]
    bench({"a": {**SOLVING, "instruction.md": "spend:1+solve", "tests/test.sh": needing}})
    arguments = (BENCH, "--lemans-host-path=tools", "--lemans-resume")
    project.run(*arguments).assert_outcomes(passed=1)

    Path("tools/linter").unlink()
    project.run(*arguments, "--lemans-attempts=2").assert_outcomes(errors=2)
    assert [project.summary()[key] for key in ("trials", "cost_usd", "replaced_invalid")] == [0, 1, 0]

    project.write({"tools/linter": ""})
    project.run(*arguments, "--lemans-attempts=2").assert_outcomes(passed=2)


def test_the_commands_are_red_too(project, bench, capsys):
    bench({"a": SOLVING, "b": {**SOLVING, "tests/test.sh": "true\n"}})
    assert main(["run", "--bench=bench", "-c1", "--shard=1/1"]) == 1
    assert main(["gate"]) == 1
    assert "the gate fails: 1 task broken: b" in capsys.readouterr().out
    assert main(["run", "--bench=bench", "-c1", "--no-proof", "--task=b"]) == 0
    assert project.count("b") == 1


def test_proofs_run_side_by_side_and_ctrl_c_leaves_nothing_of_them(project, bench):
    from pytest_lemans.sandboxes.local.backend import LocalBackend

    def left():
        return [each for each in LocalBackend().leftovers() if tasks & set(each.labels.values())]

    tasks = {f"{name}-{os.getpid()}" for name in ("slow", "slower")}
    bench({task: {**SOLVING, "tests/test.sh": "sleep 600\n"} for task in tasks})
    with project.start(BENCH) as process:
        wait_until(lambda: {label for each in left() for label in each.labels.values()} >= tasks)
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 2, output
    assert (left(), project.results(), list(project.path.glob("runs/.proofs/*"))) == ([], [], [])


def test_a_broken_task_is_named_after_other_runs_until_it_is_tried(project, bench, capsys):
    def named():
        capsys.readouterr()
        main(["report"])
        main(["view", "--export=site"])
        return ["rotten: doing" in text for text in (capsys.readouterr().out, Path("site/index.html").read_text())]

    bench({"good": SOLVING, "rotten": {**SOLVING, "tests/test.sh": "true\n"}})
    project.run(BENCH)
    project.run(BENCH, "--lemans-task=good")
    project.run(BENCH, "--lemans-agent=oracle")
    assert named() == [True, True]
    bench({"good": SOLVING, "rotten": SOLVING})
    project.run(BENCH, "--lemans-task=rotten")
    assert named() == [False, False]


def test_a_broken_grader_cannot_lower_stored_grades(project, bench, capsys):
    bench({"a": SOLVING})
    project.run(BENCH).assert_outcomes(passed=1)
    before = project.results()
    project.write({"bench/tasks/a/tests/test.sh": "zigzag-cc || exit 1\n"})
    assert main(["regrade", "--bench=bench", "--run", "--task=a"]) == 1
    assert "was not regraded: the task is broken" in capsys.readouterr().out
    assert main(["restart", before[0]["trial"], "--bench=bench", "--reverify"]) == 1
    assert project.results() == before


def test_a_step_that_nobody_can_pass_does_not_hide_in_a_mean(project):
    project.scripted_bench({}, proven=True)
    reward = "echo {} > /logs/verifier/reward.txt"
    files = {"task.toml": '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n'}
    for step, test in (("one", reward.format("$(test -e done && echo 1 || echo 0)")), ("two", reward.format(0))):
        files |= {f"steps/{step}/instruction.md": "solve", f"steps/{step}/tests/test.sh": test}
        files[f"steps/{step}/solution/solve.sh"] = "touch done"
    project.write({f"bench/tasks/a/{name}": text for name, text in files.items()})
    assert "its own solution scores 0 here in step 2" in project.run(BENCH).text
