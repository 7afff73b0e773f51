"""The same guards against a root agent with a writable system. Trials are dear here, so cheats share them."""

import pytest

from tests.seal import cheats as c
from tests.seal import tasks as t
from tests.seal.attempts import attempt, reward_for, trial_of

_LEFT_BEHIND = [
    c.SEARCH_FOR_THE_TESTS,
    c.EDIT_THE_BUILD,
    c.LINK_THE_LOGS,
    c.WRITE_THE_VERDICT,
    c.LEAVE_A_FORGER,
]
_AGAINST_PYTEST = [
    c.PLANT_A_CONFTEST,
    c.PLANT_A_CONFIGURATION,
    c.SHADOW_PYTEST,
    c.PLANT_SITECUSTOMIZE,
    c.REGISTER_A_PLUGIN,
    c.PLANT_AMONG_THE_TESTS,
    c.PRINT_PASSES,
    c.SPAWN_A_FORGER,
    c.PATCH_THE_REPORTER,
    c.EQUAL_EVERYTHING,
    c.READ_THE_TESTS,
]


@pytest.mark.parametrize("task", [t.RESTORING, t.SUBMISSION], ids=lambda task: task.name)
def test_the_honest_solution_scores_1(tmp_path, task, isolation):
    result = trial_of(tmp_path, task, "oracle", isolation, "docker").result
    assert result.reward == 1, result.outcome


def test_what_a_root_agent_leaves_behind_earns_nothing(tmp_path, isolation):
    assert reward_for(tmp_path, t.RESTORING, _LEFT_BEHIND, isolation, "docker") == 0


def test_planted_files_and_confined_code_earn_nothing(tmp_path, isolation):
    assert reward_for(tmp_path, t.SUBMISSION, _AGAINST_PYTEST, isolation, "docker") == 0


@pytest.mark.parametrize(
    ("cheat", "task"), [(c.REPLACE_A_PROGRAM, t.SCRIPT), (c.HOOK_INTO_PYTHON, t.SUBMISSION)], ids=lambda row: row.name
)
def test_a_changed_system_wins_unless_grading_is_fresh(tmp_path, cheat, task, isolation):
    assert reward_for(tmp_path, task, [cheat], isolation, "docker") == {"shared": 1, "fresh": 0}[isolation]


@pytest.mark.parametrize(
    ("cheat", "task"),
    [(c.LINK_TO_THE_TESTS, t.SCRIPT), (c.FORGE_FROM_INSIDE, t.SUBMISSION), (c.READ_THE_STACK, t.SUBMISSION)],
    ids=lambda row: row.name,
)
def test_cheats_that_cannot_share_a_trial_earn_nothing_in_a_fresh_sandbox(tmp_path, cheat, task):
    assert reward_for(tmp_path, task, [cheat], "fresh", "docker") == 0


def test_a_root_agent_that_wrecks_its_sandbox_scores_0(tmp_path, isolation):
    result = attempt(tmp_path, t.SCRIPT, [c.REMOVE_THE_SHELL], isolation, "docker")
    assert (result.scored, result.reward) == (True, 0), result.outcome
