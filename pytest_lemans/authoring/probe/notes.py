"""What a probe said of itself, in the agent's phase and during grading."""

import re
from collections import defaultdict
from pathlib import Path

from pytest_lemans.text import one_line

Notes = defaultdict[str, list[str]]

_NOTE = re.compile(r"^lemans-probe (\w+) (.*)$", re.MULTILINE)
_LIMIT = 1_000_000


def read_notes(trial: Path) -> Notes:
    """The distinct texts of each kind, in order."""
    found: dict[tuple[str, str], None] = {}
    for name in ("oracle.log", "probe.txt", "verifier.log"):
        if (trial / name).is_file():
            with (trial / name).open(encoding="utf-8", errors="replace") as file:
                found.update(dict.fromkeys(_NOTE.findall(file.read(_LIMIT))))
    notes: Notes = defaultdict(list)
    for kind, text in found:
        notes[kind].append(one_line(text, 400))
    return notes
