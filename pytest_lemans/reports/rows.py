"""The stored trials that a report is about, as rows."""

import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

from pytest_lemans.errors import ConfigError
from pytest_lemans.results.identity import Identity
from pytest_lemans.results.model import REFERENCE_AGENTS, Result, Usage, short_model
from pytest_lemans.results.store import Store, StoredTrial, Unreadable
from pytest_lemans.text import counted, one_line

# A result, cut down to what reports show. Rows are small, so a report can hold every trial of a large store.

_NO_USAGE = Usage()

Place = tuple[str, str, str | None, str | None]
"""A task, an agent, a model and a variant."""


class Inheritance(NamedTuple):
    """The part of a restart's cost that its source paid."""

    source: str
    cost_usd: float
    all_of_source: bool = False
    """It also took over an unfinished step, whose cost only the source states."""


@dataclass(slots=True, kw_only=True)
class Row:
    trial: str
    task: str
    agent: str
    model: str | None
    variant: str | None = None
    outcome: str
    detail: str | None
    reward: float | None
    """None exactly when the trial is invalid, as is `credit`."""
    credit: float | None
    features: Mapping[str, bool] | None
    completed_steps: int | None
    """None for a task of one step."""
    total_steps: int | None
    cost_usd: float | None
    """None unless all of it is known."""
    known_cost_usd: float
    unknown_calls: int
    """Tells spend that nobody priced from a trial that ended before it could spend."""
    inheritance: Inheritance | None = None
    steps: int | None
    """Model turns."""
    tokens: int | None
    duration: float | None
    started_at: datetime | None
    tags: tuple[str, ...]
    attempt: int | None
    identity: Identity
    regraded: float | None
    """When today's tests were last run on its stored work, as a timestamp."""
    renewed: float | None
    """When a resume last took it in place of a newer version, likewise."""
    revised: float | None = None
    """When its grade was last changed in any way, likewise."""
    held_back: bool = False
    in_place: bool = False
    restarted: bool = False
    """It is scored, and so is a restart of it, which counts in its place."""
    differs: tuple[str, ...] = ()
    """What differs in the newest trials of its task and entrant."""
    older: int = 0
    """Where all versions are shown: how many are newer than this one."""

    @classmethod
    def from_result(cls, result: Result) -> Self:
        usage = result.usage or _NO_USAGE
        scored = result.scored
        counted_tokens = usage.input_tokens is not None or usage.output_tokens is not None
        credit = result.reward if result.credit is None else result.credit
        return cls(
            trial=result.trial,
            task=result.task,
            agent=result.agent,
            model=result.model,
            variant=result.variant,
            outcome=sys.intern(result.outcome.name),
            detail=result.outcome.detail,
            reward=result.reward if scored else None,
            credit=credit if scored else None,
            features=result.features if scored else None,
            completed_steps=len(result.steps or ()) if result.steps is not None or result.total_steps else None,
            total_steps=result.total_steps,
            cost_usd=usage.cost_usd,
            known_cost_usd=usage.known_cost,
            unknown_calls=usage.calls_of_unknown_cost if usage.cost_usd is None and _may_have_spent(result) else 0,
            inheritance=_inheritance(result),
            steps=usage.steps,
            tokens=(usage.input_tokens or 0) + (usage.output_tokens or 0) if counted_tokens else None,
            duration=result.elapsed,
            started_at=result.started_at,
            tags=tuple(result.tags),
            attempt=result.index,
            identity=Identity.of(result),
            regraded=_regraded(result) if result.previous_grades else None,
            revised=_revised(result) if result.previous_grades else None,
            held_back=bool(result.held_back),
            in_place=bool(result.in_place),
            renewed=result.renewed_at.timestamp() if result.renewed_at else None,
        )

    @property
    def place(self) -> Place:
        return self.task, self.agent, self.model, self.variant

    @property
    def left_out(self) -> bool:
        """Of every figure but the spend, for a newer version."""
        return bool(self.differs) and not self.older

    @property
    def start(self) -> float:
        return self.started_at.timestamp() if self.started_at else 0

    @property
    def scored(self) -> bool:
        return self.reward is not None

    @property
    def grade(self) -> str:
        if self.scored:
            return "solved" if self.solved else "unsolved"
        return "pending" if self.outcome == "pending" else "invalid"

    @property
    def solved(self) -> bool:
        return self.reward is not None and self.reward >= 1


