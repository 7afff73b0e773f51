import math
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_lemans.graders.checks import Checks, Grading

GEM_RUNS = Path(__file__).parents[3] / "shared/data/gem-runs"


def graded(base, optional):
    return Checks(
        checks={str(n): "pass" if passed else "fail (allowed)" for n, (_, passed) in enumerate(optional)},
        grading=Grading(base_credit=base, points={str(n): points for n, (points, _) in enumerate(optional)}),
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(0, 1000), st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=8))
def test_credit_is_the_exact_share_rounded_half_up(thousandths, tenths):
    base = Fraction(thousandths, 1000)
    share = Fraction(sum(points for points, passed in tenths if passed), sum(points for points, _ in tenths))
    hundredths = math.floor((base + (1 - base) * share) * 100 + Fraction(1, 2))
    checks = graded(float(base), [(points / 10, passed) for points, passed in tenths])
    assert (checks.credit(1), checks.credit(0)) == (hundredths / 100, 0)


@pytest.mark.parametrize(
    ("base", "optional", "credit"),
    [(0, [(1, True), (7, False)], 0.13), (0.285, [(1, False)], 0.29), (0.7, [(1, True), (3, False)], 0.78)],
)
def test_halves_round_up_as_written(base, optional, credit):
    assert graded(base, optional).credit(1) == credit


@pytest.mark.parametrize(("base", "optional"), [(None, [(1, False)]), (0.5, []), (0.5, [(0, False)])])
def test_without_a_base_or_points_credit_is_the_reward(base, optional):
    assert graded(base, optional).credit(0.875) == 0.875


@pytest.mark.skipif(not GEM_RUNS.is_dir(), reason="needs the gem's stored runs in ../shared")
def test_a_stored_run_of_the_gem_gets_the_credit_the_gem_gave():
    (path,) = GEM_RUNS.rglob("task-e__iulXAWA/checks.json")
    assert Checks.parse(path.read_bytes()).credit(1) == 0.1
