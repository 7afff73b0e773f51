import random
from statistics import fmean

import numpy
import pytest
import scipy  # It loads scipy.stats on first use, and so in one worker only.

from pytest_lemans.reports.statistics import estimates
from pytest_lemans.reports.statistics.estimates import paired_difference
from tests.reports.statistics.simulation import difference_coverage


@pytest.mark.parametrize(("gains", "losses"), [(5, 0), (6, 0), (3, 3), (2, 9), (130, 170)])
def test_single_attempts_give_the_exact_mcnemar_test(gains, losses):
    found = paired_difference([1] * gains + [-1] * losses + [0] * 40)
    assert found.exact
    assert found.p_value == pytest.approx(scipy.stats.binomtest(gains, gains + losses).pvalue)


def test_fractions_give_scipys_permutation_test():
    draw = random.Random(1)
    for _ in range(10):
        changes = [draw.randint(0, 3) / 3 - draw.randint(0, 3) / 5 for _ in range(9)]
        fifteenths = numpy.round(numpy.array(changes) * 15)
        expected = scipy.stats.permutation_test((fifteenths,), numpy.sum, permutation_type="samples")
        assert paired_difference(changes).p_value == pytest.approx(expected.pvalue)


def test_the_interval_ends_where_the_score_statistic_of_scipys_likeliest_fit_is_1_96():
    from scipy.optimize import minimize_scalar

    gains, losses, ties = 12, 2, 30
    found = paired_difference([1] * gains + [-1] * losses + [0] * ties)
    for end in (found.low, found.high):

        def misfit(lost, end=end):
            return -scipy.stats.multinomial.logpmf([gains, losses, ties], 44, [lost + end, lost, 1 - 2 * lost - end])

        lost = minimize_scalar(misfit, bounds=(0, (1 - end) / 2), options={"xatol": 1e-9}).x
        assert abs(found.value - end) / ((2 * lost + end - end**2) / 44) ** 0.5 == pytest.approx(1.95996, abs=1e-4)


def test_the_interval_has_width_stays_in_range_and_agrees_with_the_test():
    draw = random.Random(2)
    cases = [[change] * tasks for change in (-1, -0.01, 0, 0.2, 1) for tasks in range(1, 9)]
    cases += [draw.choices([-1, -1 / 3, 0, 0, 0.2, 0.5, 1, 1], k=draw.randint(1, 25)) for _ in range(400)]
    for changes in cases:
        found = paired_difference(changes)
        assert -1 <= found.low <= found.value <= found.high <= 1
        assert found.low < found.high, changes
        assert found.significant != (found.low <= 0 <= found.high), changes
        mirrored = paired_difference([-change for change in changes])
        assert (mirrored.low, mirrored.p_value) == pytest.approx((-found.high, found.p_value), abs=1e-6)


def test_fewer_than_the_decisive_number_of_tasks_decide_nothing():
    assert paired_difference([1] * estimates.FEWEST_DECISIVE_TASKS).significant
    assert not paired_difference([1] * (estimates.FEWEST_DECISIVE_TASKS - 1)).significant


def test_too_many_sums_give_an_approximation_that_says_so():
    draw = random.Random(3)
    changes = [draw.randint(-90, 100) / 100 for _ in range(600)]
    found = paired_difference(changes)
    assert not found.exact
    assert found.p_value == pytest.approx(scipy.stats.ttest_1samp(changes, 0).pvalue, abs=0.005)


@pytest.mark.parametrize(("tasks", "most"), [(5, 1), (20, 0.99)])
def test_intervals_cover_at_about_their_rate(tasks, most):
    shares = difference_coverage(tasks, 60)
    assert 0.95 <= fmean(shares) <= most
    assert min(shares) >= 0.85
