"""How figures and tables are shown."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, Self, TypeVar

from pytest_lemans.errors import ConfigError
from pytest_lemans.results.files import half_up
from pytest_lemans.text import counted, one_line, printable

# How numbers are shown. Halves always round up.

MISSING = "-"


def _rounded(value: float, decimals: int) -> float:
    """Decimal arithmetic is slow, and only matters near a half."""
    scale: int = 10**decimals
    scaled = value * scale
    return round(scaled) / scale if 0 <= scaled < 1e9 and abs(scaled % 1 - 0.5) > 1e-4 else half_up(value, decimals)


@lru_cache(maxsize=256)
def number(value: float | None, decimals: int = 4) -> str:
    return MISSING if value is None else f"{_rounded(value, decimals):g}"


def fixed(value: float, decimals: int) -> str:
    return f"{_rounded(value, decimals):.{decimals}f}"


def dollars(value: float | None) -> str:
    return MISSING if value is None else f"${number(value)}"


def spent(known: str, unknown_calls: int) -> str:
    """`known` is an amount, with its sign."""
    return f"at least {known}, and {counted(unknown_calls, 'call')} of unknown cost" if unknown_calls else known


def cost_cell(known: float | None, unknown_calls: int) -> str:
    """The same for a table."""
    return dollars(known) if not unknown_calls else f"{dollars(known)}+?" if known else "?"


def percent(part: int, whole: int) -> str:
    # In integers: 29 / 200 * 100 is just under 14.5 as a float.
    return f"{(200 * part + whole) // (2 * whole)}%"


def token_count(value: float | None) -> str:
    if value is None:
        return MISSING
    if value < 999.5:
        return fixed(value, 0)
    size, unit = (1e3, "K") if value < 999_950 else (1e6, "M") if value < 999_950_000 else (1e9, "B")
    return fixed(value / size, 1) + unit


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    whole = int(seconds + 0.5)
    return f"{whole // 60}m {whole % 60}s" if whole >= 60 else f"{whole}s"


# Lays cells out for a terminal, a spreadsheet or a Markdown page. In each, hostile text stays text.

CsvValue = str | float | bool | None

_WIDEST_CELL = 200
_WORDS = (str, bool)
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|\t")
# Words, figures and ratios: nothing that Markdown would turn into a link, a tag, emphasis or mathematics.
_PLAIN_MARKDOWN = re.compile(r"(?!.*www\.)\$?[A-Za-z0-9 .,/?()%-]*", re.IGNORECASE)


def text_table(lines: Iterable[Sequence[str]]) -> str:
    """Left-aligned columns, two spaces apart. The first line is the header."""
    from tabulate import tabulate

    # The header goes in as a row, since tabulate would widen each column by two for it.
    cells = [[_as_long_as_wide(one_line(cell, _WIDEST_CELL)) for cell in line] for line in lines]
    return tabulate(cells, tablefmt="plain", disable_numparse=True, preserve_whitespace=True).replace("\0", "")


def _as_long_as_wide(cell: str) -> str:
    """With a NUL for each wide character. tabulate would need wcwidth for those, which takes 0.2 s to load."""
    if cell.isascii():
        return cell
    cell = unicodedata.normalize("NFC", cell)
    return cell + "\0" * sum(unicodedata.east_asian_width(character) in "WF" for character in cell)


def csv_table(lines: Iterable[Sequence[CsvValue]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(
        [_csv_text(value) if isinstance(value, _WORDS) else value for value in line] for line in lines
    )
    return output.getvalue()


@lru_cache(maxsize=1024)
def _csv_text(value: str | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    text = printable(value)
    return "'" + text if _FORMULA.match(text) else text


def markdown_table(lines: Iterable[Sequence[str]]) -> str:
    """The first line is the header."""
    header, *body = ([_markdown_cell(cell) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body))


@lru_cache(maxsize=1024)
def _markdown_cell(cell: str) -> str:
    text = one_line(cell)
    if _PLAIN_MARKDOWN.fullmatch(text):
        return text
    # A pipe ends the cell even inside a code span, unless an odd number of backslashes comes before it.
    text = re.sub(r"(\\*)\|", r"\1\1\\|", text)
    fence = _fence(text, shortest=1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def markdown_block(lines: Iterable[str]) -> str:
    text = printable("\n".join(lines))
    fence = _fence(text, shortest=3)
    return f"{fence}text\n{text}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    """More backticks than any run of them in `text`."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


# A report's lines and columns, apart from the format that they are printed in.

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
