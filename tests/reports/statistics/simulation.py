"""Draws benches whose true rates are known. `python -m tests.reports.statistics.simulation` prints the docs' table."""

import itertools
import random
from functools import cache
from statistics import fmean

from pytest_lemans.reports.statistics.compare import Counts, chance_of_so_few
from pytest_lemans.reports.statistics.estimates import ALPHA, mean_over_tasks, paired_difference

ATTEMPTS = ((1,), (5,), (1, 2, 3, 8))
# The two parameters of a beta distribution of tasks' chances: from alike to nearly all-or-nothing.
BENCHES = ((10, 10), (1, 1), (0.2, 0.2), (0.5, 2), (0.9, 0.1), (18, 2))
# The share of tasks that B always solves, and the share that it never does. On the rest it equals A.
CHANGES = ((0, 0), (0.2, 0), (0.1, 0.4))

difference_of = cache(paired_difference)


def score(draw, chance, attempts):
    count = draw.choice(attempts)
    return sum(draw.random() < chance for _ in range(count)) / count


def rate_coverage(tasks, repeats):
    """For each scenario, the share of intervals that hold the true rate."""
    draw = random.Random(tasks)

    def covers(bench, attempts):
        estimate = mean_over_tasks([score(draw, draw.betavariate(*bench), attempts) for _ in range(tasks)])
        return estimate.low <= bench[0] / sum(bench) <= estimate.high

    return [fmean(covers(*case) for _ in range(repeats)) for case in itertools.product(BENCHES, ATTEMPTS)]


def difference_coverage(tasks, repeats, changes=CHANGES):
    draw = random.Random(tasks)

    def change(bench, attempts, fixed, broken):
        chance, luck = draw.betavariate(*bench), draw.random()
        after = 1 if luck < fixed else 0 if luck < fixed + broken else chance
        return score(draw, after, attempts) - score(draw, chance, attempts)

    def covers(bench, attempts, shares):
        rate = bench[0] / sum(bench)
        found = difference_of(tuple(sorted(change(bench, attempts, *shares) for _ in range(tasks))))
        return found.low <= shares[0] * (1 - rate) - shares[1] * rate <= found.high

    cases = itertools.product(BENCHES[1:5], ATTEMPTS, changes)
    return [fmean(covers(*case) for _ in range(repeats)) for case in cases]


def false_alarms(tasks, repeats):
    """For each scenario, the share of benches with no true change that the regression gate's test fails."""
    draw = random.Random(tasks)

    def side(chance, attempts):
        count = draw.choice(attempts)
        return sum(draw.random() < chance for _ in range(count)), count

    def fails(bench, attempts):
        chances = [draw.betavariate(*bench) for _ in range(tasks)]
        return chance_of_so_few(Counts(*side(each, attempts), *side(each, attempts)) for each in chances) < ALPHA

    return [fmean(fails(*case) for _ in range(repeats)) for case in itertools.product(BENCHES, ATTEMPTS)]


if __name__ == "__main__":
    for size in (3, 5, 10, 20, 50):
        measured = rate_coverage(size, 2000), difference_coverage(size, 400)
        print(f"| {size} |", *(f"{fmean(shares):.1%} | {min(shares):.1%} |" for shares in measured), flush=True)
    for size in (6, 30, 100):
        shares = false_alarms(size, 2000)
        print(f"| {size} | {fmean(shares):.1%} | {max(shares):.1%} |", flush=True)
