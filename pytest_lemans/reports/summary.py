"""What a set of trials comes to."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self, TypeVar

from pytest_lemans.reports.layout import fixed, percent, spent, text_table
from pytest_lemans.reports.rows import Row, has_partial_credit, known_spend, left_out_lines
from pytest_lemans.results.model import short_model
from pytest_lemans.results.store import Unreadable
from pytest_lemans.text import counted, listed

# The counts and sums of a set of rows, from which every summary is written.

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
    def total(cls, rows: Sequence[Row], uncounted: Sequence[Row] = (), unreadable: Sequence[Unreadable] = ()) -> Self:
        """Over all entrants. Older versions are in no rate of it, even where they are shown."""
        tally = cls.of([row for row in rows if not row.older], [*uncounted, *(row for row in rows if row.older)])
        calls = [each.calls for each in unreadable if each.calls]
        return replace(
            tally, unknown_costs=tally.unknown_costs + len(calls), unknown_calls=tally.unknown_calls + sum(calls)
        )

    @property
    def invalid(self) -> int:
        return self.trials - self.scored

    def figures(self) -> dict[str, Any]:
        """As JSON gives them.

        - `trials`, `scored`, `invalid`, `solved`: counts of the trials that ran.
        - `solve_rate`: solved / scored, from 0 to 1. Null for 0 / 0.
        - `solve_rate_with_invalid`: solved / trials.
        - `credit`: averaged within each task, then over tasks.
        - `cost_usd`: all spend, that of invalid and replaced trials included. Null when any is unknown.
        - `known_cost_usd`: the part of it that is known.
        - `unknown_calls`, `unknown_costs`: the number of calls of unknown cost, and of the trials that made them.
        - `replaced_invalid`: invalid tries that a retry or a resume replaced. They are not in `invalid`.
        - `older_trials`: in a report, trials that were left out for a newer version.
        """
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


def _tally_by_entrant(rows: Sequence[Row], uncounted: Sequence[Row] = ()) -> dict[Entrant, Tally]:
    current, replaced = (grouped(part, _entrant) for part in (rows, uncounted))
    entrants = in_order(map(Entrant._make, {*current, *replaced}))
    return {entrant: Tally.of(current.get(entrant, ()), replaced.get(entrant, ())) for entrant in entrants}


def figures_by_entrant(rows: Sequence[Row], uncounted: Sequence[Row]) -> list[dict[str, Any]]:
    """As JSON gives them."""
    return [entrant.names() | tally.figures() for entrant, tally in _tally_by_entrant(rows, uncounted).items()]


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


# The lines under a report.


def summary_lines(
    rows: Sequence[Row],
    unreadable: Sequence[Unreadable] = (),
    uncounted: Sequence[Row] = (),
    sides: Mapping[Entrant, str] | None = None,
) -> list[str]:
    """The gem's summary, then what it leaves out.

    `uncounted` are tries that a retry or a resume replaced, and trials of older versions. Only their spend counts.
    `sides` names those of an experiment, which have no total.
    """
    total = Tally.total(rows, uncounted, unreadable)
    labelled = _labelled_tallies(_tally_by_entrant(rows, uncounted), total, sides or {})
    show_credit = has_partial_credit(rows)
    lines = [label + _summary(tally, show_credit) for label, tally in labelled]
    if unreadable:
        lines[-1] += f" · {len(unreadable)} unreadable result(s) skipped"
    lines += [label + _rate_with_invalid(tally) for label, tally in labelled if tally.invalid]
    if total.replaced:
        lines.append(f"the cost includes {counted(total.replaced, 'invalid try', 'invalid tries')} since replaced")
    if restarted := sum(row.restarted for row in rows):
        lines.append(f"{counted(restarted, 'scored trial')} replaced by a restart, and only in the cost")
    if in_place := {row.task for row in rows if row.in_place}:
        lines.append(f"{counted(len(in_place), 'task')} graded in place, not sealed: {listed(in_place)}")
    if held := [row.trial for row in rows if row.held_back and row.scored and not row.solved]:
        what = "had changes held back from the grader; see `held_back` in result.json"
        lines.append(f"{counted(len(held), 'unsolved trial')} {what}: {listed(held, most=3)}")
    if any(row.older for row in rows):
        lines.append("the total has the cost of every version, and the trials of the newest")
    return lines + left_out_lines(uncounted)


def _labelled_tallies(
    tallies: dict[Entrant, Tally], total: Tally, sides: Mapping[Entrant, str]
) -> list[tuple[str, Tally]]:
    if len(tallies) <= 1:
        return [("", total)]
    labels = dict(zip(tallies, entrant_labels(tallies), strict=True)) | dict(sides)
    named = sorted(((labels[entrant], tally) for entrant, tally in tallies.items()), key=lambda pair: pair[0])
    named += [] if sides else [("total", total)]
    # The second column only keeps the blanks that fill the first.
    lines = text_table((label, "|") for label, _ in named).split("\n")
    return [(line.removesuffix("|"), tally) for line, (_, tally) in zip(lines, named, strict=True)]


def _summary(tally: Tally, show_credit: bool) -> str:
    rate = f" ({percent(tally.solved, tally.scored)})" if tally.scored else ""
    trials = counted(tally.trials, "trial")
    parts = [f"{trials}: {tally.scored} scored, {tally.invalid} invalid, {tally.solved} solved{rate}"]
    if show_credit and tally.credit is not None:
        parts.append(f"credit {fixed(tally.credit, 2)}")
    parts.append(spent(f"${fixed(tally.cost_usd, 4)}", tally.unknown_calls))
    if passes := tally.pass_at_k:
        share = percent(passes.solved_tasks, passes.tasks)
        parts.append(f"pass@{passes.attempts or 'k'} {passes.solved_tasks}/{passes.tasks} tasks ({share})")
    return " · ".join(parts)


def _rate_with_invalid(tally: Tally) -> str:
    rate = percent(tally.solved, tally.trials)
    return f"with invalid trials counted as 0: {tally.solved}/{tally.trials} solved ({rate})"


# What a trial is likely to cost, going by stored ones.


class Forecast:
    """The mean of the entrant's scored trials of the task, or else its mean over the tasks that it has done."""

    def __init__(self, rows: Sequence[Row], value: Callable[[Row], float | None]) -> None:
        scored = [row for row in rows if row.scored]
        by_task = grouped(scored, lambda row: (Entrant.of(row), row.task))
        self._by_task = {key: mean_of_task_means(group, value) for key, group in by_task.items()}
        self._overall = {key: mean_of_task_means(group, value) for key, group in grouped(scored, Entrant.of).items()}

    def of(self, entrant: Entrant, task: str) -> float | None:
        known = self._by_task.get((entrant, task))
        return self._overall.get(entrant) if known is None else known
