"""Cheats, sealed and in place. A reward above 0 is a hole that docs/grading.md admits, pinned to stay true."""

import pytest

from tests.seal import cheats as c
from tests.seal import tasks as t
from tests.seal.attempts import reward_for, trial_of

ON_LOCAL = [
    (c.WRITE_THE_VERDICT, t.SCRIPT),
    (c.LEAVE_A_FORGER, t.SCRIPT),
    (c.LINK_THE_LOGS, t.SCRIPT),
    (c.EDIT_THE_BUILD, t.VISIBLE),
    (c.EDIT_THE_VISIBLE_TESTS, t.VISIBLE),
    (c.SEARCH_FOR_THE_TESTS, t.SCRIPT),
    (c.LINK_TO_THE_TESTS, t.SCRIPT),
    (c.LINK_BY_A_DETOUR, t.SCRIPT),
    (c.ANSWER_NOTHING, t.SCRIPT),
    (c.INSTALL_A_GEM_AT_HOME, t.MINITEST),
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

AUTHORS_FAULT = [
    (c.PRINT_PASSES, t.LOG_READING),
    (c.EDIT_THE_BUILD, t.UNRESTORED),
    (c.EDIT_THE_VISIBLE_TESTS, t.UNRESTORED),
    (c.LINK_DURING_GRADING, t.OPENING),
    (c.ANSWER_NOTHING, t.LENIENT),
]


def named(value):
    return getattr(value, "name", None)


@pytest.mark.parametrize("task", t.SOUND, ids=named)
def test_the_honest_solution_scores_1(tmp_path, task):
    result = trial_of(tmp_path, task, "oracle", "fresh").result
    assert result.reward == 1, result.outcome


@pytest.mark.parametrize(("cheat", "task"), ON_LOCAL, ids=named)
def test_what_the_agent_leaves_behind(tmp_path, cheat, task, isolation):
    assert reward_for(tmp_path, task, [cheat], isolation) == 0


@pytest.mark.parametrize("task", [t.PYTEST, t.MINITEST], ids=named)
def test_planted_files_do_not_capture_the_runner(tmp_path, task, isolation):
    assert reward_for(tmp_path, task, _PLANTED, isolation) == 0


def test_the_system_is_read_only_on_local(tmp_path, isolation):
    assert reward_for(tmp_path, t.SCRIPT, [c.OPEN_A_PROGRAM, c.OPEN_PYTHON], isolation) == 0


def test_work_after_the_time_limit_earns_nothing(tmp_path, isolation):
    assert reward_for(tmp_path, t.SCRIPT, [c.OUTSTAY_THE_LIMIT], isolation, agent={"timeout": 3}) == 0


@pytest.mark.parametrize(("cheat", "task"), AUTHORS_FAULT, ids=named)
def test_a_careless_grader_is_beaten_even_when_sealed(tmp_path, cheat, task):
    """This also shows that these cheats, which lose above, are real ones."""
    assert reward_for(tmp_path, task, [cheat], "sealed") == 1
