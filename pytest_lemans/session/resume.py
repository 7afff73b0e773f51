"""Assigns stored trials to the cells of a grid, and keeps two runs from paying for one cell."""

import fcntl
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from pytest_lemans.reports.rows import Copy, Place, Row, copy_of, furthest, versioned
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.results.store import Store, StoredTrial, TrialDirectory, Unreadable
from pytest_lemans.session.plan import Cell
from pytest_lemans.trial.record import identity_of

_LOCKS = ".locks"


@dataclass
class Resumption:
    scored: dict[str, TrialDirectory] = field(default_factory=dict)
    """By node id."""
    invalid: dict[str, list[StoredTrial]] = field(default_factory=dict)
    """Each cell's earlier invalid tries, whose spend belongs to the grid."""
    others: list[list[str]] = field(default_factory=list)
    """What differs in each scored trial that measured something else."""
    unreadable: list[Unreadable] = field(default_factory=list)
    outdated: set[TrialDirectory] = field(default_factory=set)
    """Trials of today's version that reports leave out, because another version has run since."""

    def trials_of(self, cell: Cell) -> list[StoredTrial]:
        scored = self.scored.get(cell.nodeid)
        return [*self.invalid.get(cell.nodeid, ()), *([StoredTrial(scored, scored.load())] if scored else [])]

    def renew(self, reused: Iterable[TrialDirectory]) -> None:
        """The settings are back to those of these trials, so reports must show them again."""
        for directory in self.outdated.intersection(reused):
            with suppress(OSError, ValueError):
                directory.save(directory.load().model_copy(update={"renewed_at": datetime.now(UTC)}))


def find_stored(store: Store, cells: Sequence[Cell], plain_runs: Sequence[Cell] = ()) -> Resumption:
    """`plain_runs` are the cells of an experiment's base as a run at that commit has them. Their trials fill gaps."""
    places = {cell.place for cell in (*cells, *plain_runs)}
    unreadable, copies = [], defaultdict(list)
    for found in store.scan():
        if isinstance(found, Unreadable):
            unreadable.append(found)
        elif (place := (found.result.task, found.result.agent, found.result.model, found.result.variant)) in places:
            copies[place].append(copy_of(found.result, found))

    resumption = _matched(cells, copies)
    resumption.unreadable = unreadable
    taken = set(resumption.scored.values())
    for nodeid, directory in _matched(plain_runs, copies).scored.items():
        if directory not in taken:
            resumption.scored.setdefault(nodeid, directory)
    return resumption


def _matched(cells: Iterable[Cell], copies: Mapping[Place, list[Copy[StoredTrial]]]) -> Resumption:
    attempts: dict[Place, dict[int, Cell]] = defaultdict(dict)
    for cell in cells:
        attempts[cell.place][cell.attempt] = cell

    resumption, redactor = Resumption(), Redactor.from_environment()
    for place, stored in copies.items():
        if place not in attempts:
            continue
        cell = next(iter(attempts[place].values()))
        today, same = identity_of(cell.task, cell.model, redactor), []
        trials = furthest(stored)
        rows = versioned([Row.from_result(trial.result) for trial in trials], all_versions=True)
        if any(row.identity.agents_md and not today.differences(row.identity) for row in rows):
            today = today._replace(agents_md=True)
        for trial, row in zip(trials, rows, strict=True):
            if differences := today.differences(row.identity):
                resumption.others += [differences] if row.scored else []
            elif not row.restarted:
                same.append(trial)
                resumption.outdated |= {trial.directory} if row.differs else set()
        _assign(same, attempts[place], resumption)
    return resumption


def _assign(trials: list[StoredTrial], attempts: dict[int, Cell], resumption: Resumption) -> None:
    """By index first, then the oldest into the gaps."""
    gaps = dict(attempts)
    spare = []
    for trial in sorted(trials, key=_start):
        result = trial.result
        if not result.scored:
            if cell := attempts.get(result.index or 1):
                resumption.invalid.setdefault(cell.nodeid, []).append(trial)
        elif result.index in gaps:
            resumption.scored[gaps.pop(result.index).nodeid] = trial.directory
        else:
            spare.append(trial)
    for cell, trial in zip(gaps.values(), spare, strict=False):
        resumption.scored[cell.nodeid] = trial.directory


def _start(trial: StoredTrial) -> float:
    return min((phase.started_at.timestamp() for phase in trial.result.phases if phase.started_at), default=0)


class CellLocks:
    """One byte of one file for each cell, so that shards and other models do not wait for each other.

    The system frees them when their process ends, however it does. A file system without locks must not fail the run.
    """

    def __init__(self, runs: Path) -> None:
        self._runs = runs
        self._descriptor: int | None = None

    def take(self, cells: Sequence[Cell], waiting: Callable[[], None]) -> None:
        """For a resume, which must not read the store until no other run is working on these cells."""
        with suppress(OSError):
            self._runs.mkdir(parents=True, exist_ok=True)
            # In one order, so that no two runs wait for each other.
            for byte in sorted(map(_byte, cells)):
                if not self._lock(byte, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    waiting()
                    self._lock(byte, fcntl.LOCK_EX)

    def share(self, cells: Sequence[Cell]) -> None:
        """For a run that reuses nothing, and so waits for nobody."""
        with suppress(OSError):
            for byte in sorted(map(_byte, cells)):
                self._lock(byte, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _lock(self, byte: int, how: int) -> bool:
        if self._descriptor is None:
            self._descriptor = os.open(self._runs / _LOCKS, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._descriptor, how, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _byte(cell: Cell) -> int:
    """A task's attempts lie side by side, where the system holds them as one lock."""
    return (int.from_bytes(hashlib.sha256(ascii(cell.place).encode()).digest()[:5]) << 20) + cell.attempt
