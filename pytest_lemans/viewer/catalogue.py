"""The trials of a runs directory, kept up to date by reading only the results that changed."""

import hashlib
import os
import re
import stat
import threading
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.selection import Filters
from pytest_lemans.reports.statistics.trials import Trial, read_trials
from pytest_lemans.reports.tally import Entrant
from pytest_lemans.results.ledger import LEDGER
from pytest_lemans.results.store import RESULT, TRIAL_ID, Unreadable

_EVERYTHING = Filters()
_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]|\A\.")
_LONGEST_KEY = 120

_Stamp = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    """Unique, and safe as a file name. It is the trial's id, unless that is not both."""
    row: Row
    directory: Path


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    trials: list[Trial]
    """In the order of `entries`."""
    unreadable: list[Unreadable]
    version: str

    @cached_property
    def by_key(self) -> dict[str, Entry]:
        return {entry.key: entry for entry in self.entries}


@dataclass(frozen=True, slots=True)
class _Reading:
    stamp: _Stamp
    path: Path
    found: Trial | Unreadable | None


class Catalogue:
    def __init__(self, runs: Path) -> None:
        if not os.path.isdir(runs):
            raise ConfigError(f"no results: {runs} is not a folder; name the runs directory with --runs-dir")
        self.runs = Path(runs).resolve()
        self._lock = threading.Lock()
        self._readings: dict[str, _Reading] = {}
        self._listing = _listing({})

    def current(self) -> Listing:
        with self._lock:
            readings = self._walk()
            if readings != self._readings:
                self._readings, self._listing = readings, _listing(readings)
            return self._listing

    def _walk(self) -> dict[str, _Reading]:
        """Visits what `Store.scan` does, in its order."""
        readings = {}
        unvisited = [str(self.runs)]
        while unvisited:
            folder = unvisited.pop()
            if any(stamp := _stamp(folder)):
                known = self._readings.get(folder)
                reading = readings[folder] = known if known and known.stamp == stamp else _read(folder, stamp)
                if isinstance(reading.found, Trial) or (reading.found and TRIAL_ID.search(folder)):
                    continue
            try:
                with os.scandir(folder) as children:
                    names = [child.name for child in children if child.is_dir(follow_symlinks=False)]
            except FileNotFoundError:
                continue
            except OSError as error:
                readings.setdefault(folder, _Reading((), Path(folder), Unreadable(Path(folder), str(error.strerror))))
                continue
            names.sort(reverse=True)
            unvisited.extend(f"{folder}/{name}" for name in names if name != "_trash" and not name.startswith("."))
        return readings


def _stamp(folder: str) -> _Stamp:
    """A running trial's cost comes from its ledger, so that counts as part of its result."""
    return _file_stamp(f"{folder}/{RESULT}"), _file_stamp(f"{folder}/{LEDGER}")


def _file_stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.lstat(path)
    except OSError:
        return ()
    return status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns


def _read(folder: str, stamp: _Stamp) -> _Reading:
    path = Path(folder)
    if any(file and stat.S_ISLNK(file[0]) for file in stamp):
        return _Reading(stamp, path, Unreadable(path / RESULT, f"it or {LEDGER} is a link; put the file in its place"))
    trials, unreadable = _trials_in([path])
    if trials and trials[0].directory == folder:
        return _Reading(stamp, path, trials[0])
    return _Reading(stamp, path, next((found for found in unreadable if found.path.parent == path), None))


def _trials_in(directories: list[Path]) -> tuple[list[Trial], list[Unreadable]]:
    try:
        return read_trials(directories, _EVERYTHING)
    except ConfigError:  # It was deleted just now.
        return [], []


def _listing(readings: dict[str, _Reading]) -> Listing:
    copies: dict[tuple[str, Entrant], list[tuple[Trial, Path]]] = {}
    for reading in readings.values():
        if isinstance(trial := reading.found, Trial):
            copies.setdefault((trial.row.trial, trial.entrant), []).append((trial, reading.path))
    chosen = [_furthest(same) for same in copies.values()]
    # Some file systems ignore case.
    uses = Counter(trial.row.trial.lower() for trial, _ in chosen)
    entries = [Entry(_key(trial, uses[trial.row.trial.lower()] > 1), trial.row, path) for trial, path in chosen]
    unreadable = [reading.found for reading in readings.values() if isinstance(reading.found, Unreadable)]
    version = _digest([(folder, reading.stamp) for folder, reading in readings.items()])
    return Listing(entries, [trial for trial, _ in chosen], unreadable, version)


def _furthest(copies: list[tuple[Trial, Path]]) -> tuple[Trial, Path]:
    if len(copies) == 1:
        return copies[0]
    counted = {trial.directory for trial in _trials_in([path for _, path in copies])[0]}
    return next((copy for copy in copies if copy[0].directory in counted), copies[0])


def _key(trial: Trial, shared: bool) -> str:
    name = trial.row.trial
    safe = _UNSAFE.sub("-", name)[:_LONGEST_KEY]
    return name if name and safe == name and not shared else f"{safe}~{_digest((name, trial.entrant))}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
