import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import fisher_exact

from pytest_lemans.reports.statistics.compare import Counts, chance_of_so_few
from tests.reports.statistics.simulation import false_alarms


def sides(most):
    return st.integers(1, most).flatmap(lambda scored: st.tuples(st.integers(0, scored), st.just(scored)))


@given(a=sides(60), b=sides(60))
def test_one_task_is_fishers_test(a, b):
    expected = fisher_exact([[b[0], b[1] - b[0]], [a[0], a[1] - a[0]]], alternative="less").pvalue
    assert chance_of_so_few([Counts(*a, *b)]) == pytest.approx(expected, abs=1e-12)


@given(st.lists(st.builds(lambda a, b: Counts(*a, *b), sides(3), sides(3)), max_size=3))
def test_several_tasks_agree_with_counting_every_deal(tasks):
    def deals(task):
        attempts = range(task.scored_a + task.scored_b)
        solves = itertools.combinations(attempts, task.solved_a + task.solved_b)
        return [sum(attempt < task.scored_b for attempt in deal) for deal in solves]

    totals = list(map(sum, itertools.product(*map(deals, tasks))))
    expected = sum(total <= sum(task.solved_b for task in tasks) for total in totals) / len(totals)
    assert chance_of_so_few(tasks) == pytest.approx(expected)


@pytest.mark.parametrize("tasks", [6, 30])
def test_a_bench_with_no_true_change_fails_at_most_one_time_in_twenty(tasks):
    shares = false_alarms(tasks, repeats=150)
    assert 0 < sum(shares) / len(shares) <= 0.05
