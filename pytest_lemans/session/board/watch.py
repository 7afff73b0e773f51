"""Follows the trials in flight through their files, whichever process runs them."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from pytest_lemans.results.ledger import LEDGER, read_spend, usage_of
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import RESULT, TrialDirectory
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.run import Run


class Mark(Enum):
    SOLVED = auto()
    UNSOLVED = auto()
    INVALID = auto()
    SKIPPED = auto()
    RUNNING = auto()
    QUEUED = auto()


@dataclass
class Try:
    cell: Cell
    directory: TrialDirectory
    phase: str = "starting"
    turns: int = 0
    dollars: float = 0
    """What is known to be spent, less what a restart inherited."""
    unpriced: bool = False
    mark: Mark = Mark.RUNNING
    began: float = field(default_factory=time.monotonic)
    _versions: object = None

    def refresh(self) -> Result | None:
        """The result, if it has changed and can be read."""
        path = self.directory.path
        versions = (_version(path / RESULT), _version(path / LEDGER))
        if versions == self._versions:
            return None
        try:
            result, spends = self.directory.load(), read_spend(path / LEDGER)
        except (OSError, ValueError):
            return None
        self._versions = versions
        self.phase = result.phases[-1].name if result.phases else self.phase
        usage = usage_of(spends)
        self.turns, running = usage.steps or 0, result.outcome.name == "pending"
        self.unpriced = any(spend.cost_usd is None and not (running and spend.in_flight) for spend in spends)
        self.dollars = max(0, usage.known_cost - (result.inherited_usage.known_cost if result.inherited_usage else 0))
        return result


@dataclass(frozen=True)
class Event:
    cell: Cell
    trial: str
    result: Result | None = None
    """None as the trial starts."""


class Watch:
    """Each look costs a few system calls for each trial in flight, and nothing for the others."""

    def __init__(self, run: Run) -> None:
        self.ended: dict[int, Mark] = {}
        """By cell number."""
        self._run = run
        self._active: dict[int, Cell] = {}
        self._tries: dict[int, list[Try]] = {}

    @property
    def running(self) -> list[Try]:
        latest = (tries[-1] for number in self._active if (tries := self._tries.get(number)))
        return [found for found in latest if found.mark is Mark.RUNNING]

    def mark(self, cell: Cell) -> Mark:
        if tries := self._tries.get(cell.number):
            return tries[-1].mark
        return self.ended.get(cell.number, Mark.QUEUED)

    def spend(self) -> tuple[float, bool]:
        """Dollars, and whether some call had no price."""
        tries = [found for tries in self._tries.values() for found in tries]
        return math.fsum(found.dollars for found in tries), any(found.unpriced for found in tries)

    def begin(self, cell: Cell) -> None:
        self._active[cell.number] = cell

    def look(self) -> list[Event]:
        return [event for cell in self._active.values() for event in self._look_at(cell)]

    def end(self, cell: Cell) -> list[Event]:
        events = list(self._look_at(cell))
        self._active.pop(cell.number, None)
        if tries := self._tries.get(cell.number):
            if tries[-1].mark is Mark.RUNNING:
                tries[-1].mark = Mark.INVALID
            self.ended[cell.number] = tries[-1].mark
        elif (untried := self._run.untried.get(cell.nodeid)) and untried.kind == "broken":
            self.ended[cell.number] = Mark.INVALID
        elif directory := self._run.plan.reused.get(cell.nodeid):
            result = Try(cell, directory).refresh()
            self.ended[cell.number] = _mark_of(result) if result else Mark.INVALID
        else:
            self.ended[cell.number] = Mark.SKIPPED
        return events

    def count_late_spend(self) -> None:
        """A call that was in flight when its trial died is billed afterwards."""
        for tries in self._tries.values():
            for found in tries:
                if found.mark is Mark.INVALID:
                    found.refresh()

    def _look_at(self, cell: Cell) -> Iterator[Event]:
        for position, directory in enumerate(self._run.tries.get(cell.nodeid, ())):
            tries = self._tries.setdefault(cell.number, [])
            if position == len(tries):
                tries.append(Try(cell, directory))
                self.ended.pop(cell.number, None)
                yield Event(cell, directory.id)
            found = tries[position]
            result = found.refresh()
            if result and result.outcome.name != "pending" and found.mark is Mark.RUNNING:
                found.mark = _mark_of(result)
                yield Event(cell, directory.id, result)
            if found.mark is not Mark.RUNNING:
                self.ended[cell.number] = found.mark


def _mark_of(result: Result) -> Mark:
    if not result.scored:
        return Mark.INVALID
    return Mark.SOLVED if result.solved else Mark.UNSOLVED


def _version(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
