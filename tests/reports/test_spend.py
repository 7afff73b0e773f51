import pytest

from pytest_lemans.reports.summary import Tally
from tests.support.rows import row


def restart(trial, source, cost, inherited):
    return row(trial=trial, cost=cost, restarted_from={"trial": source}, inherited_usage={"cost_usd": inherited})


def gem_restart(mode, costs=(1, 2, 4), step=2):
    steps = [{"usage": {"cost_usd": cost}} for cost in costs] if len(costs) > 1 else None
    return row(trial="b", cost=sum(costs), steps=steps, restarted_from={"trial": "a", "step": step, "mode": mode})


def source(cost):
    return row(trial="a", reward=None, cost=cost)


CASES = {
    "with its source": ([source(3), restart("b", "a", 7, 2)], 8),
    "without its source": ([restart("b", "a", 7, 2)], 7),
    "two of an absent source": ([restart("b", "a", 7, 2), restart("c", "a", 4, 3)], 9),
    "a chain": ([source(3), restart("b", "a", 7, 2), restart("c", "b", 10, 7)], 11),
    "a source that dropped its usage": ([source(None), restart("b", "a", 7, 2)], 7),
    "the gem's plain": ([source(1.5), gem_restart(None)], 7.5),
    "the gem's recover": ([source(1.5), gem_restart("recover")], 7),
    "the gem's recover alone": ([gem_restart("recover")], 7),
    "the gem's reverify": ([source(3), gem_restart("reverify")], 7),
    "the gem's reverify of one step": ([source(5), gem_restart("reverify", [5], 1)], 5),
    "the gem's recover of one step": ([source(2), gem_restart("recover", [5], 1)], 5),
}


@pytest.mark.parametrize(("rows", "dollars"), CASES.values(), ids=CASES)
def test_a_restarts_spend_counts_once(rows, dollars):
    assert Tally.of(rows).cost_usd == dollars
    assert Tally.of(rows[-1:], uncounted=rows[:-1]).cost_usd == dollars
