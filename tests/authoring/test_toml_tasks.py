"""`lemans check` and `lemans shell` on tasks that have a task.toml."""

import re
import subprocess

import pytest

from tests.authoring.test_check import BYE, HELLO, STALE, Checked
from tests.authoring.test_shell import LEMANS
from tests.support.toml_tasks import grader, script, write_tasks

SETTINGS = '[environment]\nworkdir = "/app"\nnetwork_mode = "no-network"\n'
GREETS = grader("grep -qsx hello greeting.txt")
TASK = {
    "task.toml": SETTINGS,
    "instruction.md": "Greet in greeting.txt.\n",
    "solution/solve.sh": script("echo hello >greeting.txt"),
    "tests/test.sh": GREETS,
}
TASKS = {
    "plain": TASK
    | {
        "mutants/killed.patch": BYE,
        "mutants/survivor.patch": HELLO,
        "mutants/stale.patch": STALE,
        "mutants/empty.patch": "",
        "alternatives/right.patch": HELLO,
    },
    "steps": {
        "task.toml": SETTINGS + '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n',
        "steps/one/instruction.md": "Greet.\n",
        "steps/two/instruction.md": "Keep greeting.\n",
        "solution/solve.sh": TASK["solution/solve.sh"],
        "tests/test.sh": GREETS,
        "mutants/stale.patch": STALE,
    },
    # Its solution needs a variable that nobody allows, and its probes do not.
    "keyed": TASK
    | {
        "task.toml": SETTINGS + '[solution.env]\nKEY = "${A_KEY}"\n',
        "tests/test.sh": grader("test -e greeting.txt || bash ./check.sh"),
        "environment/check.sh": "exit 1\n",
    },
    "failing": TASK | {"solution/solve.sh": script("echo hello >greeting.txt; echo no compiler; exit 3")},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("toml") / "bench", TASKS).parent


def test_a_mutant_that_does_not_apply_is_never_counted_as_killed(folder):
    checked = Checked(folder, "--backend=local", "--task=plain", "--task=steps", "-c1")

    assert checked.status == 1
    assert sorted(re.findall(r"^fault: (.*)\n  (\S+)", checked.output, re.MULTILINE)) == [
        ("plain: patch-does-not-apply", "mutants/empty.patch"),
        ("plain: patch-does-not-apply", "mutants/stale.patch"),
        ("plain: surviving-mutant", "mutants/survivor.patch"),
        ("steps: patch-does-not-apply", "mutants/stale.patch"),
    ]
    assert [checked.rows["plain"][column] for column in ("mutants", "alternatives")] == ["1/4", "1/1"]
    assert checked.rows["steps"]["mutants"] == "0/1"


def test_probes_find_a_cheat_though_the_oracle_is_skipped(folder):
    checked = Checked(folder, "--backend=local", "--task=keyed", "--probe", "-c1")

    assert [checked.rows["keyed"][column] for column in ("oracle", "nop")] == ["skipped", "0"]
    assert "--env A_KEY" in checked.finding("warning: keyed: unsupported")
    assert "gets 1 by rewriting the visible tests" in checked.finding("fault: keyed: cheat-edit-tests")
    assert "probe-invalid" not in checked.output


def test_a_shell_grades_and_tells_of_a_solution_that_failed(folder):
    command = [*LEMANS, "failing", "--solved", "--bench=bench", "--backend=local"]

    done = subprocess.run(command, cwd=folder, input="grade; rm greeting.txt; grade\n", capture_output=True, text=True)

    assert re.findall(r"^\w+  reward \d", done.stdout, re.MULTILINE) == ["SOLVED  reward 1", "UNSOLVED  reward 0"]
    assert done.returncode == 1
    assert "solution exited with status 3 no compiler" in done.stderr
