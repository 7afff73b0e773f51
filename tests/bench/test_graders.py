import os

import pytest

from pytest_lemans.bench.digests import stored_settings
from pytest_lemans.graders.grader import grader_for
from tests.support.trials import run_task

PASSING = "def test_it():\n    pass\n"
SCRIPT = "tasks/t/tests/test.sh"


def own(files):
    return {f"tasks/t/{name}": text for name, text in files.items()}


@pytest.fixture
def without_script(load):
    os.remove(SCRIPT)


def command_of(task):
    return grader_for(task, task.steps[-1]).command


def test_a_wrong_answer_fails_the_tasks_own_grader_whatever_the_shared_one_says(tmp_path):
    files = {"../../verification/verification_test.py": PASSING, "tests/test.sh": "test -e answer"}
    assert run_task(tmp_path, files, by="nop").result.reward == 0


@pytest.mark.usefixtures("without_script")
@pytest.mark.parametrize(
    ("shared", "text", "name", "starts"),
    [
        ("verification_test.py", PASSING, "tests/test.sh", "test.sh"),
        ("verify", "true # unlike test.sh", "tests/test.sh", "test.sh"),
        ("verify", "true", "verification_test.py", "lemans-pytest"),
        ("verification_test.py", PASSING, "verification_test.rb", "verification_test.rb"),
        ("verify", 'make && ruby "$TESTS/verification_test.rb"', "verification_test.rb", "verify"),
        ("verify", "make && /tests/lemans-pytest", "verification_test.py", "verify"),
        ("verify", "for t in /tests/*_test.rb; do ruby $t; done", "verification_test.rb", "verify"),
    ],
)
def test_the_tasks_grader_wins_unless_the_shared_one_runs_it(task, shared, text, name, starts):
    loaded = task({f"verification/{shared}": text} | own({name: "false"}))
    assert command_of(loaded).endswith(starts)
    # Trials that the shared grader graded must not pass for those of the task's own.
    assert (stored_settings(loaded, None)["verifier"]["shared_tests"] is not None) == (starts == "verify")


def test_a_shared_grader_stays_for_the_tasks_own_to_call(task):
    loaded = task({"verification/verification_test.py": PASSING, SCRIPT: "/tests/lemans-pytest && test -e answer"})
    assert command_of(loaded) == "bash /tests/test.sh"
    assert grader_for(loaded, loaded.steps[0]).needs_pytest


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"verification_test.py": PASSING}, "tests/test.sh: it would never run, as verification_test.py grades"),
        ({"tests/verify": "true"}, "tests/test.sh: it would never run, as verify grades"),
        ({"tests/test_answer.py": PASSING}, "tests/test_answer.py: it would never run, as test.sh grades"),
        ({"tests/unit/cart.test.js": "x"}, "tests/unit/cart.test.js: it would never run"),
        ({"tests/run_tests.sh": "false"}, "tests/run_tests.sh: it would never run"),
        (
            {"tests/test.sh": "pytest /tests/test_a.py", "tests/test_a.py": PASSING, "tests/test_ab.py": PASSING},
            "tests/test_ab.py: it would never run",
        ),
        (
            {"bench.yml": "verifier: {command: /tests/lemans-pytest}", "verification_test.py": PASSING},
            "tests/test.sh: it would never run, as `verifier.command` grades",
        ),
        ({"verify": "false"}, "t/verify: a grader beside the instruction never runs; move it into tests/"),
        ({"tests/test.sh": ""}, "tests/test.sh: the grader is empty"),
        ({"tests/test.sh": "#!/bin/bash\r\nset -euo pipefail\r\n\r\n# later\r\n"}, "the grader is empty"),
        ({"tests/test.sh": "\ufeff\n"}, "the grader is empty"),
        ({"tests/test.sh": "#!/bin/bash\nset -e\r\nfalse\r\necho done\r\n"}, "line 2 ends in CRLF"),
        ({"tests/test.sh": ". /tests/lib.sh", "tests/lib.sh": "# it's\n\nset -e\r\n"}, "lib.sh: line 3 ends in CRLF"),
        ({"tests/test.sh": "set\xa0-e\nfalse\necho done\n"}, "line 1 has a non-breaking space"),
        ({"tests/test.sh": "#!/bin/bash -eu\nfalse\necho done\n"}, "add the line `set -eu`"),
    ],
)
def test_a_grader_that_would_be_dropped_or_pass_everything_is_an_error(errors, files, expected):
    (error,) = errors(own(files))
    assert expected in error


@pytest.mark.usefixtures("without_script")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"verification_test.rb": "# later\n"}, "the grader is empty"),
        ({"verification_test.py": PASSING, "tests/verification_test.py": "x"}, "it would be dropped for the task's"),
        ({"verification_test.py": PASSING, "tests/test_answer.py": PASSING}, "test_answer.py: it would never run"),
        ({"../../verification/verify": "true", "tests/test_answer.py": PASSING}, "test_answer.py: it would never run"),
    ],
)
def test_so_it_is_with_other_graders(errors, files, expected):
    (error,) = errors(own(files))
    assert expected in error


@pytest.mark.parametrize(
    "files",
    [
        {"tests/test.sh": 'python3 -m pytest "$TESTS"'},
        {"tests/test.sh": 'cd "$(dirname "$0")" && python3 -m pytest'},
        {"tests/test.sh": "cp /tests/test_*.py . && pytest"},
        {"tests/test.sh": "python3 -m unittest test_answer"},
        {"tests/test.sh": 'for n in answer; do pytest "/tests/test_$n.py"; done'},
        {"tests/test.sh": "bash /tests/more.sh", "tests/more.sh": "pytest /tests/test_answer.py"},
        {"tests/test.sh": "/opt/grade # runs test_answer.py", "tests/test_helper.rb": ""},
        {"tests/test.sh": "pytest", "bench.yml": "verifier: {preverify: cp /tests/test_answer.py .}"},
        {"bench.yml": "verifier: {command: make grade}"},
        {"tests/verify": "bash /tests/test.sh && /tests/lemans-pytest", "verification_test.py": "import test_answer"},
        {"tests/test.sh": "pytest /tests <<E\na\r\nE\necho 'b\r\n\xa0' # c\r\n"},
    ],
)
def test_tests_that_are_run_in_some_way_load(load, files):
    assert load(own({"tests/test_answer.py": PASSING} | files)).warnings == ()
