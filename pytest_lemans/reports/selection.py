"""Chooses the stored trials that a report is about."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.rows import Row, in_default_order, with_total_steps
from pytest_lemans.reports.versions import versioned
from pytest_lemans.results.model import Result, short_model
from pytest_lemans.results.store import Store, StoredTrial, Unreadable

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
