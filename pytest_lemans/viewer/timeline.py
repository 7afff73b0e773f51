"""Places a trial's phases on one axis."""

from typing import NamedTuple

from pytest_lemans.results.encoding import in_utc
from pytest_lemans.results.model import Phase

_THINNEST = 0.5
_MOST_PHASES = 500


class Bar(NamedTuple):
    name: str
    left: float
    """A percentage of the axis, as is `width`."""
    width: float
    seconds: float | None
    """None for a phase that has not ended."""


def bars(phases: list[Phase]) -> list[Bar]:
    spans = [
        (phase, in_utc(phase.started_at).timestamp(), in_utc(phase.finished_at or phase.started_at).timestamp())
        for phase in phases[:_MOST_PHASES]
        if phase.started_at
    ]
    if not spans:
        return []
    first = min(start for _, start, _ in spans)
    scale = (100 - _THINNEST) / (max(max(start, end) for _, start, end in spans) - first or 1)
    return [
        Bar(
            phase.name,
            round((start - first) * scale, 2),
            round(max((end - start) * scale, _THINNEST), 2),
            max(end - start, 0) if phase.finished_at else None,
        )
        for phase, start, end in spans
    ]
