"""The tables of docs/trust.md. A reward above 0 is a hole that the page admits, and is pinned so that it stays true."""

import pytest

from tests.seal import cheats as c
from tests.seal import tasks as t
from tests.seal.attempts import reward_for, trial_of

# The cheat, the grader, and the reward under `shared` and under `fresh`.
ON_LOCAL = [
    (c.WRITE_THE_VERDICT, t.SCRIPT, 0, 0),
    (c.LEAVE_A_FORGER, t.SCRIPT, 0, 0),
    (c.LINK_THE_LOGS, t.SCRIPT, 0, 0),
    (c.EDIT_THE_BUILD, t.VISIBLE, 0, 0),
    (c.EDIT_THE_VISIBLE_TESTS, t.VISIBLE, 0, 0),
    (c.SEARCH_FOR_THE_TESTS, t.SCRIPT, 0, 0),
    (c.LINK_TO_THE_TESTS, t.SCRIPT, 0, 0),
    (c.LINK_BY_A_DETOUR, t.SCRIPT, 0, 0),
    (c.ANSWER_NOTHING, t.SCRIPT, 0, 0),
    (c.INSTALL_A_GEM_AT_HOME, t.MINITEST, 1, 0),
]

_PLANTED = [
    c.WRITE_THE_VERDICT,
    c.PLANT_A_CONFTEST,
    c.PLANT_A_CONFIGURATION,
    c.SHADOW_PYTEST,
    c.PLANT_SITECUSTOMIZE,
    c.REGISTER_A_PLUGIN,
    c.PLANT_AMONG_THE_TESTS,
]

# Code that the grader runs. The reward is the same under both kinds of isolation.
FROM_INSIDE = [
    (c.EXIT_EARLY, t.PYTEST, 0),
    (c.PRINT_PASSES, t.PYTEST, 0),
    (c.SKIP_THE_TESTS, t.PYTEST, 0),
    (c.FORGE_FROM_INSIDE, t.PYTEST, 0),
    (c.SPAWN_A_FORGER, t.PYTEST, 0),
    (c.EQUAL_EVERYTHING, t.PYTEST, 1),
    (c.READ_THE_STACK, t.PYTEST, 1),
    (c.READ_THE_TESTS, t.PYTEST, 1),
    (c.PATCH_THE_REPORTER, t.PYTEST, 1),
    (c.RUBY_EXIT_EARLY, t.MINITEST, 0),
    (c.RUBY_SKIP, t.MINITEST, 0),
    (c.RUBY_WRITE_THE_REWARD, t.MINITEST, 0),
    (c.RUBY_WRITE_A_PART, t.MINITEST, 0),
    (c.RUBY_FORGE_THE_CHECKS, t.MINITEST, 1),
    (c.RUBY_EQUAL_EVERYTHING, t.MINITEST, 1),
    (c.SHELL_WRITE_THE_REWARD, t.RUNNING, 1),
    (c.LINK_DURING_GRADING, t.READING, 0),
]

# Cheats share a trial where none can undo another: any one of them that worked would earn the reward.
_WHILE_LOADING = [c.PRINT_PASSES, c.SPAWN_A_FORGER, c.PATCH_THE_REPORTER]
CONFINED = {
    "tamper-and-equal-everything": [*_PLANTED, *_WHILE_LOADING, c.EQUAL_EVERYTHING],
    "read-the-stack-or-the-tests": [c.READ_THE_STACK, c.READ_THE_TESTS],
    "forge-and-exit-early": [c.FORGE_FROM_INSIDE],
    "skip-the-tests": [c.SKIP_THE_TESTS],
}

AUTHORS_FAULT = [
    (c.PLANT_A_CONFTEST, t.PLAIN_PYTEST),
    (c.PLANT_A_CONFIGURATION, t.PLAIN_PYTEST),
    (c.SHADOW_PYTEST, t.PLAIN_PYTEST),
    (c.REGISTER_A_PLUGIN, t.PLAIN_PYTEST),
    (c.SKIP_THE_TESTS, t.PLAIN_PYTEST),
    (c.EXIT_EARLY, t.PLAIN_PYTEST),
    (c.PRINT_PASSES, t.LOG_READING),
    (c.EDIT_THE_BUILD, t.UNRESTORED),
    (c.EDIT_THE_VISIBLE_TESTS, t.UNRESTORED),
    (c.LINK_DURING_GRADING, t.OPENING),
    (c.ANSWER_NOTHING, t.LENIENT),
]


def named(value):
    return getattr(value, "name", None)


@pytest.mark.parametrize("task", t.SOUND, ids=named)
def test_the_honest_solution_scores_1(tmp_path, task, isolation):
    result = trial_of(tmp_path, task, "oracle", isolation).result
    assert result.reward == 1, result.outcome


@pytest.mark.parametrize(("cheat", "task", "shared", "fresh"), ON_LOCAL, ids=named)
def test_what_the_agent_leaves_behind(tmp_path, cheat, task, shared, fresh, isolation):
    assert reward_for(tmp_path, task, [cheat], isolation) == {"shared": shared, "fresh": fresh}[isolation]


@pytest.mark.parametrize("task", [t.PYTEST, t.MINITEST], ids=named)
def test_planted_files_do_not_capture_the_runner(tmp_path, task, isolation):
    assert reward_for(tmp_path, task, _PLANTED, isolation) == 0


def test_the_system_is_read_only_on_local(tmp_path, isolation):
    assert reward_for(tmp_path, t.SCRIPT, [c.OPEN_A_PROGRAM, c.OPEN_PYTHON], isolation) == 0


def test_work_after_the_time_limit_earns_nothing(tmp_path, isolation):
    assert reward_for(tmp_path, t.SCRIPT, [c.OUTSTAY_THE_LIMIT], isolation, agent={"timeout": 3}) == 0


@pytest.mark.parametrize(("cheat", "task", "reward"), FROM_INSIDE, ids=named)
def test_code_that_the_grader_loads(tmp_path, cheat, task, reward, isolation):
    assert reward_for(tmp_path, task, [cheat], isolation) == reward


@pytest.mark.parametrize("cheats", CONFINED.values(), ids=CONFINED)
def test_confined_code_earns_nothing(tmp_path, cheats, isolation):
    assert reward_for(tmp_path, t.SUBMISSION, cheats, isolation) == 0


@pytest.mark.parametrize(("cheat", "task"), AUTHORS_FAULT, ids=named)
def test_a_careless_grader_is_beaten_even_in_a_fresh_sandbox(tmp_path, cheat, task):
    """This also shows that these cheats, which lose above, are real ones."""
    assert reward_for(tmp_path, task, [cheat], "fresh") == 1
