"""Intervals and tests, with the task as the unit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import NormalDist, fmean

# Means over tasks with their 95% intervals, and pass@k.

ALPHA = 0.05
Z = NormalDist().inv_cdf(1 - ALPHA / 2)
# A few tasks can look alike by chance, so their spread is pooled with that of so many all-or-nothing tasks.
_CAUTIOUS_TASKS = 3


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def mean_over_tasks(scores: Sequence[float]) -> Estimate | None:
    """Wilson's interval on an effective number of tasks, from one score between 0 and 1 for each task.

    Scores of only 0 and 1 have the greatest spread that their mean allows, and give Wilson's own interval.
    """
    if not scores:
        return None
    tasks, mean = len(scores), fmean(scores)
    greatest = mean * (1 - mean)
    spread = fmean((score - mean) ** 2 for score in scores) / greatest if greatest else 1
    size = tasks * (tasks + _CAUTIOUS_TASKS) / (tasks * spread + _CAUTIOUS_TASKS)
    centre = (size * mean + Z**2 / 2) / (size + Z**2)
    reach = Z * math.sqrt(size * greatest + Z**2 / 4) / (size + Z**2)
    return Estimate(mean, max(centre - reach, 0.0) if mean > 0 else 0.0, min(centre + reach, 1.0) if mean < 1 else 1.0)


def pass_at_k(attempts: int, solved: int, k: int) -> float:
    """The chance that some of k attempts, drawn from these without replacement, solves the task."""
    return 1 - pass_all_k(attempts, attempts - solved, k)


def pass_all_k(attempts: int, solved: int, k: int) -> float:
    """The chance that all k do: pass^k."""
    return math.comb(solved, k) / math.comb(attempts, k)


# The mean of per-task differences: its interval, and the sign-flip test of whether it is 0.

# With fewer, even a clean sweep has a p-value above ALPHA.
FEWEST_DECISIVE_TASKS = math.floor(math.log2(2 / ALPHA)) + 1
_MOST_EXACT_STEPS = 3_000_000


@dataclass(frozen=True)
class Difference:
    value: float
    low: float
    high: float
    p_value: float
    """Two-sided. It is under 0.05 exactly when the interval leaves out 0."""
    exact: bool
    """False when there were too many sums to count, and the normal approximation gave the p-value."""

    @property
    def significant(self) -> bool:
        return self.p_value < ALPHA


def paired_difference(differences: Sequence[float]) -> Difference | None:
    """From one difference between -1 and 1 for each task."""
    if not differences:
        return None
    # As fractions, 2/3 - 1/3 and 1/3 - 0 are the tie that they should be.
    fractions = [Fraction(difference).limit_denominator(10**6) for difference in differences]
    changes = [float(fraction) for fraction in fractions]
    mean = float(sum(fractions) / len(fractions))
    exact = _exact_p_value([fraction for fraction in fractions if fraction])
    p_value = _normal_p_value(changes) if exact is None else exact
    low, high = _score_interval(changes)
    if (p_value < ALPHA) == (low <= 0 <= high):
        # The interval is approximate and the test is not, so the end nearer to 0 follows the test.
        z = -NormalDist().inv_cdf(max(p_value / 2, 1e-300))
        end = mean * (1 - Z / z)
        low, high = (max(end, -1.0), high) if mean > 0 else (low, min(end, 1.0))
    return Difference(mean, low, high, p_value, exact is not None)


def _exact_p_value(changes: Sequence[Fraction]) -> float | None:
    """The share of all ways to sign the changes whose sum is at least as far from 0. None if that takes too long."""
    unit = math.lcm(*(change.denominator for change in changes))
    steps = [int(change * unit) for change in changes]
    lesser_side = min(sum(step for step in steps if step > 0), -sum(step for step in steps if step < 0))
    ways, work = {0: 1}, 0
    for size in sorted(map(abs, steps)):
        work += len(ways)
        if work > _MOST_EXACT_STEPS:
            return None
        for total, count in list(ways.items()):
            if total + size <= lesser_side:
                ways[total + size] = ways.get(total + size, 0) + count
    return min(2 * sum(ways.values()) / (1 << len(steps)), 1.0)


def _normal_p_value(changes: Sequence[float]) -> float:
    return math.erfc(abs(math.fsum(changes)) / math.hypot(*changes) / math.sqrt(2))


def _score_interval(changes: Sequence[float]) -> tuple[float, float]:
    """Tango's score interval for paired proportions, on an effective number of tasks.

    Changes of only -1, 0 and 1 give Tango's own. Smaller ones vary less, which is worth more tasks;
    one imagined whole flip keeps a few small changes from being worth too many.
    """
    gains, losses = (fmean(max(sign * change, 0) for change in changes) for sign in (1, -1))
    size = len(changes) * (math.fsum(map(abs, changes)) + 1) / (math.fsum(change**2 for change in changes) + 1)

    def plausible(difference: float) -> bool:
        linear = (2 - gains + losses) * difference - gains - losses
        likeliest_losses = (math.sqrt(max(linear**2 + 8 * losses * difference * (1 - difference), 0)) - linear) / 4
        variance = 2 * likeliest_losses + difference * (1 - difference)
        return size * (gains - losses - difference) ** 2 <= Z**2 * variance

    def end(outside: float) -> float:
        inside = gains - losses
        for _ in range(40):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if plausible(middle) else (inside, middle)
        return outside

    return end(-1.0), end(1.0)
