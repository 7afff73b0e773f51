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
    older: int = 0
    """Where all versions are shown, each older one is an entrant of its own."""

    @classmethod
    def of(cls, row: Row) -> "Entrant":
        return cls(row.agent, row.model, row.variant, row.older)

    def names(self) -> dict[str, Any]:
        """As JSON gives them."""
        return {name: value for name, value in self._asdict().items() if name != "older" or value}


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
    """What is known to be spent, by replaced tries and older trials too."""
    unknown_costs: int
    unknown_calls: int
    replaced: int
    older_trials: int
    pass_at_k: PassAtK | None

    @classmethod
    def of(cls, rows: Sequence[Row], uncounted: Sequence[Row] = ()) -> Self:
        """`uncounted` are replaced tries and the trials that were left out. Only their spend counts."""
        paid = [*rows, *uncounted]
        older = sum(bool(row.differs) for row in uncounted)
        rows = [row for row in rows if not row.restarted]
        scored = [row for row in rows if row.scored]
        solved = [row for row in scored if row.solved]
        return cls(
            trials=len(rows),
            scored=len(scored),
            solved=len(solved),
            credit=mean_of_task_means(scored, attrgetter("credit")),
            cost_usd=known_spend(paid),
            unknown_costs=sum(bool(row.unknown_calls) for row in paid),
            unknown_calls=sum(row.unknown_calls for row in paid),
            replaced=sum(not row.scored and not row.differs for row in uncounted),
            older_trials=older,
            pass_at_k=_pass_at_k(scored, solved),
        )

    @classmethod
    def total(cls, rows: Sequence[Row], uncounted: Sequence[Row] = ()) -> Self:
        """Over all entrants. Older versions are in no rate of it, even where they are shown."""
        return cls.of([row for row in rows if not row.older], [*uncounted, *(row for row in rows if row.older)])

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
            "unknown_calls": self.unknown_calls,
            "replaced_invalid": self.replaced,
            "older_trials": self.older_trials,
        }


def entrant_labels(entrants: Collection[Entrant]) -> list[str]:
    """The least that tells the entrants apart."""
    agents, models, variants = (set(map(attrgetter(part), entrants)) for part in ("agent", "model", "variant"))
    uses = Counter(map(short_model, models))

    def label(agent: str, model: str | None, variant: str | None, older: int) -> str:
        name = model if model and uses[short_model(model)] > 1 else short_model(model)
        shown = [
            agent if len(agents) > 1 else None,
            name if len(models) > 1 and (model or len(agents) == 1) else None,
            variant if len(variants) > 1 else None,
        ]
        who = " ".join(filter(None, shown)) or (name if model else agent)
        return f"{who} ({version_name(older)})" if older else who

    return [label(*entrant) for entrant in entrants]


def version_name(older: int) -> str:
    return f"older {older}" if older else "newest"


def in_order(entrants: Iterable[Entrant]) -> list[Entrant]:
    return sorted(entrants, key=lambda each: (each.agent, each.model or "", each.variant or "", each.older))


def tally_by_entrant(rows: Sequence[Row], uncounted: Sequence[Row] = ()) -> dict[Entrant, Tally]:
    current, replaced = (grouped(part, _entrant) for part in (rows, uncounted))
    entrants = in_order(map(Entrant._make, {*current, *replaced}))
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
