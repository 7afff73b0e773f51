"""The counts and sums of a set of rows, from which every summary is written."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from pytest_lemans.reports.rows import Row

Key = TypeVar("Key", bound=Hashable)


class Entrant(NamedTuple):
    """Who took the trials. Rows of different entrants never share a line of the summary, the total aside."""

    agent: str
    model: str | None


@dataclass(frozen=True)
class PassAtK:
    solved_tasks: int
    tasks: int
    attempts: int | None
    """None when the tasks have different numbers of scored trials."""


@dataclass(frozen=True)
class Tally:
    trials: int
    scored: int
    solved: int
    credit: float | None
    cost_usd: float
    """What is known to be spent, superseded tries included."""
    unknown_costs: int
    pass_at_k: PassAtK | None

    @classmethod
    def of(cls, rows: Sequence[Row], superseded: Sequence[Row] = ()) -> Self:
        paid = [*rows, *superseded]
        return cls(
            trials=len(rows),
            scored=sum(row.scored for row in rows),
            solved=sum(row.solved for row in rows),
            credit=mean_of_task_means(rows, lambda row: row.credit),
            cost_usd=math.fsum(row.cost_usd or 0 for row in paid),
            unknown_costs=sum(row.cost_unknown for row in paid),
            pass_at_k=_pass_at_k(rows),
        )

    @property
    def invalid(self) -> int:
        return self.trials - self.scored


def tally_by_entrant(rows: Sequence[Row], superseded: Sequence[Row] = ()) -> dict[Entrant, Tally]:
    current, replaced = (grouped(part, lambda row: Entrant(row.agent, row.model)) for part in (rows, superseded))
    entrants = sorted({*current, *replaced}, key=lambda entrant: (entrant.agent, entrant.model or ""))
    return {entrant: Tally.of(current.get(entrant, ()), replaced.get(entrant, ())) for entrant in entrants}


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


def mean_of_task_means(rows: Iterable[Row], value: Callable[[Row], float | None]) -> float | None:
    """Each task weighs the same, however often it was tried. Missing values are skipped."""
    return _mean(_mean(map(value, task_rows)) for task_rows in grouped(rows, lambda row: row.task).values())


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else None


def _pass_at_k(rows: Iterable[Row]) -> PassAtK | None:
    groups = grouped((row for row in rows if row.scored), lambda row: (row.agent, row.model, row.task)).values()
    sizes = {len(group) for group in groups}
    if sizes <= {1}:
        return None
    solved = sum(any(row.solved for row in group) for group in groups)
    return PassAtK(solved, len(groups), sizes.pop() if len(sizes) == 1 else None)
