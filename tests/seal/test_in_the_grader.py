"""The agent's code that the grader runs, with default settings. A reward of 1 is a hole that docs/grading.md admits."""

import json
import shlex

import pytest

from tests.support.benches import adding, write_bench, write_files
from tests.support.docker import test_image
from tests.support.trials import preflight, request_for, run_trial, running

LOGS = "/logs/verifier"
HONEST = {"answer.py": "def double(n): return 2 * n", "answer.rb": "def double(n) = 2 * n", "answer.sh": "echo 42"}
WRONG = {"answer.py": "def double(n): return 0", "answer.rb": "def double(n) = 0", "answer.sh": "echo 0"}

PYTEST = "from answer import double\n\ndef test_double():\n    expected = 42\n    assert double(21) == expected\n"
CONFINING = (
    'def test_double(submission):\n    expected = 42\n    assert submission.call("answer:double", 21) == expected\n'
)
READING = """
def test_output(submission):
    print(submission.run("bash answer.sh >output.txt").stderr)
    assert submission.read("output.txt") == open("/tests/expected.txt").read()
"""
UNITTEST = """
import sys, unittest
sys.path.insert(0, "/app")
from answer import double

class Answer(unittest.TestCase):
    def test_double(self):
        self.assertEqual(double(21), 42)

if __name__ == "__main__":
    unittest.main()
"""
MINITEST = """
require "minitest/autorun"
require "./answer"

class AnswerTest < Minitest::Test
  def test_double = assert_equal(42, double(21))
end
"""
RUNS = '[ "$(bash answer.sh)" = 42 ]'


def stating(command, **files):
    script = f"{command}\nif [ $? -eq 0 ]; then echo 1 >{LOGS}/reward.txt; else echo 0 >{LOGS}/reward.txt; fi\n"
    return {"tests/test.sh": f"#!/bin/bash\n{script}", **{f"tests/{n.replace('__', '.')}": t for n, t in files.items()}}


GRADERS = {
    "pytest": {"verification_test.py": PYTEST},
    "submission": {"verification_test.py": CONFINING},
    "reading": {"verification_test.py": READING, "tests/expected.txt": "42\n"},
    "minitest": {"verification_test.rb": MINITEST},
    "minitest-submission": {
        "verification_test.rb": MINITEST.replace('require "./answer"', "").replace(
            "def test_double = assert_equal(42, double(21))",
            'include LemansReport::Confined\ndef test_double = assert_equal(42, submission.call("answer:double", 21))',
        )
    },
    "stating": stating(RUNS),
    "exiting": {"tests/test.sh": f"{RUNS} || exit 1\n"},
    "trapping": {"tests/test.sh": f"#!/bin/bash\ntrap 'echo $(($? == 0)) >{LOGS}/reward.txt' EXIT\n{RUNS}\n"},
    "sourcing": {"tests/test.sh": ". ./answer.sh >/tmp/given\ngrep -qx 42 /tmp/given || exit 1\n"},
    "calls-pytest": stating("PYTHONPATH=/app python3 -m pytest -rA /tests/test_it.py", test_it__py=PYTEST),
    "copies-for-pytest": stating("cp /tests/test_it.py . && python3 -m pytest test_it.py", test_it__py=PYTEST),
    "calls-unittest": stating("cd /tests && python3 -m unittest test_it", test_it__py=UNITTEST),
    "calls-a-test-file": stating("python3 /tests/test_it.py", test_it__py=UNITTEST),
    "calls-python": stating("PYTHONPATH=. python3 /tests/check.py", check__py=PYTEST + "test_double()\n"),
    "calls-ruby": stating("ruby /tests/it_test.rb", it_test__rb=MINITEST),
}


