"""The runs directory."""

import os
import re
import secrets
import shutil
import stat
import string
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from pydantic import ValidationError

from pytest_lemans.results.files import (
    append_line,
    claim,
    is_claimed,
    json_text,
    plain,
    read_json,
    release,
    write_atomically,
)
from pytest_lemans.results.ledger import LEDGER, read_spend, usage_of
from pytest_lemans.results.model import Result, short_model
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.text import one_line

# The runs directory: `<runs>/<model>/<task>__<7 letters or digits>/`, one directory a trial.

_Found = TypeVar("_Found")

RESULT = "result.json"
_TRASH = "_trash"
TRIAL_ID = re.compile(r"__[A-Za-z0-9]{7}\Z")
_LONGEST_NAME = 100
_LARGEST_RESULT = 16 * 1024 * 1024
CUT_SHORT = frozenset({"pending", "cancelled", "harness_crash", "agent_error", "accounting_error"})
"""A call that was in flight, or that a full disk refused, can reach the ledger after such a result was written."""

# The harness's own names, times and figures. A variable such as CACHE_KEY can hold one of them by chance,
# and filtering it there would make the result unreadable or hide it from a resume.
_UNFILTERED = frozenset(
    {"trial", "task", "agent", "model", "variant", "run_id", "restarted_from", "revision", "lemans_version"}
    | {"profile_digest", "task_digest", "settings_digest", "instruction_digest", "backend", "isolation", "image_id"}
    | {"files_digest", "endpoint", "granted"}
    | {"phases", "started_at", "finished_at", "replaced_at", "renewed_at", "inherited_usage", "usage", "name"}
)


@dataclass(frozen=True, slots=True)
class TrialDirectory:
    """One trial's files. Every write is filtered for secrets, and all but `append_json` are atomic."""

    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    def write(self, name: str, content: bytes | str) -> None:
        redactor = Redactor.from_environment()
        filtered = redactor.text(content) if isinstance(content, str) else redactor.bytes(content)
        write_atomically(self._file(name), filtered)

    def write_json(self, name: str, value: Any) -> None:
        write_atomically(self._file(name), json_text(plain(value, Redactor.from_environment().text)))

    def append_json(self, name: str, record: Any) -> None:
        append_line(self._file(name), json_text(plain(record, Redactor.from_environment().text), indent=None))

    def save(self, result: Result) -> None:
        """From saving a `pending` result until saving another, this process claims the trial as running."""
        file, running = self._file(RESULT), result.outcome.name == "pending"
        if running:
            claim(self.path)
        write_atomically(file, json_text(_filtered(result.stored(), Redactor.from_environment())))
        if not running:
            release(self.path)

    def load(self) -> Result:
        """Raises OSError or ValueError. A trial that was cut short gets the spend of its ledger."""
        return self._load(str(self.path))

    def _load(self, spelled: str) -> Result:
        result = Result.from_json(read_result_file(f"{spelled}/{RESULT}"))
        if result.outcome.name in CUT_SHORT and (spends := read_spend(self.path / LEDGER)):
            result.usage = usage_of(spends)
        return result

    def _file(self, name: str) -> Path:
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or not relative.parts:
            raise ValueError(f"{name!r} is not a path inside the trial's directory")
        path = self.path / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


@dataclass(frozen=True, slots=True)
class StoredTrial:
    directory: TrialDirectory
    result: Result


@dataclass(frozen=True, slots=True)
class Unreadable:
    path: Path
    reason: str
    calls: int = 0
    """The model calls in the ledger beside it. No total has them, as nothing says whose they are."""
    known_cost_usd: float = 0


@dataclass(frozen=True)
class Listing:
    trials: list[StoredTrial]
    unreadable: list[Unreadable]


@dataclass(frozen=True)
class Store:
    root: Path

    def create(self, task: str, agent: str, model: str | None) -> TrialDirectory:
        """A new, empty directory. Names may be simplified in its path: the result holds the real ones."""
        group = safe_name(short_model(model) if model else agent)
        parent = self.root / ("trash" if group == _TRASH else group)
        while True:
            suffix = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(7))
            path = parent / f"{safe_name(task)}__{suffix}"
            parent.mkdir(parents=True, exist_ok=True)
            try:
                path.mkdir()
            except FileExistsError:
                continue
            return TrialDirectory(path)

    def read(self) -> Listing:
        """Everything at once, at about 10 kB a trial. For a store of unknown size use `scan`."""
        listing = Listing([], [])
        for found in self.scan():
            if isinstance(found, StoredTrial):
                listing.trials.append(found)
            else:
                listing.unreadable.append(found)
        return listing

    def scan(self) -> Iterator[StoredTrial | Unreadable]:
        """Each result at any depth, one at a time, in the order of their paths."""
        return walk(self.root, trial_at)


