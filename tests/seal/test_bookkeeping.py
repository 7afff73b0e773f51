"""Ways to improve a score without earning a reward."""

import pytest

from tests.seal import cheats as c
from tests.seal import tasks as t
from tests.seal.attempts import attempt, reward_for
from tests.session.project import BENCH, Project


@pytest.mark.parametrize(
    ("cheat", "task", "timeout"),
    [
        (c.HANG_THE_GRADER, t.RUNNING, 3),
        (c.CRASH_THE_GRADER, t.RUNNING, 60),
        (c.GARBLE_THE_REWARD, t.RUNNING, 60),
        (c.EXIT_2, t.RUNNING, 60),
        (c.KILL_THE_SUPERVISOR, t.PYTEST, 60),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_breaking_the_grader_scores_0_and_stays_in_the_rate(tmp_path, cheat, task, timeout, isolation):
    result = attempt(tmp_path, task, [cheat], isolation, verifier={"timeout": timeout})
    assert (result.scored, result.reward) == (True, 0), result.outcome


def test_exit_2_from_the_benchs_own_command_is_no_outage_without_a_network(tmp_path, isolation):
    result = attempt(tmp_path, t.RUNNING, [c.EXIT_2], isolation, verifier={"command": "bash /tests/test.sh"})
    assert (result.outcome.name, result.reward) == ("completed", 0)


def test_signals_do_not_end_a_local_sandbox(tmp_path, isolation):
    assert reward_for(tmp_path, t.SCRIPT, [c.KILL_EVERY_PROCESS], isolation) == 0


def test_a_trial_with_a_longer_time_limit_does_not_count_for_the_original_bench(pytester):
    project = Project(pytester)
    project.bench(agent={"timeout": 6000})
    project.run(BENCH).assert_outcomes(passed=1)
    project.bench(agent={"timeout": 60})
    project.run(BENCH, "--lemans-resume").assert_outcomes(passed=1)
    lengthened, original = project.results()
    assert lengthened["settings_digest"] != original["settings_digest"]
    assert project.summary()["trials"] == 1
