"""Chooses the stored trials that a report is about."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.rows import Row, in_default_order, with_total_steps
from pytest_lemans.results.model import Result, short_model
from pytest_lemans.results.store import Store, StoredTrial, Unreadable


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


_EVERYTHING = Filters()


def read_rows(directories: Sequence[Path], filters: Filters = _EVERYTHING, *, skip_invalid: bool = False) -> Selection:
    """The rows in their default order, and whatever could not be read, which no filter hides.

    A trial that is stored twice counts once. Its furthest copy wins, and among equals the first.
    """
    furthest: dict[tuple[str, str, str | None], tuple[tuple[bool, int], Row]] = {}
    unreadable: dict[str, Unreadable] = {}
    for found in _scan(directories):
        if isinstance(found, Unreadable):
            unreadable.setdefault(os.path.realpath(found.path.parent) + os.sep + found.path.name, found)
        elif filters.match(result := found.result):
            identity, progress = (result.trial, result.agent, result.model), _progress(result)
            if identity not in furthest or progress > furthest[identity][0]:
                furthest[identity] = progress, Row.from_result(result)
    rows = with_total_steps(row for _, row in furthest.values())
    return Selection(in_default_order(row for row in rows if row.scored or not skip_invalid), [*unreadable.values()])


def _scan(directories: Iterable[Path]) -> Iterator[StoredTrial | Unreadable]:
    for directory in directories:
        if not os.path.isdir(directory):
            raise ConfigError(f"no results: {directory} is not a folder; name the runs directory")
        yield from Store(directory).scan()


def _progress(result: Result) -> tuple[bool, int]:
    """A copy may have been taken while the trial ran, or before it was regraded."""
    return result.outcome.name != "pending", len(result.previous_grades or ())
