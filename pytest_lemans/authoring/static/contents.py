"""Reads files and patches so that a copy is recognised however it was saved."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pytest_lemans.bench.limits import LARGEST_FILE
from pytest_lemans.results.charsets import CharsetError, as_utf8

# Two files this short can be equal by chance: an empty __init__.py, or `exit 0`.
_SHORTEST_TELLING = 24
_HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")


@dataclass
class Change:
    """What a patch does to one file."""

    path: str
    added: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    """The lines that it removes, or shows around its own."""


def text_of(path: Path) -> str:
    """Empty for a file that is large, binary or unreadable."""
    with suppress(OSError):
        if path.stat().st_size <= LARGEST_FILE:
            content = path.read_bytes()
            with suppress(CharsetError):
                content = as_utf8(content)
            if b"\0" not in content:
                return content.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    return ""


def text_fingerprint(text: str) -> str | None:
    """None for a text too short to tell anything."""
    words = " ".join(text.split())
    return hashlib.sha256(words.encode()).hexdigest() if len(words) >= _SHORTEST_TELLING else None


def file_fingerprint(path: Path) -> str | None:
    if text := text_of(path):
        return text_fingerprint(text)
    with suppress(OSError), path.open("rb") as file:
        if path.stat().st_size >= _SHORTEST_TELLING:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def is_patch(path: Path) -> bool:
    return path.suffix in (".patch", ".diff")


def changes_of(patch: str) -> list[Change]:
    changes: list[Change] = []
    old = new = 0
    for line in patch.split("\n"):
        if old > 0 or new > 0:
            if line.startswith("+"):
                changes[-1].added.append(line[1:])
                new -= 1
            elif not line.startswith("\\"):
                changes[-1].before.append(line[1:])
                old, new = old - 1, new - (not line.startswith("-"))
        elif line.startswith("+++ "):
            changes.append(Change(line[4:].partition("\t")[0].strip('"').removeprefix("b/")))
        elif changes and (hunk := _HUNK.match(line)):
            old, new = int(hunk[1] or 1), int(hunk[2] or 1)
    return changes


def squeezed(text: str) -> str:
    """Without the blanks in which two spellings of one line differ."""
    return "".join(text.split())
