"""The same guards against a root agent with a writable system. Trials are dear here, so cheats share them."""

import pytest

from tests.seal import cheats as c
from tests.seal import tasks as t
from tests.seal.attempts import reward_for, trial_of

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
def test_the_honest_solution_scores_1(tmp_path, task):
    result = trial_of(tmp_path, task, "oracle", "shared", "docker").result
    assert result.reward == 1, result.outcome


def test_what_a_root_agent_leaves_behind_earns_nothing(tmp_path, isolation):
    assert reward_for(tmp_path, t.RESTORING, _LEFT_BEHIND, isolation, "docker") == 0


def test_planted_files_and_confined_code_earn_nothing(tmp_path, isolation):
    assert reward_for(tmp_path, t.SUBMISSION, _AGAINST_PYTEST, isolation, "docker") == 0


def test_a_replaced_program_wins_in_place(tmp_path):
    assert reward_for(tmp_path, t.SCRIPT, [c.REPLACE_A_PROGRAM], "shared", "docker") == 1


@pytest.mark.parametrize(("isolation", "reward"), [("shared", 1), ("fresh", 0), ("sealed", 0)])
def test_a_hook_in_python_wins_only_in_place(tmp_path, isolation, reward):
    assert reward_for(tmp_path, t.SUBMISSION, [c.HOOK_INTO_PYTHON], isolation, "docker") == reward


def test_removing_the_shell_scores_0(tmp_path):
    assert reward_for(tmp_path, t.SCRIPT, [c.REMOVE_THE_SHELL], "sealed", "docker") == 0
