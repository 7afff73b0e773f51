"""The counts and sums of a set of rows, from which every summary is written."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, Self, TypeVar

from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.spend import known_spend
from pytest_lemans.results.model import short_model

Key = TypeVar("Key", bound=Hashable)


class Entrant(NamedTuple):
    """Who took the trials. Rows of different entrants never share a line of the summary, the total aside."""

    agent: str
    model: str | None
    variant: str | None = None

    @classmethod
    def of(cls, row: Row) -> "Entrant":
        return cls(row.agent, row.model, row.variant)


# Plain tuples, which are much quicker to make than an Entrant.
_entrant = attrgetter(*Entrant._fields)
_entrant_and_task = attrgetter(*Entrant._fields, "task")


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
        scored = [row for row in rows if row.scored]
        solved = [row for row in scored if row.solved]
        return cls(
            trials=len(rows),
            scored=len(scored),
            solved=len(solved),
            credit=mean_of_task_means(scored, attrgetter("credit")),
            cost_usd=known_spend(paid),
            unknown_costs=sum(row.cost_unknown for row in paid),
            pass_at_k=_pass_at_k(scored, solved),
        )

    @property
    def invalid(self) -> int:
        return self.trials - self.scored

    def figures(self) -> dict[str, Any]:
        """As JSON gives them."""
        return {
            "trials": self.trials,
            "scored": self.scored,
            "invalid": self.invalid,
            "solved": self.solved,
            "solve_rate": self.solved / self.scored if self.scored else None,
            "solve_rate_with_invalid": self.solved / self.trials if self.trials else None,
            "credit": self.credit,
            "cost_usd": None if self.unknown_costs else self.cost_usd,
            "known_cost_usd": self.cost_usd,
            "unknown_costs": self.unknown_costs,
        }


def entrant_labels(entrants: Collection[Entrant]) -> list[str]:
    """The least that tells the entrants apart."""
    agents, models, variants = ({entrant[part] for entrant in entrants} for part in range(3))
    uses = Counter(map(short_model, models))

    def label(agent: str, model: str | None, variant: str | None) -> str:
        name = model if model and uses[short_model(model)] > 1 else short_model(model)
        shown = [
            agent if len(agents) > 1 else None,
            name if len(models) > 1 and (model or len(agents) == 1) else None,
            variant if len(variants) > 1 else None,
        ]
        return " ".join(filter(None, shown)) or (name if model else agent)

    return [label(*entrant) for entrant in entrants]


def tally_by_entrant(rows: Sequence[Row], superseded: Sequence[Row] = ()) -> dict[Entrant, Tally]:
    current, replaced = (grouped(part, _entrant) for part in (rows, superseded))
    entrants = sorted(map(Entrant._make, {*current, *replaced}), key=lambda entrant: [part or "" for part in entrant])
    return {entrant: Tally.of(current.get(entrant, ()), replaced.get(entrant, ())) for entrant in entrants}


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


def mean_of_task_means(rows: Iterable[Row], value: Callable[[Row], float | None]) -> float | None:
    """Each task weighs the same, however often it was tried. Missing values are skipped."""
    means = task_means(rows, value)
    return math.fsum(means) / len(means) if means else None


def task_means(rows: Iterable[Row], value: Callable[[Row], float | None]) -> list[float]:
    """The mean of each task that has a value."""
    by_task = defaultdict(list)
    for row in rows:
        if (known := value(row)) is not None:
            by_task[row.task].append(known)
    return [math.fsum(values) / len(values) for values in by_task.values()]


def _pass_at_k(scored: Iterable[Row], solved: Iterable[Row]) -> PassAtK | None:
    attempts = Counter(map(_entrant_and_task, scored))
    sizes = set(attempts.values())
    if sizes <= {1}:
        return None
    return PassAtK(len(set(map(_entrant_and_task, solved))), len(attempts), sizes.pop() if len(sizes) == 1 else None)
