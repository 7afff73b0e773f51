"""A command that cannot work stops the run, and one that fails on a single task does not."""

from tests.session.project import BENCH, assert_refused
from tests.support.benches import GREETING

QUICK = {"verifier": {"isolation": "shared"}}


def bench(project, command, names):
    tasks = {name: {**GREETING, "instruction.md": name} for name in names}
    project.bench(tasks, agent={"name": "command", "options": {"command": command}}, **QUICK)


def test_the_run_stops_when_its_first_trials_are_all_invalid(project):
    bench(project, "no-such-agent", "abcde")

    result = project.run(BENCH, "--lemans-no-proof")

    assert_refused(result, "the first 3 trials of the agent command were all invalid")
    assert "no-such-agent: command not found" in result.text.partition("were all invalid")[2]
    assert sorted(project.outcomes()) == [(name, "agent_error") for name in "abc"]


def test_the_attempts_of_one_task_do_not_stop_it(project):
    bench(project, "[[ $INSTRUCTION == b* ]] && echo hello > greeting.txt", "ab")

    project.run(BENCH, "--lemans-no-proof", "--lemans-attempts=3").assert_outcomes(errors=3, passed=3)
