"""The verdict of `lemans ab`, read from summary.json, and the plot of its interval."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from pytest_lemans.reports.layout import dollars, duration, fixed, number, token_count
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.trial_files import read_artifact
from pytest_lemans.results.files import json_object
from pytest_lemans.results.unfinished import SHARDS, SUMMARY, marked_since
from pytest_lemans.text import one_line

# Anyone may have written the file, so every size and figure has a bound.

_SUMMARY_BYTES = 64 << 20

_Count = Annotated[int, Field(ge=0, le=10**9)]
_Amount = Annotated[float, Field(ge=0, le=1e15)]
_Change = Annotated[float, Field(ge=-100, le=100)]
"""B's solve rate less A's. The end of an early interval may lie beyond what is possible."""
_Text = Annotated[str, Field(max_length=20_000)]


class Side(BaseModel, defer_build=True):
    name: _Text
    solved: _Count


class Ratio(BaseModel, defer_build=True):
    a: _Amount
    b: _Amount
    ratio: _Amount
    low: _Amount | None = None
    high: _Amount | None = None


class PerSolved(BaseModel, defer_build=True):
    cost_usd: Ratio | None = None
    seconds: Ratio | None = None
    tokens: Ratio | None = None


class Flip(BaseModel, defer_build=True):
    task: _Text
    pairs: _Count
    solved_a: _Count
    solved_b: _Count
    trial_a: _Text
    trial_b: _Text


class Experiment(BaseModel, defer_build=True):
    verdict: Literal["better", "worse", "no_different", "undecided"]
    lines: list[_Text] = Field(max_length=200)
    margin: float = Field(ge=0, le=1)
    pairs: _Count
    change: _Change | None
    low: _Change
    high: _Change
    a: Side
    b: Side
    history: list[tuple[_Count, _Change | None, _Change, _Change]] = Field(max_length=200)
    per_solved: PerSolved
    flipped: list[Flip] = Field(max_length=10_000)


class _Summary(BaseModel, defer_build=True):
    finished_at: AwareDatetime | None = None
    trial_ids: set[_Text] = set()
    ab: Experiment


def read_experiment(runs: Path, rows: Iterable[Row]) -> Experiment | str | None:
    """A string says why the verdict that the summary has cannot be shown. `rows` are the stored trials."""
    content = read_artifact(runs, SUMMARY, _SUMMARY_BYTES) or b""
    if b'"ab"' not in content or "ab" not in (stored := json_object(content)):
        return None
    try:
        summary = _Summary.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        return one_line(f"The verdict in {SUMMARY} cannot be read ({place}: {first['msg']}). Run lemans ab again.", 300)
    if any(marked_since(folder, summary.finished_at) for folder in (runs, *runs.glob(f"{SHARDS}/*"))):
        return "A run began after the last verdict of lemans ab and has not finished, so that verdict is not shown."
    finished = summary.finished_at.timestamp() if summary.finished_at else 0
    if any(row.revised and row.revised > finished and row.trial in summary.trial_ids for row in rows):
        return "A grade behind the last verdict of lemans ab has changed, so it is not shown. Run lemans ab again."
    return summary.ab


# Its figures in words.


def signed_points(change: float, decimals: int = 1) -> str:
    size = fixed(100 * abs(change), decimals)
    return f"{'+' if change > 0 else '−'}{size}" if float(size) else "0"


def per_solved_lines(figures: PerSolved) -> list[tuple[str, str, str, str, str]]:
    """What is measured, A's figure, B's, their ratio and its interval."""

    def times(ratio: float | None) -> str:
        return "?" if ratio is None else f"{number(ratio, 2)}×"

    return [
        (
            name,
            show(each.a),
            show(each.b),
            times(each.ratio),
            "no interval" if each.low is None and each.high is None else f"{times(each.low)} to {times(each.high)}",
        )
        for name, show, each in (
            ("Cost", dollars, figures.cost_usd),
            ("Time", duration, figures.seconds),
            ("Tokens", token_count, figures.tokens),
        )
        if each
    ]


# Lays out the interval as it narrows. Places are percentages of the plot's area, from its top left corner.


@dataclass(frozen=True)
class Funnel:
    band: str
    estimate: str
    """The points of a polyline, as `band` has those of a polygon."""
    end: float | None
    """The height of the last estimate, between those of its interval:"""
    end_low: float
    end_high: float
    zero: float
    margins: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def funnel(experiment: Experiment) -> Funnel | None:
    pairs, margin = experiment.pairs, experiment.margin
    if not pairs:
        return None
    looks = sorted((look for look in experiment.history if look[0] < pairs), key=lambda look: look[0])
    looks.append((pairs, experiment.change, experiment.low, experiment.high))
    # The first intervals span everything, and would squeeze the ones that decide. They run off the plot.
    ends = [100 * end for count, *figures in looks if 4 * count >= pairs for end in figures if end is not None]
    ends = [min(max(end, -100), 100) for end in (*ends, 100 * margin + 1, -100 * margin - 1)]
    y_step = next(step for step in (5, 10, 20, 25) if max(ends) - min(ends) <= 8 * step)
    bottom, top = y_step * math.floor(min(ends) / y_step), y_step * math.ceil(max(ends) / y_step)
    x_step = next(step for power in range(10) for size in (1, 2, 5) if 6 * (step := size * 10**power) >= pairs)

    def across(count: int) -> float:
        return round(100 * count / pairs, 2)

    def down(change: float) -> float:
        return round(100 * (top - 100 * min(max(change, -1), 1)) / (top - bottom), 2)

    edge = [(count, high) for count, _, _, high in looks] + [(count, low) for count, _, low, _ in reversed(looks)]
    return Funnel(
        band=" ".join(f"{across(count)},{down(end)}" for count, end in edge),
        estimate=" ".join(f"{across(count)},{down(change)}" for count, change, _, _ in looks if change is not None),
        end=None if experiment.change is None else down(experiment.change),
        end_low=down(experiment.low),
        end_high=down(experiment.high),
        zero=down(0),
        margins=[(down(change), signed_points(change)) for change in (margin, -margin)],
        x_ticks=[(across(count), str(count)) for count in range(0, pairs + 1, x_step)],
        y_ticks=[(down(tick / 100), signed_points(tick / 100, 0)) for tick in range(bottom, top + 1, y_step)],
    )
