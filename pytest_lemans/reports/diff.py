"""Splits a patch into its files, and tells what each line does."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_NOTES = {"new file": "new", "deleted file": "deleted", "old mode": "mode changed"}
_BINARY = ("GIT binary patch", "Binary files ")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|[\\\"])")


class Line(NamedTuple):
    kind: str
    text: str
    old: int | None = None
    new: int | None = None


@dataclass
class FileDiff:
    name: str
    notes: list[str] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    is_link: bool = False

    def count(self, kind: str) -> int:
        return sum(line.kind == kind for line in self.lines)


def file_diffs(patch: str) -> list[FileDiff]:
    """Hunks are counted off, since a removed `-- a` looks like a file's header. Empty for what is no patch."""
    files: list[FileDiff] = []
    old = new = old_end = new_end = 0
    for text in patch.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        if text.startswith("diff --git "):
            files.append(FileDiff(_name_in_header(text.removeprefix("diff --git "))))
            old_end = new_end = 0
        elif (old < old_end or new < new_end) and text[:1] in " +-":
            kind = {"+": "added", "-": "removed"}.get(text[:1], "context")
            files[-1].lines.append(
                Line(kind, text, None if kind == "added" else old, None if kind == "removed" else new)
            )
            old += kind != "added"
            new += kind != "removed"
        elif text.startswith("--- ") and (not files or files[-1].lines):
            files.append(FileDiff(_path(text[4:])))
        elif not files:
            continue
        elif hunk := _HUNK.match(text):
            old, new = int(hunk[1]), int(hunk[3])
            old_end, new_end = old + int(hunk[2] or 1), new + int(hunk[4] or 1)
            files[-1].lines.append(Line("hunk", text))
        elif files[-1].lines:
            files[-1].lines.append(Line("hunk", text))
        else:
            _read_header(files[-1], text)
    return files


def _read_header(file: FileDiff, text: str) -> None:
    if text.startswith("+++ ") and not text.startswith("+++ /dev/null"):
        file.name = _path(text[4:])
    elif text.startswith("rename to "):
        file.name = _unquoted(text.removeprefix("rename to "))
    elif text.startswith("rename from "):
        file.notes.append(f"was {_unquoted(text.removeprefix('rename from '))}")
    elif text.startswith(_BINARY):
        file.notes.append("binary")
    else:
        file.is_link |= text.startswith(("new file mode ", "index ")) and text.endswith(" 120000")
        file.notes.extend(note for start, note in _NOTES.items() if text.startswith(start))


def _name_in_header(paths: str) -> str:
    """Both halves name the same file, except for a rename or a copy, whose name a later line gives."""
    return _path(paths[len(paths) // 2 + 1 :])


def _path(spelled: str) -> str:
    return re.sub(r"\A[ab]/", "", _unquoted(spelled.partition("\t")[0]))


def _unquoted(name: str) -> str:
    if not name.startswith('"'):
        return name
    raw = _ESCAPE.sub(lambda match: bytes([int(match[1], 8)]) if match[1].isdigit() else match[1], name[1:-1].encode())
    return raw.decode(errors="replace")