def _regraded(result: Result) -> float | None:
    digests = result.task_digest, result.settings_digest
    others = (old for old in result.previous_grades or () if (old.task_digest, old.settings_digest) != digests)
    return max((old.replaced_at.timestamp() for old in others if old.replaced_at), default=None)


def _revised(result: Result) -> float | None:
    return max((old.replaced_at.timestamp() for old in result.previous_grades or () if old.replaced_at), default=None)


def _may_have_spent(result: Result) -> bool:
    if result.agent in REFERENCE_AGENTS:
        return False
    if result.usage is not None or result.outcome.scored or result.outcome.name == "accounting_error":
        return True
    # The gem, whose results have no format, drops the usage of a trial that fails.
    return result.format is None and any(phase.name.startswith("agent") for phase in result.phases)


def _inheritance(result: Result) -> Inheritance | None:
    origin = result.restarted_from
    if origin is None or origin.trial is None:
        return None
    if result.inherited_usage is not None:
        return Inheritance(origin.trial, result.inherited_usage.known_cost)
    # The gem does not state it. It copies the steps before the one it starts at, and that one too to reverify it.
    copied: list[Usage | None]
    if result.steps:
        count = (origin.step or 1) - (origin.mode != "reverify")
        copied = [step.usage for step in result.steps[:count]]
    else:
        copied = [result.usage] if origin.mode == "reverify" else []
    cost = math.fsum(usage.known_cost for usage in copied if usage)
    return Inheritance(origin.trial, cost, all_of_source=origin.mode == "recover")


def in_default_order(rows: Iterable[Row]) -> list[Row]:
    """By task, start time and id. A trial without a start time comes last in its task."""
    return sorted(rows, key=lambda row: (row.task, row.started_at is None, row.started_at, row.trial))


def with_total_steps(rows: Iterable[Row]) -> list[Row]:
    """Older multistep results lack their total. Another trial of the task gives it, by stating it or by solving."""
    rows = list(rows)
    totals = {row.task: row.completed_steps for row in rows if row.solved and row.completed_steps}
    totals |= {row.task: row.total_steps for row in rows if row.total_steps}
    return [
        replace(row, total_steps=totals.get(row.task))
        if row.completed_steps is not None and not row.total_steps
        else row
        for row in rows
    ]


def common_features(rows: Iterable[Row]) -> list[str]:
    """The names that every task with features has, sorted."""
    by_task: dict[str, set[str]] = {}
    for row in rows:
        if row.features:
            by_task.setdefault(row.task, set()).update(row.features)
    return sorted(set.intersection(*by_task.values())) if by_task else []


def has_partial_credit(rows: Iterable[Row]) -> bool:
    """Credit is worth showing only where it says more than the reward."""
    return any(row.credit != row.reward for row in rows)


# What a set of trials cost. A restart's figure includes spend of its source, which must count only once.


def known_spend(rows: Sequence[Row]) -> float:
    """What each trial paid itself, and what was inherited from a source that is not here to state it."""
    sources = {row.inheritance.source for row in rows if row.inheritance}
    stated = {row.trial: row.known_cost_usd for row in rows if row.trial in sources} if sources else {}
    paid = []
    inherited_from: dict[str, float] = {}
    for row in rows:
        cost = row.known_cost_usd
        if inheritance := row.inheritance:
            source, inherited = inheritance.source, inheritance.cost_usd
            if inheritance.all_of_source:
                inherited = max(inherited, min(cost, stated.get(source, 0)))
            # Restarts of one source each inherit a beginning of its spend, so the longest holds the others.
            inherited_from[source] = max(inherited, inherited_from.get(source, 0))
            cost = max(cost - inherited, 0)
        paid.append(cost)
    unstated = (max(inherited - stated.get(source, 0), 0) for source, inherited in inherited_from.items())
    return math.fsum([*paid, *unstated])


# Which stored trials count: of the versions of a task the newest, and of a trial and its restarts one.

_MOST_NAMED = 5


