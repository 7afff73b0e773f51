from pathlib import Path

from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.results.store import Unreadable
from tests.support.rows import row


def test_the_gems_line_and_the_rate_both_ways():
    grades = {"a": [1, 1], "b": [1, 0], "c": [0, 0], "d": [1, None]}
    rows = [row(task, reward, 0.1505, credit=reward and 0.84) for task in grades for reward in grades[task]]
    assert summary_lines(rows, unreadable=[Unreadable(Path(name), "it is empty") for name in "ab"]) == [
        "8 trials: 7 scored, 1 invalid, 4 solved (57%) · credit 0.53 · $1.2040 · pass@k 3/4 tasks (75%)"
        " · 2 unreadable result(s) skipped",
        "with invalid trials counted as 0: 4/8 solved (50%)",
    ]


def test_equal_attempts_name_k():
    assert summary_lines([row(reward=0), row(reward=0.5), row()]) == [
        "3 trials: 3 scored, 0 invalid, 1 solved (33%) · $0.0000 · pass@3 1/1 tasks (100%)"
    ]


def test_nothing_scored_has_no_rate():
    assert summary_lines([]) == ["0 trials: 0 scored, 0 invalid, 0 solved · $0.0000"]
    assert summary_lines([row(reward=None)])[0] == "1 trial: 0 scored, 1 invalid, 0 solved · $0.0000"


def test_each_model_has_a_line():
    assert summary_lines([row(model="x/long-name", cost=1), row(reward=None, model="x/b", cost=2)]) == [
        "b          1 trial: 0 scored, 1 invalid, 0 solved · $2.0000",
        "long-name  1 trial: 1 scored, 0 invalid, 1 solved (100%) · $1.0000",
        "total      2 trials: 1 scored, 1 invalid, 1 solved (100%) · $3.0000",
        "b          with invalid trials counted as 0: 0/1 solved (0%)",
        "total      with invalid trials counted as 0: 1/2 solved (50%)",
    ]


def test_agents_and_models_of_one_short_name_are_not_pooled():
    def labels(*rows):
        lines = summary_lines(rows)
        assert "pass@" not in lines[-1]
        return [line.partition("  ")[0] for line in lines]

    assert labels(row(agent="oracle"), row(agent="nop")) == ["nop", "oracle", "total"]
    assert labels(row(model="a/m"), row(model="b/m"), row(model="b/n")) == ["a/m", "b/m", "n", "total"]
    assert labels(row(), row(agent="nop", model=None)) == ["miniswen m", "nop", "total"]


def test_a_superseded_try_costs_money_but_is_not_a_trial():
    assert summary_lines([row(cost=1)], uncounted=[row(reward=None, cost=0.5)]) == [
        "1 trial: 1 scored, 0 invalid, 1 solved (100%) · $1.5000",
        "the cost includes 1 invalid try since replaced",
    ]


def test_unknown_spend_is_never_shown_as_nothing():
    assert summary_lines([row(cost=None)]) == [
        "1 trial: 1 scored, 0 invalid, 1 solved (100%) · at least $0.0000, and 1 call of unknown cost"
    ]
    partly = row(reward=None, usage={"known_cost_usd": 0.5, "unknown_calls": 2})
    assert summary_lines([row(cost=2)], uncounted=[partly])[0].endswith("at least $2.5000, and 2 calls of unknown cost")
