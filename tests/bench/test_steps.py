import os

import pytest

from tests.support.benches import write_files

THREE_STEPS = "---\nmultistep: true\n---\nShared.\n---\nOne.\n---\nTwo.\n---\nThree.\n"


def in_task(*names, text=THREE_STEPS):
    """Each file holds its own name, which shows where a shipped file came from."""
    return {"tasks/t/instruction.md": text} | {f"tasks/t/{name}": name for name in names}


def origins(files):
    return {file.name: file.source.read_text() for file in files}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_each_step_gets_the_preamble_and_its_own_section(task, newline):
    text = "---\nmultistep: true\n---\n\nShared.\n\n--- \t\n\nOne.\n----\n ---\n--- a\n---\nTwo.\n\n---\n \n---"
    loaded = task(in_task(text=text.replace("\n", newline)))
    assert [step.instruction for step in loaded.steps] == ["Shared.\n\nOne.\n----\n ---\n--- a\n", "Shared.\n\nTwo.\n"]
    assert loaded.environment.sandbox_ttl == 600 + 2 * (1800 + 600) + 600


@pytest.mark.parametrize(
    ("written", "shipped"),
    [
        ("tests.2/test.sh", "test.sh"),
        ("verification_test.2.rb", "verification_test.rb"),
        ("verification_test.02.py", "verification_test.py"),
        ("tests/verification_test.2.rb", "verification_test.rb"),
        ("tests/verification_test.2.py", "verification_test.py"),
        ("verify.2", "verify"),
        ("tests/verify.2", "verify"),
    ],
)
def test_a_step_gets_its_own_grader_and_the_helpers_but_no_later_grader(task, written, shipped):
    last = ("tests/verify", "tests/verification_test.py", "verification_test.rb", "tests/test.sh")
    helpers = ("tests/helper.rb", "tests/data.2.rb", "tests/lib/verify.2")
    shared = {"verification/helper.rb": "shared", "verification/common": "shared"}
    command = {"bench.yml": "verifier: {command: make grade}"}
    first, second, third = task(in_task(written, *last, *helpers) | shared | command).steps
    common = {name.removeprefix("tests/"): name for name in helpers} | {"common": "shared"}
    assert first.tests == ()
    assert origins(second.tests) == common | {shipped: written}
    assert origins(third.tests) == common | {name.removeprefix("tests/"): name for name in last}


def test_a_steps_files_add_up_and_beat_the_helpers(load, errors):
    bench = load(in_task("tests/helper", "tests.1/helper", "verify.1"))
    assert origins(bench.tasks[0].steps[0].tests) == {"helper": "tests.1/helper", "verify": "verify.1"}
    assert errors(in_task("tests.1/verify")) == [
        "tasks/t/tests.1/verify: it would be dropped for the task's verify.1; keep one"
    ]


def test_numbered_solutions(task):
    files = in_task("solution.1/lib/a", "solution.1.patch", "solve.3", "solve.3.sh", "solution.3.patch")
    assert [origins(step.solution) for step in task(files).steps] == [
        {"lib/a": "solution.1/lib/a"},
        {},
        {"solve": "solve.3", "solve.sh": "solve.3.sh", "solution.patch": "solution.3.patch"},
    ]


def test_a_lone_solution_belongs_to_the_first_step(task):
    solutions = [origins(step.solution) for step in task(in_task("solution.patch")).steps]
    assert solutions == [{"solution.patch": "solution.patch"}, {}, {}]


def test_linked_step_folders_are_shipped_and_hidden(load, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside").resolve()
    write_files(outside, {"verify": "linked"})
    os.symlink(outside, "tasks/t/tests.1")
    bench = load(in_task())
    assert origins(bench.tasks[0].steps[0].tests) == {"verify": "linked"}
    assert outside in bench.source_directories


def test_a_step_without_text_gets_a_warning(load):
    (warning,) = load(in_task(text=THREE_STEPS.replace("Two.\n", ""))).warnings
    assert "step 2 has no text of its own" in warning


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (in_task("verify.1", text="---\nmultistep: true\n---\nOne.\n---\nTwo."), "multistep: the text has one step"),
        (in_task("verify.1", text=THREE_STEPS.replace("true", "maybe")), "is not a switch"),
        (in_task("tests/verify.1", text="Go."), "files for several (tests/verify.1); write `multistep: true`"),
        (in_task("verify.0"), "tasks/t/verify.0: there is no step 0"),
        (in_task("solution.4/a", "solution.4/b"), "tasks/t/solution.4: there is no step 4"),
        (in_task("verification_test.3.py"), "tasks/t/verification_test.3.py: step 3 is the last"),
        (in_task("solve.1", "solution/solve"), "a solution without a number, and solutions of steps (solve.1)"),
        (in_task("tests.1/notes"), "tasks/t/tests.1: nothing would run the tests"),
        (
            {"tasks/u/instruction.md": THREE_STEPS, "tasks/u/tests/verify.1": "true"},
            "tasks/u: the last step has no tests",
        ),
    ],
)
def test_faults(errors, files, expected):
    (error,) = errors(files)
    assert expected in error
