"""The tasks that a run did not try: they ask for what cannot be given, or they failed their proof.

Such a task leaves no result, and the next run replaces the summary. So each gets a note in `untried/`, which stands
until that agent, model and variant has tried it.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel

from pytest_lemans.reports.rows import Place, Row
from pytest_lemans.results.files import write_atomically
from pytest_lemans.results.store import read_result_file, safe_name
from pytest_lemans.text import counted, one_line

FOLDER = "untried"

Untried = Mapping[tuple[str, str], int]
"""The number of trials, by task and reason."""


class Note(BaseModel, defer_build=True, frozen=True):
    task: str
    agent: str
    model: str | None
    variant: str | None
    shard: int | None = None
    kind: Literal["broken", "unsupported"]
    reason: str
    trials: int
    found_at: AwareDatetime

    @property
    def place(self) -> Place:
        return self.task, self.agent, self.model, self.variant

    def store(self, runs: Path) -> None:
        """In place of an older one. Each shard has its own, so that runs directories merge by copying."""
        digest = hashlib.sha256(ascii((self.place, self.shard)).encode()).hexdigest()[:12]
        file = runs / FOLDER / f"{safe_name(self.task)}-{digest}.json"
        if (older := _read(file)) is None or older.found_at <= self.found_at:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, self.model_dump_json(indent=2) + "\n")


def stored_notes(runs: Path) -> dict[Path, Note]:
    return {file: note for file in sorted((runs / FOLDER).glob("*.json")) if (note := _read(file))}


def _read(file: Path) -> Note | None:
    with suppress(OSError, ValueError):
        return Note.model_validate_json(read_result_file(file))
    return None


def standing_notes(directories: Iterable[Path], rows: Iterable[Row], only: Collection[str] = ()) -> list[Note]:
    """Those that no later trial among `rows` has answered. One that was copied in cannot have deleted its note."""
    notes = [note for runs in directories for note in stored_notes(runs).values() if not only or note.task in only]
    latest: dict[Place, float] = {}
    for row in rows if notes else ():
        latest[row.place] = max(row.start, latest.get(row.place, 0))
    return [note for note in dict.fromkeys(notes) if latest.get(note.place, 0) <= note.found_at.timestamp()]


def note_lines(notes: Iterable[Note]) -> list[str]:
    found: dict[str, Counter[tuple[str, str]]] = {"broken": Counter(), "unsupported": Counter()}
    for note in notes:
        found[note.kind][note.task, note.reason] += note.trials
    return untried_lines(found["broken"], found["unsupported"])


def untried_lines(broken: Untried, unsupported: Untried, most: int | None = 20) -> list[str]:
    return [
        *_lines(broken, "not run, because the task is BROKEN", most),
        *_lines(unsupported, "skipped as unsupported", most),
    ]


def _lines(untried: Untried, why: str, most: int | None) -> Iterator[str]:
    if untried:
        tasks = counted(len({task for task, _ in untried}), "task")
        yield f"{counted(sum(untried.values()), 'trial')} of {tasks} {why}:"
        yield from (f"  {one_line(task)}: {one_line(reason, 600)}" for task, reason in sorted(untried)[:most])
        if most is not None and len(untried) > most:
            yield f"  and {len(untried) - most} more"
