"""Lays out the plot of score against cost. `x` is a percentage of the width, so text keeps its size on any window."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_lemans.reports.figures import dollars
from pytest_lemans.reports.statistics.leaderboard import Standing
from pytest_lemans.results.reference import REFERENCE_AGENTS

_LEFT, _WIDTH = 14, 78
_TOP, _HEIGHT = 16, 260
_LINE_HEIGHT = 15
_DOT_CLEARANCE = 12
_LABEL_WIDTH = 45
_LONGEST_LABEL = 26
_WIDEST_LINEAR_RATIO = 20


@dataclass(frozen=True)
class Point:
    standing: Standing
    x: float
    y: float
    low_y: float
    high_y: float
    label: str
    label_x: float
    label_y: float


@dataclass(frozen=True)
class Plot:
    points: list[Point]
    left_out: list[str]
    """Each label, with the reason."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    logarithmic: bool
    height: float


def score_against_cost(standings: Sequence[Standing]) -> Plot:
    """`standings` come best first, so labels are placed from the top down."""
    contenders = [each for each in standings if each.agent not in REFERENCE_AGENTS]
    placed = [
        (each, each.solve_rate, each.cost_per_solve_usd)
        for each in contenders
        if each.solve_rate and each.cost_per_solve_usd is not None
    ]
    costs = [cost for _, _, cost in placed] or [0]
    logarithmic = 0 < min(costs) < max(costs) / _WIDEST_LINEAR_RATIO
    ticks = _powers_of_ten(costs) if logarithmic else _even_steps(max(costs) or 1)
    scale: Callable[[float], float] = math.log10 if logarithmic else float

    def across(cost: float) -> float:
        return round(_LEFT + _WIDTH * (scale(cost) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0])), 2)

    dots = sorted((_down(rate.value), across(cost)) for _, rate, cost in placed)
    points: list[Point] = []
    for standing, rate, cost in placed:
        x, y = across(cost), _down(rate.value)
        label_x = x + 2.5 if x < 55 else x - 2.5
        neighbours = (other for other in points if abs(_middle(other.label_x) - _middle(label_x)) < _LABEL_WIDTH)
        label_y = max([y, *(other.label_y + _LINE_HEIGHT for other in neighbours)])
        for dot_y, dot_x in dots:
            if abs(dot_y - label_y) < _DOT_CLEARANCE and abs(dot_x - _middle(label_x)) < _LABEL_WIDTH / 2:
                label_y = dot_y + _DOT_CLEARANCE
        # The end of a label names the model, so the start is what gets cut.
        label = standing.label if len(standing.label) <= _LONGEST_LABEL else "…" + standing.label[1 - _LONGEST_LABEL :]
        points.append(Point(standing, x, y, _down(rate.low), _down(rate.high), label, label_x, label_y))
    return Plot(
        points=points,
        left_out=[f"{each.label} ({_why_left_out(each)})" for each in contenders if each.cost_per_solve_usd is None],
        x_ticks=[(across(tick), dollars(tick)) for tick in ticks],
        y_ticks=[(_down(percent / 100), f"{percent}%") for percent in range(0, 101, 25)],
        logarithmic=logarithmic,
        height=max([_down(0) + 28, *(point.label_y + _LINE_HEIGHT for point in points)]),
    )


def _down(rate: float) -> float:
    return round(_TOP + _HEIGHT * (1 - rate), 1)


def _middle(label_x: float) -> float:
    """A label runs towards the middle of the plot."""
    return label_x + _LABEL_WIDTH / 2 if label_x < 55 else label_x - _LABEL_WIDTH / 2


def _powers_of_ten(costs: Sequence[float]) -> list[float]:
    return [10.0**power for power in range(math.floor(math.log10(min(costs))), math.ceil(math.log10(max(costs))) + 1)]


def _even_steps(highest: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(highest / 4))
    step = next(unit * size for size in (1, 2, 5, 10, 20) if unit * size * 4 >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def _why_left_out(standing: Standing) -> str:
    return "cost unknown" if standing.solved else "nothing solved"
