"""A report's lines and columns, apart from the format that they are printed in."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.layout import CsvValue
from pytest_lemans.text import one_line

Line = TypeVar("Line")


@dataclass(frozen=True)
class Column(Generic[Line]):
    name: str
    show: Callable[[Line], str]
    rank: Callable[[Line], Any]
    """What the column sorts by. None is a missing value."""
    shown: bool = True
    high_first: bool = True


def name_column(name: str, value: Callable[[Line], str | None], shown: bool = True) -> Column[Line]:
    return Column(name, lambda line: value(line) or "-", value, shown, high_first=False)


def figure_column(
    name: str, value: Callable[[Line], float | None], show: Callable[[float | None], str], shown: bool = True
) -> Column[Line]:
    return Column(name, lambda line: show(value(line)), value, shown)


@dataclass(frozen=True)
class View(Generic[Line]):
    lines: Sequence[Line]
    columns: Sequence[Column[Line]]
    fields: Mapping[str, Callable[[Line], CsvValue]]
    """Raw values for CSV and JSON, where the columns round and shorten."""

    def sorted_by(self, spec: str) -> Self:
        """Missing values go last in either direction, and ties keep their order."""
        columns = self._by_name()
        terms = list(_terms(spec, columns))
        for name, _ in terms:
            if name not in columns:
                known = ", ".join(one_line(column.name) for column in self.columns)
                raise ConfigError(f"--sort: {name!r} is not a column of this report; join any of these with -: {known}")
        lines = list(self.lines)
        for name, reverse in reversed(terms):
            column = columns[name]
            ranked = [line for line in lines if column.rank(line) is not None]
            ranked.sort(key=column.rank, reverse=column.high_first != reverse)
            lines = ranked + [line for line in lines if column.rank(line) is None]
        return replace(self, lines=lines)

    def hiding(self, spec: str) -> Self:
        """Unknown names are ignored, so that one spec can serve every report."""
        columns = self._by_name()
        hidden = {columns[name].name for name, _ in _terms(spec, columns) if name in columns}
        left = [column for column in self.columns if column.name not in hidden]
        if not any(column.shown for column in left):
            raise ConfigError("--hide-columns hides every column; leave at least one")
        return replace(self, columns=left)

    def cells(self) -> Iterator[Sequence[str]]:
        """The header, then each line as a table shows it."""
        columns = [column for column in self.columns if column.shown]
        yield [column.name for column in columns]
        yield from zip(*(map(column.show, self.lines) for column in columns), strict=True)

    def values(self) -> Iterator[Sequence[CsvValue]]:
        """The header, then each line's raw values."""
        yield list(self.fields)
        yield from zip(*(map(value, self.lines) for value in self.fields.values()), strict=True)

    def _by_name(self) -> dict[str, Column[Line]]:
        columns = {column.name: column for column in self.columns}
        return ({"cost": columns["cost_usd"]} if "cost_usd" in columns else {}) | columns


def _terms(spec: str, names: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it has a `^`. The longest known name matches first, as a feature's may hold dashes."""
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    for caret, name in re.findall(rf"-(\^?)((?:{known})(?=-|\Z)|[^-]*)", f"-{spec}"):
        yield name, bool(caret)