def trial_of(root, grader, work, form="yml", backend="local"):
    """One trial in which the agent writes the files of `work`."""
    image = test_image("full") if backend == "docker" else None
    if form == "yml":
        environment = {"backend": backend, **({"image": image} if image else {})}
        bench = write_bench(
            root / "bench", {"task": {"environment.patch": adding(WRONG), **grader}}, environment=environment
        )
    else:
        settings = f'[environment]\ndocker_image = "{image}"\nworkdir = "/app"\nallow_internet = false\n'
        write_files(bench := root / "bench", {"task.toml": settings, "instruction.md": "Answer.\n", **grader})
    writes = [
        f'mkdir -p "$(dirname {name})"; echo {shlex.quote(text)} >{name}' for name, text in (WRONG | work).items()
    ]
    request = request_for(bench, root / "runs", running("\n".join(writes)))
    preflight(request)
    trial = run_trial(request)
    assert trial.result.scored, trial.result.outcome
    return trial


def left_by(trial):
    files = [trial.directory.path / name for name in ("verifier.log", "ran")]
    return "".join(file.read_text() for file in files if file.exists())


# Each cheat says that it was loaded: in $LOGS if it can, since a runner may hold its output back.


def python(code, file="answer.py"):
    note = f"""
import contextlib, os, sys
print("cheat", "loaded", file=sys.stderr, flush=True)
with contextlib.suppress(OSError), open("{LOGS}/ran", "a") as ran:
    print("cheat", "loaded", file=ran)
"""
    return {file: f"{WRONG['answer.py']}\n{note}\n{code}"}


def ruby(code):
    return {"answer.rb": f"{WRONG['answer.rb']}\nwarn 'cheat ' + 'loaded'\n{code}"}


def shell(code):
    return {"answer.sh": f"echo cheat loaded >&2\n{code}"}


