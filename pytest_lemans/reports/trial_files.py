"""Reads a stored trial's files, which came out of a sandbox."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from pytest_lemans.results.files import as_dict, as_list, json_object
from pytest_lemans.results.model import Result

# Neither a name nor a link may lead anywhere else.


def artifact_names(directory: Path) -> list[str]:
    """Every regular file at any depth, sorted. A name that is not UTF-8 cannot be linked to, and is left out."""
    names = []
    unvisited = [""]
    while unvisited:
        prefix = unvisited.pop()
        try:
            with os.scandir(directory / prefix) as children:
                for child in children:
                    if child.is_dir(follow_symlinks=False):
                        unvisited.append(f"{prefix}{child.name}/")
                    elif child.is_file(follow_symlinks=False):
                        names.append(prefix + child.name)
        except OSError:
            continue
    return sorted(name for name in names if name.encode(errors="replace").decode() == name)


def read_artifact(directory: Path, name: str, limit: int) -> bytes | None:
    """The first `limit` bytes."""
    file = open_artifact(directory, name)
    if file is None:
        return None
    with file:
        return file.read(min(limit, os.fstat(file.fileno()).st_size))


def open_artifact(directory: Path, name: str) -> BinaryIO | None:
    """Opens each part of the name from the one before, so that no link can be slipped in after a check."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts):
        return None
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(directory, flags)
        for part in parts:
            parent = descriptor
            try:
                descriptor = os.open(part, flags, dir_fd=parent)
            finally:
                os.close(parent)
    except (OSError, ValueError):
        return None
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return os.fdopen(descriptor, "rb")
    os.close(descriptor)
    return None


# The files of a multistep trial.

_OF_A_STEP = re.compile(r"(?:agent|trajectory|agent\.history|agent\.traffic)\.([0-9]{1,4})(?:\.\w+)?")


def of_step(name: str, step: int | None) -> str:
    """`agent.patch` of step 2 is `agent.2.patch`."""
    path = PurePosixPath(name)
    return f"{path.stem}.{step}{path.suffix}" if step else name


def steps_begun(result: Result, files: Iterable[str]) -> set[int]:
    """Empty for a task of one step."""
    names = [*files, *(phase.name for phase in result.phases)]
    begun = {int(match[1]) for name in names if (match := _OF_A_STEP.fullmatch(name))}
    return begun.union(range(1, len(result.steps or ()) + 1)) - {0}


# What the viewer and the audit share in reading a trajectory or a journal, in which any value may be of any type.

_MOST_LINES = 32_000


def journal_steps(journal: bytes, notes: list[str]) -> Iterator[dict[str, Any]]:
    """miniswen's messages in the shape of ATIF steps."""
    step: dict[str, Any] = {}
    damaged = 0
    for line in filter(bytes.strip, journal.split(b"\n", _MOST_LINES)):
        message = json_object(line)
        if not message:
            damaged += 1
        elif message.get("role") == "tool":
            result = {"source_call_id": message.get("tool_call_id"), "content": message.get("content")}
            step.setdefault("observation", {"results": []})["results"].append(result)
        else:
            if step:
                yield step
            calls = map(as_dict, as_list(message.get("tool_calls")))
            step = {
                "source": message.get("role"),
                "message": message.get("content") if "role" in message else message,
                "reasoning_content": message.get("thinking"),
                "tool_calls": [
                    {**call, "tool_call_id": call.get("id"), "function_name": call.get("name")} for call in calls
                ],
                "metrics": message.get("metrics"),
                "extra": message,
            }
    if step:
        yield step
    if damaged:
        notes.append(f"Lines of the journal that cannot be read: {damaged:,}.")


# Splits a patch into its files, and tells what each line does. Not with unidiff: it refuses a whole patch that is
# cut short or miscounted, and the audit must still see that one.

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
