"""Means over tasks with their 95% intervals, and pass@k."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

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
