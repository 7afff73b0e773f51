"""The overview, and the list of trials."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode

from pytest_lemans.reports.layout import MISSING, Column, dollars
from pytest_lemans.reports.rows import Row, with_total_steps
from pytest_lemans.reports.statistics.leaderboard import Attempts, Standing, Trial, by_entrant, leaderboard
from pytest_lemans.reports.statistics.pages import leaderboard_page
from pytest_lemans.reports.summary import Entrant, grouped, summary_lines
from pytest_lemans.reports.tables import trial_view
from pytest_lemans.results.model import REFERENCE_AGENTS
from pytest_lemans.text import printable
from pytest_lemans.viewer.catalogue import Flagger, Listing
from pytest_lemans.viewer.experiment import Experiment, funnel, per_solved_lines, signed_points
from pytest_lemans.viewer.rendering import Site, render, trial_page

# Lays out the plot of score against cost. `x` is a percentage of the width, so text keeps its size on any window.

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
    cost: str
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


def score_against_cost(standings: Sequence[Standing], trials: Sequence[Trial]) -> Plot:
    """`standings` come best first, so labels are placed from the top down."""
    own = by_entrant(trials)
    placed, left_out = [], []
    for each in standings:
        if each.agent in REFERENCE_AGENTS:
            continue
        # The spend behind the cost per solve. A standing's total also has that of older versions.
        attempts = Attempts.of(own[_entrant(each)])
        if each.solve_rate and not attempts.unknown_calls:
            placed.append((each, each.solve_rate, attempts.cost_usd / (each.trials - each.invalid)))
        else:
            left_out.append(f"{each.label} ({'cost unknown' if each.solve_rate else 'nothing scored'})")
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
        points.append(Point(standing, dollars(cost), x, y, _down(rate.low), _down(rate.high), label, label_x, label_y))
    return Plot(
        points=points,
        left_out=left_out,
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


def _entrant(standing: Standing) -> Entrant:
    return Entrant(standing.agent, standing.model, standing.variant, standing.older)


# The list of trials. Its rows travel as JSON, a column at a time, and the browser draws a page of them.

_SORT_KEYS = {"reward": "score", "cost_usd": "cost"}
_STARTED = Column[Row](
    "time",
    lambda row: "" if row.started_at else MISSING,  # the browser shows the rank, in its own time zone
    lambda row: row.started_at.timestamp() if row.started_at else None,
)


def trials_page(listing: Listing, site: Site) -> str:
    rows = with_total_steps(entry.row for entry in listing.entries)
    columns = [column for column in trial_view(rows).columns if not column.name.startswith("feat:")]
    columns.insert(-1, _STARTED)
    table = {
        "keys": [entry.key for entry in listing.entries],
        "models": _names(row.model for row in rows),
        "grades": [row.grade for row in rows],
        "columns": [_column(column, rows) for column in columns],
        # A server works them out only when the page asks, and scores alone have none.
        "flags": None if site.live or site.scores_only else Flagger().flags(listing),
    }
    # What differs is named by its setting.
    left_out = [replace(row, differs=("not shown here",)) if site.scores_only else row for row in listing.left_out]
    return render(
        "trials.html",
        site,
        page="trials",
        table=table,
        summary=summary_lines(rows, listing.unreadable, left_out) if rows else [],
        unreadable=listing.unreadable,
    )


def list_link(**filters: str | None) -> str:
    """The list, narrowed to these exact names. None selects the trials that have no such name."""
    return "trials.html?" + urlencode(dict(zip(filters, _names(filters.values()), strict=True)))


def _column(column: Column[Row], rows: Sequence[Row]) -> dict[str, Any]:
    figures = column.high_first
    return {
        "key": _SORT_KEYS.get(column.name, column.name),
        "shown": column.shown,
        "cells": list(map(column.show, rows)) if figures else _names(map(column.show, rows)),
        "ranks": list(map(column.rank, rows)) if figures else None,
    }


def _names(names: Iterable[str | None]) -> list[str]:
    return [MISSING if not name else name if name.isprintable() else printable(name) for name in names]


# The first page: an experiment's verdict, the leaderboard, score against cost, and a grid of tasks and entrants.


@dataclass(frozen=True)
class Cell:
    link: str
    score: str
    tone: str
    note: str
    """The trials that are not in the score."""


def overview_page(listing: Listing, site: Site) -> str:
    board = leaderboard(listing.trials)
    board.warnings.extend(listing.untried)
    header, *lines = leaderboard_page(board).tables[0]
    entrants = list(map(_entrant, board.standings))
    return render(
        "overview.html",
        site,
        page="overview",
        board=board,
        header=header,
        lines=lines,
        links=[_trials_of(entrant) for entrant in entrants],
        plot=score_against_cost(board.standings, listing.trials),
        grid=_grid(listing, entrants),
        list_link=list_link,
        unreadable=listing.unreadable,
        **_verdict(listing),
    )


def _verdict(listing: Listing) -> dict[str, Any]:
    experiment = listing.experiment
    if not isinstance(experiment, Experiment):
        return {"experiment": experiment}
    return {
        "experiment": experiment,
        "funnel": funnel(experiment),
        "per_solved": per_solved_lines(experiment.per_solved),
        "flips": listing.flips,
        "points": signed_points,
    }


def _trials_of(entrant: Entrant, **more: str) -> str:
    return list_link(**more, agent=entrant.agent, model=entrant.model, variant=entrant.variant)


def _grid(listing: Listing, entrants: Sequence[Entrant]) -> dict[str, list[Cell | None]]:
    """Cells count attempts as the leaderboard does: a trial and its restarts are one."""
    keys: dict[tuple[Entrant, str], list[str]] = {}
    for entry in listing.entries:
        keys.setdefault((Entrant.of(entry.row), entry.row.task), []).append(entry.key)
    grid: dict[str, list[Cell | None]] = {task: [None] * len(entrants) for task in sorted({task for _, task in keys})}
    trials = by_entrant(listing.trials)
    for column, entrant in enumerate(entrants):
        for task, rows in grouped(Attempts.of(trials[entrant]).rows, lambda row: row.task).items():
            first, *others = keys[entrant, task]
            link = _trials_of(entrant, task=task) if others else trial_page(first)
            grid[task][column] = _cell(link, rows)
    return grid


def _cell(link: str, rows: Sequence[Row]) -> Cell:
    grades = [row.grade for row in rows]
    solved, unsolved = grades.count("solved"), grades.count("unsolved")
    note = ", ".join(f"{grades.count(name)} {name}" for name in ("invalid", "pending") if name in grades)
    if not solved and not unsolved:
        return Cell(link, MISSING, "unscored", note)
    return Cell(link, f"{solved}/{solved + unsolved}", "bad" if not solved else "warn" if unsolved else "good", note)