def walk(root: Path, look: Callable[[str], _Found | Unreadable | None]) -> Iterator[_Found | Unreadable]:
    """What `look` finds in each folder that may be a trial's. Folders are text, as pathlib is slow to spell them."""
    unvisited = [str(root)]
    while unvisited:
        folder = unvisited.pop()
        found = look(folder)
        if found:
            yield found
            # Files below a trial came from a sandbox. A stray file elsewhere must not hide real trials.
            if not isinstance(found, Unreadable) or TRIAL_ID.search(folder):
                continue
        try:
            unvisited.extend(sorted(_subdirectories(folder), reverse=True))
        except FileNotFoundError:
            continue
        except OSError as error:
            if not found:
                yield Unreadable(Path(folder), _reason(error))


def trial_at(folder: str) -> StoredTrial | Unreadable | None:
    path = Path(folder)
    directory = TrialDirectory(path)
    try:
        return StoredTrial(directory, directory._load(folder))
    except FileNotFoundError:
        return _unreadable(path, f"it is missing, but {LEDGER} is there") if (path / LEDGER).exists() else None
    except (IsADirectoryError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        return _unreadable(path, _reason(error))


def _unreadable(folder: Path, reason: str) -> Unreadable:
    spends = []
    with suppress(OSError):
        spends = read_spend(folder / LEDGER) if (folder / LEDGER).is_file() else []
    return Unreadable(folder / RESULT, reason, len(spends), usage_of(spends).known_cost)


def _subdirectories(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
    return [entry.path for entry in folders if entry.name != _TRASH and not entry.name.startswith(".")]


def read_result_file(path: str | Path) -> bytes:
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        if status.st_size > _LARGEST_RESULT:
            raise ValueError("it is too large to be a result")
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)


def _reason(error: OSError | ValueError) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return one_line(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    return one_line(error.strerror or str(error) if isinstance(error, OSError) else str(error))


def safe_name(name: str) -> str:
    """One path segment that is short, not hidden, and needs no quotes in a shell."""
    safe = re.sub(r"[^\w.-]", "-", name).lstrip(".-")
    return safe.encode()[:_LONGEST_NAME].decode(errors="ignore") or "unnamed"


def _filtered(record: dict[str, Any], redactor: Redactor) -> dict[str, Any]:
    def filtered_value(key: str, value: Any) -> Any:
        if key == "outcome":
            return _filtered(value, redactor)
        if key in ("steps", "previous_grades"):
            return [_filtered(step, redactor) for step in value]
        return value if key in _UNFILTERED else plain(value, redactor.text)

    return {key: filtered_value(key, value) for key, value in record.items()}


# Finds and deletes stored trials, and nothing else.


@dataclass(frozen=True)
class Criteria:
    tasks: Collection[str] = ()
    ttl: float | None = None
    """Seconds since the trial finished. One without a finish time is always old enough."""
    invalid: bool = False

    def match(self, found: StoredTrial | Unreadable) -> bool:
        if isinstance(found, Unreadable):
            task = TRIAL_ID.sub("", found.path.parent.name)
            named = not self.tasks or task in self.tasks or task in map(safe_name, self.tasks)
            return self.invalid and found.path.name == RESULT and named
        result = found.result
        if (self.tasks and result.task not in self.tasks) or (self.invalid and result.scored):
            return False
        finished = result.finished_at
        return self.ttl is None or finished is None or (datetime.now(UTC) - finished).total_seconds() > self.ttl


def find(root: Path, criteria: Criteria) -> tuple[list[Path], list[tuple[Path, str]]]:
    """The directories to delete, and those that match but must stay, each with the reason."""
    doomed, kept = [], []
    for found in filter(criteria.match, Store(root).scan()):
        directory = found.path.parent if isinstance(found, Unreadable) else found.directory.path
        if reason := _reason_to_keep(root, directory, found):
            kept.append((directory, reason))
        else:
            doomed.append(directory)
    return doomed, kept


def _reason_to_keep(root: Path, directory: Path, found: StoredTrial | Unreadable) -> str | None:
    if directory == root:
        return "it is the runs directory itself"
    if not TRIAL_ID.search(directory.name) and not (
        isinstance(found, StoredTrial) and found.result.trial == directory.name
    ):
        return "it is not named like a trial"
    if (directory / RESULT).is_symlink():
        return f"its {RESULT} is a link"
    if isinstance(found, Unreadable) and not _is_damaged_trial(directory):
        return f"its {RESULT} may be another program's"
    return "it is still running" if is_claimed(directory) else None


def _is_damaged_trial(directory: Path) -> bool:
    """Other harnesses name their directories and results as we do, but their JSON is whole and names no trial."""
    try:
        content = read_result_file(directory / RESULT)
    except FileNotFoundError:
        return (directory / LEDGER).exists()
    except (OSError, ValueError):
        return False
    try:
        stored = read_json(content, nan_as_null=True)
    except ValueError:
        return True
    return isinstance(stored, dict) and directory.name in (stored.get("trial"), stored.get("run"))


def delete(root: Path, directory: Path) -> None:
    """Also removes the parents that this leaves empty, below `root`."""
    # The result goes last, so that a deletion that fails or is interrupted can be found and repeated.
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name == RESULT)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry)
        else:
            os.unlink(entry)
    directory.rmdir()
    with suppress(OSError):
        for parent in directory.relative_to(root).parents[:-1]:
            (root / parent).rmdir()