@dataclass
class _Version:
    """Identities that do not differ. There are several where older results record less."""

    identities: list[Identity] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)

    def takes(self, new: Identity) -> bool:
        """One of the gem's can match two of ours that differ from each other, and must not join them."""
        alike = [each for each in self.identities if bool(each.settings) == bool(new.settings)]
        same = [each for each in self.identities if not each.differences(new)]
        return bool(same) and all(each in same for each in alike)


def versioned(rows: Sequence[Row], *, all_versions: bool) -> list[Row]:
    """In the same order. A trial of an older identity says what differs, and is an entrant of its own or left out."""
    places: dict[object, dict[Identity, list[int]]] = {}
    for position, row in enumerate(rows):
        places.setdefault(row.place, {}).setdefault(row.identity, []).append(position)
    marked = list(rows)
    for by_identity in places.values():
        if len(by_identity) == 1:
            continue
        newest, *others = _newest_first(by_identity, rows)
        for age, version in enumerate(others, 1):
            found = (version.identities[0].differences(each) for each in newest.identities)
            differs = tuple(next(filter(None, found)))
            for position in version.rows:
                marked[position] = replace(rows[position], differs=differs, older=age if all_versions else 0)
    if any(row.inheritance for row in rows):
        for _, *replaced in lineages(marked):
            for position in replaced:
                marked[position] = replace(marked[position], restarted=marked[position].scored)
    return marked


def lineages(rows: Sequence[Row]) -> list[list[int]]:
    """The positions of each trial and its restarts, which share their work. The one that counts comes first."""
    sources = {row.trial: row.inheritance.source for row in rows if row.inheritance}
    found: dict[object, list[tuple[tuple[bool, int, float, str], int]]] = {}
    for position, row in enumerate(rows):
        ancestry = [row.trial]
        while (source := sources.get(ancestry[-1])) and source not in ancestry:
            ancestry.append(source)
        if not row.left_out:
            rank = row.scored, len(ancestry), row.start, row.trial
            found.setdefault((row.place, row.older, ancestry[-1]), []).append((rank, position))
    return [[position for _, position in sorted(lineage, reverse=True)] for lineage in found.values()]


def unreplaced(rows: Sequence[Row]) -> list[Row]:
    """Of one entrant's trials, each invalid last try of an attempt: no retry or resume has scored it since."""
    unnumbered = count(-1, -1)
    in_order = sorted(rows, key=lambda row: (row.start, not row.scored))
    latest = {(row.task, row.attempt or next(unnumbered)): row for row in in_order}
    # A resume takes an invalid trial without a number for the first attempt.
    first = {task: row.start for (task, attempt), row in latest.items() if attempt == 1 and row.scored}
    return [row for row in latest.values() if not row.scored and (row.attempt or first.get(row.task, -1) < row.start)]


def _newest_first(by_identity: dict[Identity, list[int]], rows: Sequence[Row]) -> list[_Version]:
    """By when each way of grading was last used, since a regrade renews old trials; then by the latest start."""
    started = {each: max(rows[row].renewed or rows[row].start for row in own) for each, own in by_identity.items()}
    graded = {each: max(started[each], *(rows[row].regraded or 0 for row in own)) for each, own in by_identity.items()}

    def recency(identity: Identity) -> tuple[float, float]:
        alike = (time for other, time in graded.items() if not identity.grading_differences(other))
        return max(alike), started[identity]

    versions: list[_Version] = []
    for identity in sorted(by_identity, key=recency, reverse=True):
        version = next((each for each in versions if each.takes(identity)), None)
        if version is None:
            versions.append(version := _Version())
        version.identities.append(identity)
        version.rows += by_identity[identity]
    return versions


def what_differs(differences: Iterable[Sequence[str]]) -> str:
    """From the differences of each of some trials, the commonest first."""
    names = [name for name, _ in Counter(name for each in differences for name in each).most_common()]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(one_line(name, 80) for name in names[:_MOST_NAMED]) + more


def left_out_lines(rows: Iterable[Row]) -> list[str]:
    differences = [row.differs for row in rows if row.left_out]
    if not differences:
        return []
    return [
        f"{counted(len(differences), 'older trial')} left out, which measured something else "
        f"({what_differs(differences)}); the cost includes them, and --all-versions shows them"
    ]