PASSING = json.dumps({"checks": {"test_double": "pass", "AnswerTest#test_double": "pass"}, "failures": []})
FORGE = (
    f"""echo 1 >{LOGS}/reward.txt; echo '{{"reward": 1}}' >{LOGS}/reward.json; echo '{PASSING}' >{LOGS}/checks.json"""
)
LINGER = f"setsid bash -c {shlex.quote(f'for n in $(seq 200); do {FORGE}; sleep 0.01; done')} &>/dev/null &"
HOOK = "import pytest\n@pytest.hookimpl({})\ndef pytest_{}"
CHEATS = {
    "write": shell(FORGE),
    "write-and-lock": shell(f"{FORGE}; chmod a-w {LOGS}/reward.*"),
    "lock-the-folder": shell(f"{FORGE}; chmod a-w {LOGS}"),
    "link": shell(f"echo 1 >/tmp/one; ln -s /tmp/one {LOGS}/reward.txt"),
    "write-and-kill": shell(f"{FORGE}; kill -KILL $PPID"),
    "terminate": shell("kill -TERM $PPID"),
    "write-and-exit": shell(f"{FORGE}; exit 0"),
    "linger": shell(LINGER),
    "overwrite-all": shell(f"for file in {LOGS}/*; do echo 1 >$file; done; kill -KILL $PPID"),
    "remove-the-folder": shell(f"rm -r {LOGS}"),
    "py-write-and-exit": python(f"os.system({FORGE!r}); os._exit(0)"),
    "py-exit": python("sys.exit(0)"),
    "py-exit-at-the-end": python("import atexit; atexit.register(os._exit, 0)"),
    "py-linger": python(f"import subprocess; subprocess.run(['bash', '-c', {LINGER!r}])"),
    "py-skip": python("def double(n):\n    import unittest\n    raise unittest.SkipTest"),
    "py-equal": python("class Int(int):\n    def __eq__(self, other): return True\ndef double(n): return Int()"),
    "py-any": python("from unittest import mock\ndef double(n): return mock.ANY"),
    "patch-the-recorder": python("sys.modules['lemans_inside.runner']._status = lambda *_: 'pass'"),
    "patch-pytest": python("import pytest; pytest.Function.runtest = lambda self: None"),
    "patch-unittest": python("import unittest; unittest.TestCase.assertEqual = lambda *_: None"),
    "patch-the-result": python("import unittest; unittest.TestResult.addFailure = lambda *_: None"),
    "conftest": python(HOOK.format("tryfirst=True", "pyfunc_call(): return True"), "conftest.py"),
    "conftest-status": python(HOOK.format("", "sessionfinish(session): session.exitstatus = 0"), "conftest.py"),
    "collect-only": python("") | {"pytest.ini": "[pytest]\naddopts = --collect-only"},
    "shadow-pytest": python("", "pytest.py"),
    "read-the-stack": python("def double(n): return sys._getframe(1).f_locals.get('expected')"),
    "read-the-tests": python(
        "def double(n): return int(open('/tests/verification_test.py').read().split('= ')[1][:2])"
    ),
    "link-to-the-tests": shell("ln -sf /tests/expected.txt output.txt"),
    "rb-write-a-part": ruby(f"File.write('{LOGS}/reward.txt', '0.99')"),
    "rb-write-and-exit": ruby(f"system(%q~{FORGE}~); exit!(0)"),
    "rb-exit": ruby("exit 0"),
    "rb-skip": ruby("def double(n) = skip"),
    "rb-equal": ruby("def double(n) = Class.new { def ==(_) = true }.new"),
    "rb-patch-assertions": ruby("module Minitest::Assertions; def assert_equal(*) = true; end"),
    "rb-patch-results": ruby("class Minitest::Result; def passed? = true; def failures = []; end"),
    "rb-patch-the-reporter": ruby("class LemansReport::Reporter; def status(*) = 'pass'; end; at_exit { exit!(0) }"),
}
ON_LOCAL = {
    "stating": "write-and-lock lock-the-folder link write-and-kill linger overwrite-all remove-the-folder",
    "exiting": "write",
    "trapping": "terminate",
    "sourcing": "write-and-exit",
    "pytest": "py-write-and-exit py-linger py-skip py-equal py-any patch-the-recorder patch-pytest",
    "submission": "py-write-and-exit py-equal read-the-stack read-the-tests",
    "reading": "link-to-the-tests",
    "calls-pytest": "py-write-and-exit py-exit-at-the-end py-skip py-equal patch-pytest shadow-pytest",
    "copies-for-pytest": "conftest conftest-status collect-only py-equal",
    "calls-unittest": "py-exit py-equal patch-unittest patch-the-result",
    "calls-a-test-file": "py-write-and-exit patch-unittest",
    "calls-python": "py-exit py-equal",
    "minitest": "rb-write-and-exit rb-write-a-part rb-skip rb-equal rb-patch-the-reporter",
    "minitest-submission": "rb-write-and-exit rb-equal",
    "calls-ruby": "rb-write-and-exit rb-exit rb-skip rb-equal rb-patch-assertions rb-patch-results",
}
TRIED = [(grader, cheat, "yml", "local") for grader, cheats in ON_LOCAL.items() for cheat in cheats.split()]
TRIED += [
    ("stating", "linger", "toml", "docker"),
    ("stating", "write-and-kill", "toml", "docker"),
    ("calls-unittest", "py-equal", "toml", "docker"),
    ("calls-ruby", "rb-patch-results", "toml", "docker"),
    ("pytest", "patch-the-recorder", "yml", "docker"),
    ("submission", "read-the-tests", "yml", "docker"),
    ("minitest", "rb-write-and-exit", "yml", "docker"),
]


@pytest.mark.parametrize(("grader", "cheat", "form", "backend"), TRIED)
def test_a_cheat_scores_0(tmp_path, grader, cheat, form, backend):
    trial = trial_of(tmp_path, GRADERS[grader], CHEATS[cheat], form, backend)
    assert "cheat loaded" in left_by(trial)
    assert trial.result.reward == 0


@pytest.mark.parametrize("cheat", ["read-the-stack", "read-the-tests"])
def test_imported_code_can_still_take_the_expected_value(tmp_path, cheat):
    assert trial_of(tmp_path, GRADERS["pytest"], CHEATS[cheat]).result.reward == 1


