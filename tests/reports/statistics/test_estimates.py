import itertools
from statistics import fmean

import pytest
import scipy  # It loads scipy.stats on first use, and so in one worker only.

from pytest_lemans.reports.statistics.estimates import mean_over_tasks, pass_all_k, pass_at_k
from tests.reports.statistics.simulation import rate_coverage


@pytest.mark.parametrize("tasks", [1, 2, 5, 29])
def test_all_or_nothing_tasks_give_scipys_wilson_interval(tasks):
    for solved in range(tasks + 1):
        estimate = mean_over_tasks([1] * solved + [0] * (tasks - solved))
        expected = scipy.stats.binomtest(solved, tasks).proportion_ci(method="wilson")
        assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))
        assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1
        assert estimate.low < estimate.high


def test_many_tasks_approach_scipys_t_interval():
    scores = [0.2, 0.4, 0.6, 1.0] * 200
    estimate = mean_over_tasks(scores)
    expected = scipy.stats.ttest_1samp(scores, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=5e-4)


def test_a_few_equal_scores_do_not_give_certainty():
    estimate = mean_over_tasks([0.5] * 3)
    assert estimate.low < 0.2
    assert estimate.high > 0.8


def test_pass_at_k_is_the_share_of_all_draws():
    for solved, k in itertools.product(range(6), range(1, 6)):
        draws = list(itertools.combinations([True] * solved + [False] * (5 - solved), k))
        assert pass_at_k(5, solved, k) == pytest.approx(fmean(map(any, draws)))
        assert pass_all_k(5, solved, k) == pytest.approx(fmean(map(all, draws)))


@pytest.mark.parametrize("tasks", [3, 5, 20])
def test_intervals_cover_at_about_their_rate(tasks):
    shares = rate_coverage(tasks, 300)
    assert 0.94 <= fmean(shares) <= 0.985
    assert min(shares) >= 0.85
