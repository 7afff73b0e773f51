"""The trials that the viewer shows."""

import hashlib
import json
import os
import re
import stat
import threading
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.audit.report import audit_trial
from pytest_lemans.reports.rows import Copy, Row, copy_of, furthest, in_default_order, with_total_steps
from pytest_lemans.reports.run_files import Note, note_lines, standing_notes, stored_notes
from pytest_lemans.reports.statistics.leaderboard import Trial, with_versions
from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.reports.tables import Report, trial_view
from pytest_lemans.reports.trial_files import artifact_names
from pytest_lemans.results.files import json_text, plain
from pytest_lemans.results.ledger import LEDGER
from pytest_lemans.results.store import RESULT, StoredTrial, TrialDirectory, Unreadable, trial_at, walk
from pytest_lemans.viewer.experiment import Experiment, Flip, read_experiment

# The trials of a runs directory, kept up to date by reading only the results that changed.

_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]|\A\.")
_LONGEST_KEY = 120

_Stamp = tuple[tuple[int, ...], ...]
_Found = Copy[tuple[Trial, Path]] | Unreadable


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    """Unique, and safe as a file name. It is the trial's id, unless that is not both."""
    row: Row
    directory: Path


Pair = tuple[Entry, Entry]


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    trials: list[Trial]
    """Those of `entries`, and those that are left out."""
    unreadable: list[Unreadable]
    version: str
    untried: list[str]
    """Lines on the tasks that were found broken or unsupported."""
    experiment: Experiment | str | None
    """A string says why its verdict is not shown."""
    flips: list[tuple[Flip, Pair | None]]
    """The experiment's, each with its trials if they are here."""

    @property
    def left_out(self) -> list[Row]:
        return [trial.row for trial in self.trials if trial.row.left_out]

    @cached_property
    def by_key(self) -> dict[str, Entry]:
        """Every trial that has a page. One that the lists leave out has one if the experiment links to it."""
        return {entry.key: entry for entry in chain(self.entries, *self.flipped_pairs.values())}

    @cached_property
    def flipped_pairs(self) -> dict[tuple[str, str], Pair]:
        return {(pair[0].key, pair[1].key): pair for _, pair in self.flips if pair}

    def pair(self, left: str, right: str) -> Pair | None:
        """Two trials of one task."""
        one, other = self.by_key.get(left), self.by_key.get(right)
        return (one, other) if one and other and left != right and one.row.task == other.row.task else None


@dataclass(frozen=True, slots=True)
class _Reading:
    stamp: _Stamp
    found: _Found | None


class Catalogue:
    def __init__(self, runs: Path, *, all_versions: bool = False) -> None:
        if not os.path.isdir(runs):
            raise ConfigError(f"no results: {runs} is not a folder; name the runs directory with --runs-dir")
        self.runs = Path(runs).resolve()
        self._lock = threading.Lock()
        self._all_versions = all_versions
        self._readings: dict[str, _Reading] = {}
        self._found: list[_Found] = []
        self._notes: dict[Path, Note] = {}
        self._experiment: Experiment | str | None = None
        self._listing = self._list()

    def current(self) -> Listing:
        readings: dict[str, _Reading] = {}

        def look(folder: str) -> _Found | None:
            if not any(stamp := _stamp(folder)):
                return None
            known = self._readings.get(folder)
            readings[folder] = known if known and known.stamp == stamp else _Reading(stamp, self._read(folder, stamp))
            return readings[folder].found

        with self._lock:
            found, notes = list(walk(self.runs, look)), stored_notes(self.runs)
            rows = (each.kept[0].row for each in found if not isinstance(each, Unreadable))
            now = found, readings, notes, read_experiment(self.runs, rows)
            if now != (self._found, self._readings, self._notes, self._experiment):
                self._found, self._readings, self._notes, self._experiment = now
                self._listing = self._list()
            return self._listing

    def _list(self) -> Listing:
        chosen = furthest(each for each in self._found if not isinstance(each, Unreadable))
        trials = with_versions([trial for trial, _ in chosen], all_versions=self._all_versions)
        # Some file systems ignore case.
        uses = Counter(trial.row.trial.lower() for trial in trials)
        everyone = [
            Entry(_key(trial, uses[trial.row.trial.lower()] > 1), trial.row, path)
            for trial, (_, path) in zip(trials, chosen, strict=True)
        ]
        entries = [entry for entry in everyone if not entry.row.left_out]
        unreadable = [each for each in self._found if isinstance(each, Unreadable)]
        untried = note_lines(standing_notes([self.runs], (trial.row for trial in trials)))
        stamps = [(folder, reading.stamp) for folder, reading in self._readings.items()]
        experiment = self._experiment
        flips = _flips(experiment, everyone) if isinstance(experiment, Experiment) else []
        version = _digest((unreadable, stamps, untried, experiment))
        return Listing(entries, trials, unreadable, version, untried, experiment, flips)

    def _read(self, folder: str, stamp: _Stamp) -> _Found | None:
        if any(file and stat.S_ISLNK(file[0]) for file in stamp):
            return Unreadable(Path(folder, RESULT), f"it or {LEDGER} is a link; put the file in its place")
        found = trial_at(folder)
        if isinstance(found, StoredTrial):
            return copy_of(found.result, (Trial.of(found), found.directory.path))
        return found


