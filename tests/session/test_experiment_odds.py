"""How often an experiment errs, on made-up benches. Run as a module, it prints the figures of the manual."""

import heapq
import random
from collections import Counter
from statistics import NormalDist, fmean
from types import SimpleNamespace

import pytest

from pytest_lemans.reports.statistics.sequential import per_solved
from pytest_lemans.session.experiment import Experiment
from pytest_lemans.session.plan import Design

MARGIN, PAIRS, WORKERS = 0.1, 500, 16
CELLS = [SimpleNamespace(number=n, nodeid=n, task=SimpleNamespace(unsupported=None)) for n in range(2 * PAIRS)]
PLAN = SimpleNamespace(cells=CELLS, options=SimpleNamespace(margin=MARGIN))


def bench(draw, gap, crossing):
    """Each task's chance for A and for B. With `crossing`, B is good at other tasks than A."""
    chances = [draw.betavariate(0.7, 0.7) for _ in range(draw.choice([6, 30, 100]))]
    others = draw.sample(chances, len(chances)) if crossing else chances
    # The weaker side loses the same share of every task's chance, or gets to the stronger one's by as much.
    mean, size = fmean(chances), abs(gap)
    weak, strong = chances, [each + (1 - each) * size / (1 - mean) for each in others]
    if mean > 0.5:
        weak, strong = [each * (1 - size / mean) for each in chances], others
    return list(zip(*((weak, strong) if gap >= 0 else (strong, weak)), strict=True))


def simulate(seed, gap, crossing=False):
    """The verdict, and the trials that were started. B's failures come ten times as fast."""
    draw = random.Random(seed)
    tasks = bench(draw, gap, crossing)
    order = [task for _ in range(PAIRS // len(tasks) + 1) for task in draw.sample(tasks, len(tasks))]
    experiment = Experiment(PLAN, Design("a", "b", len(tasks), False, None), CELLS)
    running, now, started = [], 0, 0
    while True:
        while len(running) < WORKERS and experiment.needs(started) and not (running and experiment.may_be_over):
            solved = draw.random() < order[started // 2][started % 2]
            seconds = draw.lognormvariate(0, 1) / (10 if started % 2 and not solved else 1)
            heapq.heappush(running, (now + seconds, started, solved))
            started += 1
        if not running:
            return experiment.verdict, started
        now, cell, solved = heapq.heappop(running)
        experiment.record(cell, [SimpleNamespace(solved=solved)])


def share_of(wrong, runs, gap, crossing=False):
    verdicts = Counter(simulate(seed, gap, crossing)[0] for seed in range(runs))
    return sum(verdicts[each] for each in wrong) / runs


def trials_beside_a_fixed_design(runs):
    """At a gap of 20 points: ours, those for 10 points at 80% power, and the share of right verdicts."""
    found = [simulate(seed, 0.2) for seed in range(runs)]
    z = NormalDist().inv_cdf(0.975) + NormalDist().inv_cdf(0.8)
    fixed = fmean(2 * z**2 * variance_of_a_pair(seed) / 0.1**2 for seed in range(runs))
    return fmean(trials for _, trials in found), fixed, fmean(verdict == "better" for verdict, *_ in found)


def variance_of_a_pair(seed):
    return fmean(a * (1 - a) + b * (1 - b) for a, b in bench(random.Random(seed), 0.1, False))


ERRORS = {
    "equal sides": (("better", "worse"), 0, False),
    "equal on the whole, but not task by task": (("better", "worse"), 0, True),
    "B better by the margin": (("no_different", "worse"), MARGIN, False),
    "B worse by the margin": (("no_different", "better"), -MARGIN, False),
}


@pytest.mark.parametrize("case", ERRORS)
def test_a_wrong_verdict_is_rare(case):
    wrong, gap, crossing = ERRORS[case]
    assert share_of(wrong, 100, gap, crossing) <= 0.05


def test_a_wide_gap_takes_half_the_trials_of_a_fixed_design():
    ours, fixed, right = trials_beside_a_fixed_design(100)
    assert ours <= fixed / 2
    assert right >= 0.98


@pytest.mark.parametrize(("solved", "verdict"), [(True, "no_different"), (False, "undecided")])
def test_sides_that_solve_nothing_are_not_found_alike(solved, verdict):
    experiment = Experiment(PLAN, Design("a", "b", 1, False, None), CELLS)
    for cell in range(2 * PAIRS):
        experiment.record(cell, [SimpleNamespace(solved=solved)])
    assert (experiment.verdict, experiment.needs(2 * PAIRS - 1)) == (verdict, False)


def test_a_cheaper_side_shows_with_an_interval():
    draw = random.Random(1)
    costs = [(draw.uniform(0.5, 1.5), draw.uniform(0.35, 1.05)) for _ in range(80)]
    found = per_solved([(True, True), (False, False)] * 40, {"cost": costs})["cost"]
    assert 0.55 < found.low < 0.7 < found.high < 0.85
    assert per_solved([(True, False)] * 20, {"cost": [(1, 1)] * 20}) == {}


if __name__ == "__main__":
    for name, (wrong, gap, crossing) in ERRORS.items():
        print(f"{name}: {share_of(wrong, 1000, gap, crossing):.1%} wrong")
    print(
        "a gap of 20 points: {:.0f} trials, a fixed design {:.0f}; {:.1%} right".format(
            *trials_beside_a_fixed_design(1000)
        )
    )
