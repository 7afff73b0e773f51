"""Lays cells out for a terminal, a spreadsheet or a Markdown page. In each, hostile text stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from pytest_lemans.text import one_line, printable

CsvValue = str | float | bool | None

_WIDEST_CELL = 200
_WORDS = (str, bool)
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|\t")
# Words, figures and ratios: nothing that Markdown would turn into a link, a tag, emphasis or mathematics.
_PLAIN_MARKDOWN = re.compile(r"(?!.*www\.)\$?[A-Za-z0-9 .,/?()%-]*", re.IGNORECASE)


def text_table(lines: Iterable[Sequence[str]]) -> str:
    """Left-aligned columns, two spaces apart. The first line is the header."""
    columns = [padded(column) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def padded(cells: Sequence[str]) -> list[str]:
    """Each cell as one printable line, all as wide on a terminal as the widest."""
    joined, longest = "".join(cells), max(map(len, cells), default=0)
    if joined.isascii() and joined.isprintable() and longest <= _WIDEST_CELL:
        return [cell.ljust(longest) for cell in cells]
    shown = {cell: one_line(cell, _WIDEST_CELL) for cell in set(cells)}
    widths = {cell: _width(text) for cell, text in shown.items()}
    widest = max(widths.values(), default=0)
    filled = {cell: text + " " * (widest - widths[cell]) for cell, text in shown.items()}
    return [filled[cell] for cell in cells]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (character for character in text if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in visible)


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
