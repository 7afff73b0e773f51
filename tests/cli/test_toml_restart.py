"""Trials of tasks with a task.toml are restarted and regraded from all that their agent changed."""

import pytest

from pytest_lemans.cli.main import main
from tests.session.project import BENCH, Project
from tests.support.toml_tasks import grader, script, write_tasks

WORK = "mkdir -p /tmp/made && echo 42 >/tmp/made/answer && ln -s answer /tmp/made/link && rm given.txt"
DONE = "[[ $(cat /tmp/made/link) == 42 && ! -e given.txt ]]"
AGENT = ('--lemans-agent-command=eval "$INSTRUCTION"',)


@pytest.fixture
def project(pytester):
    project = Project(pytester)
    project.write({"bench/bench.yml": "{agent: {name: nop}, environment: {backend: local}}"})
    return project


def task(work, condition):
    files = {"task.toml": "", "environment/given.txt": "", "instruction.md": work, "solution/solve.sh": script(WORK)}
    return files | {"tests/test.sh": grader(condition)}


def regrade(*arguments):
    return main(["regrade", "--bench=bench", "--run", "--no-proof", "-c1", *arguments])


def test_work_outside_the_workdir_is_graded_again_unless_a_process_was_part_of_it(project, capsys):
    works = {"files": WORK, "server": f"{WORK}; sleep 600 &>/dev/null &"}
    write_tasks(project.path / "bench", {name: task(work, "false") for name, work in works.items()})
    project.run(BENCH, *AGENT, "--lemans-no-proof").assert_outcomes(failed=2)
    write_tasks(project.path / "bench", {name: task(work, DONE) for name, work in works.items()})
    capsys.readouterr()

    assert regrade("--task=files", "--task=server") == 0

    assert {result["task"]: result["reward"] for result in project.results()} == {"files": 1, "server": 0}
    assert "the agent left a process running" in "".join(capsys.readouterr())


def test_a_restart_scores_the_steps_that_it_takes_over_too(project):
    steps = {
        "task.toml": '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n',
        "steps/a/instruction.md": "echo 1 >/tmp/first; touch /tmp/draft",
        "steps/a/tests/test.sh": script("test -e /tmp/first; echo 0.5 >/logs/verifier/reward.txt"),
        "steps/a/solution/solve.sh": script("echo 1 >/tmp/first"),
        "steps/b/instruction.md": "rm /tmp/draft; cp /tmp/first /tmp/second",
        "steps/b/tests/test.sh": grader("false"),
    }
    write_tasks(project.path / "bench", {"t": steps})
    project.run(BENCH, *AGENT, "--lemans-no-proof").assert_outcomes(failed=1)
    project.write({"bench/t/steps/b/tests/test.sh": grader("test -s /tmp/second -a ! -e /tmp/draft")})
    (source,) = project.results()

    assert main(["restart", source["trial"], "--reverify", "--bench=bench", "--no-proof", "-c1"]) == 0
    assert regrade("--task=t") == 0

    for result in project.results():
        assert (result["reward"], [step["reward"] for step in result["steps"]]) == (0.75, [0.5, 1])
    assert len(project.results()) == 2