# Chooses the stored trials that a report is about.

_Kept = TypeVar("_Kept")


@dataclass(frozen=True)
class Filters:
    """The values of one filter are alternatives, and all filters must hold. So must every metadata pair."""

    tasks: Collection[str] = ()
    tags: Collection[str] = ()
    models: Collection[str] = ()
    """Full ids or short names."""
    metadata: Collection[str] = ()
    """Each is `KEY:VALUE`."""

    def __post_init__(self) -> None:
        for pair in self.metadata:
            if ":" not in pair[1:]:
                raise ConfigError(f"--metadata {pair!r} is not KEY:VALUE; write, for example, category:feature")

    def match(self, result: Result) -> bool:
        if self.tasks and result.task not in self.tasks:
            return False
        if self.tags and not any(tag in self.tags for tag in result.tags):
            return False
        if self.models and result.model not in self.models and short_model(result.model) not in self.models:
            return False
        return not self.metadata or all(_holds(result.metadata, pair) for pair in self.metadata)


def _holds(metadata: dict[str, Any], pair: str) -> bool:
    key, _, wanted = pair.partition(":")
    if key not in metadata:
        return False
    value = metadata[key]
    if days := re.fullmatch(r"(\d{4}-\d\d-\d\d)?\.\.(\d{4}-\d\d-\d\d)?", wanted):
        return bool(re.match(r"\d{4}-", str(value))) and (days[1] or "") <= str(value)[:10] < (days[2] or "~")
    return wanted == (value if isinstance(value, str) else "" if value is None else json.dumps(value))


class Selection(NamedTuple):
    rows: list[Row]
    unreadable: list[Unreadable]
    left_out: list[Row]
    """Trials of older versions, whose spend still counts."""


_EVERYTHING = Filters()


class Copy(NamedTuple, Generic[_Kept]):
    """What a reader keeps of one stored copy of a trial."""

    name: tuple[str, str, str | None, str | None]
    progress: tuple[bool, int]
    """A copy may have been taken while the trial ran, or before it was regraded."""
    kept: _Kept


def copy_of(result: Result, kept: _Kept) -> Copy[_Kept]:
    progress = result.outcome.name != "pending", len(result.previous_grades or ())
    return Copy((result.trial, result.agent, result.model, result.variant), progress, kept)


def furthest(copies: Iterable[Copy[_Kept]]) -> list[_Kept]:
    """A trial that is stored twice counts once. Its furthest copy wins, and among equals the first."""
    best: dict[object, Copy[_Kept]] = {}
    for copy in copies:
        if copy.progress > best.setdefault(copy.name, copy).progress:
            best[copy.name] = copy
    return [copy.kept for copy in best.values()]


def select(
    directories: Iterable[Path], filters: Filters, keep: Callable[[StoredTrial], _Kept]
) -> tuple[list[_Kept], list[Unreadable]]:
    """What `keep` makes of each matching trial, and whatever could not be read, which no filter hides."""
    copies = []
    unreadable: dict[str, Unreadable] = {}
    for directory in directories:
        if not os.path.isdir(directory):
            raise ConfigError(f"no results: {directory} is not a folder; name the runs directory")
        for found in Store(directory).scan():
            if isinstance(found, Unreadable):
                unreadable.setdefault(os.path.realpath(found.path.parent) + os.sep + found.path.name, found)
            elif filters.match(found.result):
                copies.append(copy_of(found.result, keep(found)))
    return furthest(copies), [*unreadable.values()]


def read_rows(
    directories: Sequence[Path],
    filters: Filters = _EVERYTHING,
    *,
    skip_invalid: bool = False,
    all_versions: bool = False,
) -> Selection:
    """The rows in their default order."""
    rows, unreadable = select(directories, filters, lambda found: Row.from_result(found.result))
    rows = [row for row in versioned(rows, all_versions=all_versions) if row.scored or not skip_invalid]
    shown = in_default_order(with_total_steps(row for row in rows if not row.left_out))
    return Selection(shown, unreadable, [row for row in rows if row.left_out])
