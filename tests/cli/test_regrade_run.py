import json

import pytest

from pytest_lemans.cli.main import main
from tests.session.project import BENCH, Project
from tests.support.benches import GREETING, THREE_STEPS, adding

WRONG_TEST = "import pathlib\ndef test_greeting(): assert pathlib.Path('greeting.txt').read_text() == 'hello'\n"
RIGHT_TEST = WRONG_TEST.replace("'hello'", "'hello\\n'")


@pytest.fixture
def project(pytester):
    return Project(pytester)


def regrade(*arguments):
    return main(["regrade", "--bench", "bench", "--run", "--task", "a", "--no-proof", *arguments])


def stored_files(project):
    return {path: path.read_bytes() for path in (project.path / "runs").glob("*/*/**/*") if path.is_file()}


def test_a_mended_grader_flips_stored_trials_without_running_the_agent_again(project, capsys):
    project.scripted_bench({"a": "spend:2+solve idle fail"})
    (project.path / "bench/tasks/a/tests/test.sh").unlink()
    project.write({"bench/tasks/a/verification_test.py": WRONG_TEST})
    project.run(BENCH, "--lemans-attempts=3").assert_outcomes(failed=2, errors=1)
    project.write({"bench/tasks/a/verification_test.py": RIGHT_TEST})
    before, files = project.results(), stored_files(project)
    capsys.readouterr()

    assert regrade("--dry-run") == 0
    assert stored_files(project) == files
    assert before[0]["trial"] in capsys.readouterr().out

    assert regrade() == 0
    assert f"{before[2]['trial']}" in capsys.readouterr().out
    solved, unsolved, invalid = project.results()
    assert (solved["reward"], unsolved["reward"], invalid) == (1, 0, before[2])
    assert solved["previous_grades"][0]["reward"] == 0
    for key in ("usage", "phases", "agent", "trial", "run_id"):
        assert solved[key] == before[0][key]
    checks = json.loads((project.path / "runs/scripted" / solved["trial"] / "checks.json").read_text())
    assert checks["checks"] == {"test_greeting": "pass"}

    project.run(BENCH, "--lemans-attempts=2", "--lemans-resume").assert_outcomes(passed=1, failed=1)
    assert (len(project.results()), project.count("a")) == (3, 3)


def test_a_trial_whose_grader_broke_gets_its_grade(project):
    project.bench({"a": {**GREETING, "tests/test.sh": "exit 7"}})
    project.run(BENCH).assert_outcomes(errors=1)
    assert regrade() == 1
    assert project.outcomes() == [("a", "verifier_error")]

    project.write({"bench/tasks/a/tests/test.sh": GREETING["tests/test.sh"]})
    assert regrade() == 0
    [result] = project.results()
    assert (result["outcome"]["name"], result["reward"]) == ("completed", 1)


def test_a_resume_does_not_take_work_that_was_done_under_other_conditions(project, capsys):
    project.bench({"a": GREETING}, agent={"timeout": 100})
    project.run(BENCH)
    project.bench({"a": GREETING}, agent={"timeout": 50})
    assert regrade() == 0
    assert "a resume will not count" in capsys.readouterr().out
    project.run(BENCH, "--lemans-resume")
    assert len(project.results()) == 2

    files = stored_files(project)
    project.write({"bench/tasks/a/instruction.md": "Something else."})
    assert regrade() == 0
    assert "the instruction has changed" in capsys.readouterr().out
    assert stored_files(project) == files


def test_every_gate_is_graded_again_and_a_step_that_never_ran_is_not_made_up(project, capsys):
    gate = "bench/tasks/a/verify.1"
    files = {"instruction.md": THREE_STEPS, "solve.1.sh": "touch one", "solve.3.sh": "touch three"}
    project.bench({"a": {**files, "verify.1": "#!/bin/sh\ntest -e one", "tests/test.sh": "test -e three"}})
    project.run(BENCH).assert_outcomes(passed=1)
    project.write({gate: "#!/bin/sh\ntest -e three"})
    project.run(BENCH).assert_outcomes(failed=1)

    assert regrade() == 0
    assert [result["reward"] for result in project.results()] == [0, 0]

    project.write({gate: "#!/bin/sh\ntrue"})
    capsys.readouterr()
    assert regrade() == 1
    assert [result["reward"] for result in project.results()] == [1, 0]
    assert "use `lemans restart --reverify`" in capsys.readouterr().out


def test_a_trial_whose_work_is_not_all_in_its_patch_keeps_its_grade_and_is_named(project, capsys):
    ignored = {**GREETING, "environment.patch": adding({".gitignore": "greeting.txt"})}
    outside = {"solution/solve.sh": "touch ~/done", "tests/test.sh": "test -e ~/done"}
    project.bench({"a": ignored, "b": outside})
    project.run(BENCH).assert_outcomes(passed=2)
    files = stored_files(project)
    capsys.readouterr()

    assert regrade("--task", "b") == 0
    first, second = (result["trial"] for result in project.results())
    said = capsys.readouterr().out
    assert f"{first} is skipped: its stored work is incomplete" in said
    assert f"{second} keeps its grade" in said
    assert stored_files(project) == files
