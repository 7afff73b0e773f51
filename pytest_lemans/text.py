"""Keeps text from a sandbox or a model inert and short."""

import re
from collections.abc import Iterable

# Controls other than tab and newline, bidirectional overrides, and code points that XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on or an XML parser would refuse."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 200) -> str:
    """The first line of `text`, printable and at most `limit` characters long."""
    line = printable(text.strip()[: limit + 1]).partition("\n")[0].replace("\t", " ")
    return line if len(line) <= limit else line[: limit - 1] + "…"


def tail(text: str, limit: int = 2000) -> str:
    """The end of `text`, with the cut marked."""
    text = text.strip()
    return text if len(text) <= limit else "…" + text[-limit:]


def listed(names: Iterable[str], most: int = 10) -> str:
    distinct = sorted(set(names))
    shown = ", ".join(one_line(name) for name in distinct[:most])
    return shown if len(distinct) <= most else f"{shown} and {len(distinct) - most} more"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"