def _flips(experiment: Experiment, entries: list[Entry]) -> list[tuple[Flip, Pair | None]]:
    """An id that several trials share names none of them."""
    named: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        named.setdefault((entry.row.task, entry.row.trial), []).append(entry)

    def pair(flip: Flip) -> Pair | None:
        match named.get((flip.task, flip.trial_a)), named.get((flip.task, flip.trial_b)):
            case [a], [b] if a is not b:
                return a, b
        return None

    return [(flip, pair(flip)) for flip in experiment.flipped]


def _stamp(folder: str) -> _Stamp:
    """A running trial's cost comes from its ledger, so that counts as part of its result."""
    return _file_stamp(f"{folder}/{RESULT}"), _file_stamp(f"{folder}/{LEDGER}")


def _file_stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.lstat(path)
    except OSError:
        return ()
    return status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns


def _key(trial: Trial, shared: bool) -> str:
    name = trial.row.trial
    safe = _UNSAFE.sub("-", name)[:_LONGEST_KEY]
    return name if name and safe == name and not shared else f"{safe}~{_digest((name, trial.entrant[:3]))}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


# How many findings the audit has for each trial of a list. That reads every trajectory, so it is done on request.

Flags = dict[str, tuple[int, bool]]
"""By key: the number of findings, and whether something could not be audited. Other trials are left out."""


class Flagger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Path, tuple[Row, tuple[int, bool]]] = {}

    def flags(self, listing: Listing) -> Flags:
        """The catalogue keeps a trial's row for as long as its result and its ledger stay the same."""
        flags = {}
        with self._lock:
            for entry in listing.entries:
                known = self._known.get(entry.directory)
                if not known or known[0] is not entry.row:
                    audit = audit_trial(entry.directory)
                    known = entry.row, (len(audit.findings) + audit.left_out, bool(audit.gaps))
                    self._known[entry.directory] = known
                if any(known[1]):
                    flags[entry.key] = known[1]
        return flags


# The JSON that the viewer serves.


def runs_json(listing: Listing) -> str:
    """What `lemans report --format json` prints, with the summary's lines and each row's `id` in the other routes."""
    rows = in_default_order(with_total_steps(entry.row for entry in listing.entries))
    report = Report(trial_view(rows, False), rows, listing.unreadable, listing.left_out, listing.untried)
    document = json.loads(report.json())
    keys = {
        (entry.row.trial, entry.row.agent, entry.row.model, entry.row.variant): entry.key for entry in listing.entries
    }
    for shown, row in zip(document["rows"], rows, strict=True):
        shown["id"] = keys[row.trial, row.agent, row.model, row.variant]
    return json.dumps(document | {"summary_lines": summary_lines(rows, listing.unreadable, listing.left_out)})


def run_json(entry: Entry) -> str:
    """Raises OSError or ValueError if the result has become unreadable."""
    result = TrialDirectory(entry.directory).load()
    return json_text(
        {"id": entry.key, "result": plain(result.stored(), str), "artifacts": artifact_names(entry.directory)}
    )