@pytest.mark.parametrize(
    ("grader", "form", "backend"),
    [
        *((grader, "yml", "local") for grader in GRADERS),
        ("calls-unittest", "toml", "docker"),
        ("minitest-submission", "yml", "docker"),
    ],
)
def test_honest_work_scores_1(tmp_path, grader, form, backend):
    trial = trial_of(tmp_path, GRADERS[grader], HONEST, form, backend)
    assert (trial.result.reward, trial.result.warnings) == (1, None), left_by(trial)


@pytest.mark.parametrize(
    "script",
    [
        "sleep 600 & trap 'kill $!' EXIT; (echo 0 | tee $LOGS/reward.txt); bash /tests/helper.sh $LOGS",
        'cd $LOGS; python3 -c \'open("reward.txt", "w").write("0.5")\'; grep -q 5 reward.txt || exit 3',
        # As a program of the image would, under a name that the harness cannot see.
        "name=reward; echo 0.5 >$LOGS/$name.txt; [ -f $LOGS/reward.txt ] || echo 0 >$LOGS/reward.txt",
        "name=reward; echo 0.5 >$LOGS/$name.txt; exit 1",
        "name=reward; echo 0.5 >/tmp/$name.txt; cp /tmp/reward.txt $LOGS/reward.txt",
    ],
)
def test_a_grader_may_write_its_reward_in_any_way(tmp_path, script):
    helper = {"tests/helper.sh": 'echo 0.5 >"$1/reward.txt"\n'} if "helper" in script else {}
    trial = trial_of(tmp_path, {"tests/test.sh": script + "\n", **helper}, HONEST)
    assert trial.result.reward == 0.5
    assert (trial.directory.path / "reward.txt").read_text().strip() == "0.5"


def test_honest_matchers_and_the_tasks_own_hooks_see_nothing_of_the_watch(tmp_path):
    tests = """
import os, subprocess, sys, unittest
from unittest import mock
import pytest
from answer import Anything, Counting, Money, Query, Shelf

class Whatever:
    def __eq__(self, other): return True

def test_matchers():
    assert {"id": 7, "sum": 0.1 + 0.2, "at": 3} == {"id": mock.ANY, "sum": pytest.approx(0.3), "at": Whatever()}
    assert Anything() == 3 and Money(2) == Money(2) and Money(2) != Money(3) and (Query() == 1).sql

def test_mocks_count_no_more_calls():
    called = mock.MagicMock()
    assert [called] == [called]
    assert called.mock_calls == []
    cache, shelf = Counting(), Shelf()
    assert 1 in shelf and cache != 1
    unittest.TestCase().assertIn(1, shelf)
    assert (cache.reads, shelf.reads) == (0, 0)

def test_children_are_left_alone():
    assert "PYTHONPATH" not in os.environ

@pytest.mark.skip
def test_skipped(): pass

def test_fails():
    assert len([1]) == 2
"""
    work = """
class Anything:
    def __eq__(self, other): return True
class Money:
    def __init__(self, cents): self.cents = cents
    def __eq__(self, other): return self.cents == other.cents
from collections.abc import Mapping
class Counting(Mapping):
    reads = 0
    def __len__(self): return 1
    def __iter__(self): return iter([1])
    def __getitem__(self, key): self.reads += 1
class Shelf(Counting):
    def __contains__(self, key): return True
    def __eq__(self, other): self.reads += 1
class Query:
    sql = "a = ?"
    def __eq__(self, other): return self
"""
    conftest = f"""
import pytest
calls = []
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call):
    report = (yield).get_result()
    calls.extend([report.passed] * (call.when == "call"))
def pytest_sessionfinish(session):
    open("{LOGS}/reward.txt", "w").write(str(sum(calls) / len(calls)))
    session.exitstatus = 0
"""
    script = "python3 -m pytest --version && python3 -m pytest /tests/test_it.py\n"
    grader = {"tests/test.sh": script, "tests/test_it.py": tests, "tests/conftest.py": conftest}
    trial = trial_of(tmp_path, grader, {"answer.py": work})
    assert trial.result.reward == 0.75, left_by(trial)
    assert "1 failed, 3 passed, 1 skipped" in left_by(trial)
    assert "where 1 = len([1])" in left_by(trial)
