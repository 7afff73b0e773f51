"""Decides which trials may start under `--lemans-max-cost`.

Each try asks in its own process, through a record on disk. So retries, and runs with and without workers, follow one
rule.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pytest_lemans.gateway.purse import Purse, shared_record
from pytest_lemans.reports.figures import counted
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.spend import known_spend
from pytest_lemans.results.ledger import LEDGER, read_spend, reserve_for, usage_of
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.results.store import StoredTrial, TrialDirectory
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.resume import Resumption
from pytest_lemans.text import one_line

_POLL_SECONDS = 0.1


class NotLaunched(Exception):
    """Its text is the reason."""


@dataclass
class _State:
    """Cells go by their node ids."""

    running: dict[str, int] = field(default_factory=dict)
    """How many tries each had before this one."""
    waiting: list[str] = field(default_factory=list)
    scored: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For each entrant, the number of scored trials and the cost of the dearest."""
    unpriced: list[tuple[str, str, float]] = field(default_factory=list)
    """The cell, the id and the known spend of each trial with spend of which the gateway knows nothing."""
    unknown_calls: int = 0
    """Those that the purse holds a reserve for."""
    cut: int = 0
    """Tries that were refused or cancelled."""
    last_refusal: str | None = None
    stopping: bool = False


@dataclass(frozen=True)
class BudgetReport:
    line: str
    cut_the_grid: bool


class Budget:
    def __init__(self, plan: Plan, cap: float) -> None:
        self.purse = Purse(plan.journal.folder / "purse.json", cap)
        self._plan = plan
        self._file: Path = plan.journal.folder / "launches.json"

    def covers(self, cell: Cell) -> bool:
        return cell.task.agent.name not in REFERENCE_AGENTS

    def count_resumed(self, cells: Sequence[Cell], resumption: Resumption) -> None:
        paid, reserve = [], 0.0
        with self._state() as state:
            for cell in filter(self.covers, cells):
                trials = list(resumption.invalid.get(cell.nodeid, ()))
                if directory := resumption.scored.get(cell.nodeid):
                    trials.append(StoredTrial(directory, directory.load()))
                for trial in trials:
                    paid.append(row := Row.from_result(trial.result))
                    reserve += _learn(state, cell, row, trial.directory)
        self.purse.add(known_spend(paid), reserve)

    def reserve(self, cell: Cell) -> None:
        """Wait until the cell's next try may start, or raise `NotLaunched`. Call `release` afterwards, either way."""
        while True:
            with self._state() as state:
                if state.stopping:
                    raise NotLaunched("the run is stopping")
                if cell.nodeid not in state.waiting:
                    state.waiting.append(cell.nodeid)
                first = min(state.waiting, key=lambda nodeid: self._plan.cells[nodeid].number) == cell.nodeid
                refusal = self._refusal(state, cell) if first and not state.running else None
                if refusal:
                    state.cut += 1
                    state.last_refusal = refusal
                elif first and (not state.running or self._fits_beside_others(state, cell)):
                    state.waiting.remove(cell.nodeid)
                    state.running[cell.nodeid] = len(self._plan.journal.tries(cell))
                    return
            if refusal:
                raise NotLaunched(f"--lemans-max-cost {self.purse.cap:g}: {refusal}")
            time.sleep(_POLL_SECONDS)

    def release(self, cell: Cell) -> None:
        """The cell's try is over, however it ended."""
        with self._state() as state:
            if cell.nodeid in state.waiting:
                state.waiting.remove(cell.nodeid)
            directory = self._current_try(state, cell) if cell.nodeid in state.running else None
            state.running.pop(cell.nodeid, None)
            if directory is None:
                return
            try:
                row = Row.from_result(directory.load())
            except (OSError, ValueError):
                # The purse has its spend, and the books report the loss.
                return
            _learn(state, cell, row, directory)
            state.cut += row.outcome == "cancelled" and self.purse.left() <= 0

    def stop(self) -> None:
        """Turn away the trials that wait."""
        with self._state() as state:
            state.stopping = True

    def report(self) -> BudgetReport:
        with self._state() as state:
            parts = [f"--lemans-max-cost {self.purse.cap:g}: ${round(self.purse.spent(), 6):g} spent"]
            if state.unknown_calls:
                calls = counted(state.unknown_calls, "call")
                parts.append(f"{calls} of unknown cost, counted as ${round(self.purse.reserved(), 6):g} more")
            if state.unpriced:
                presumed = self._presumed(state)
                amount = f", counted as ${round(presumed, 6):g} more" if presumed < math.inf else ""
                parts.append(f"{counted(len(state.unpriced), 'trial')} of unknown cost{amount}")
            if state.cut:
                reason = state.last_refusal or "the budget is spent"
                parts.append(f"{counted(state.cut, 'trial')} skipped or cancelled, because {reason}")
            return BudgetReport("; ".join(parts), bool(state.cut))

    def _refusal(self, state: _State, cell: Cell) -> str | None:
        """Why the cell may not start even alone.

        Its whole `cost_limit` need not fit, or a generous limit would leave most of a small budget unused.
        """
        for nodeid, trial, _ in state.unpriced:
            other = self._plan.cells[nodeid]
            if other.task.agent.cost_limit is None and _entrant(other) not in state.scored:
                return f"the cost of {one_line(trial)} is unknown, with no agent.cost_limit or scored trial to go by"
        left = self.purse.left(self._presumed(state))
        if left <= 0:
            return "the budget is spent"
        _, dearest = state.scored.get(_entrant(cell), (0, 0))
        limit = cell.task.agent.cost_limit
        if left < round(dearest if limit is None else min(dearest, limit), 9):
            return "what is left may not cover another trial"
        return None

    def _fits_beside_others(self, state: _State, cell: Cell) -> bool:
        running = [self._plan.cells[nodeid] for nodeid in state.running]
        if cell.task.agent.cost_limit is None:
            # An estimate from few trials is trusted with few.
            count, _ = state.scored.get(_entrant(cell), (0, 0))
            if sum(_entrant(other) == _entrant(cell) for other in running) > count:
                return False
        # Ledgers are read before the purse and written after it, so no call is missed in between.
        reserved = sum(_reserve(state, other, _known_spend(self._current_try(state, other))) for other in running)
        set_aside = reserved + self._presumed(state)
        return self.purse.left(set_aside) > 0 and self.purse.left(set_aside + _reserve(state, cell, 0)) >= 0

    def _presumed(self, state: _State) -> float:
        """What calls of unknown cost are taken to have cost."""
        total = 0.0
        for nodeid, _, known in state.unpriced:
            cell = self._plan.cells[nodeid]
            limit = cell.task.agent.cost_limit
            total += state.scored.get(_entrant(cell), (0, math.inf))[1] if limit is None else max(limit - known, 0)
        return total

    def _current_try(self, state: _State, cell: Cell) -> TrialDirectory | None:
        tries = self._plan.journal.tries(cell)
        return tries[-1] if len(tries) > state.running[cell.nodeid] else None

    @contextmanager
    def _state(self) -> Iterator[_State]:
        record: dict[str, Any]
        with shared_record(self._file) as record:
            state = _State(**record)
            yield state
            record.update(asdict(state))


def _entrant(cell: Cell) -> str:
    """Trials that are likely to cost about the same."""
    return repr((cell.task.agent.name, cell.model, cell.task.variant))


def _learn(state: _State, cell: Cell, row: Row, directory: TrialDirectory) -> float:
    """Returns what the gateway set aside for the trial's calls of unknown cost."""
    spends = read_spend(directory.path / LEDGER) if row.unknown_calls else []
    guesses = [spend.guessed_cost_usd for spend in spends if spend.cost_usd is None]
    if row.unknown_calls and (not guesses or None in guesses):
        state.unpriced.append((cell.nodeid, row.trial, row.known_cost_usd))
        return 0
    reserve = reserve_for(spends)
    state.unknown_calls += row.unknown_calls
    if row.scored:
        count, dearest = state.scored.get(_entrant(cell), (0, 0))
        state.scored[_entrant(cell)] = (count + 1, max(dearest, row.known_cost_usd + reserve))
    return reserve


def _reserve(state: _State, cell: Cell, spent: float) -> float:
    """What a trial that has spent this much may yet need."""
    if (limit := cell.task.agent.cost_limit) is not None:
        return max(limit - spent, 0)
    if _entrant(cell) not in state.scored:
        return math.inf
    count, dearest = state.scored[_entrant(cell)]
    return max(dearest * (1 + 1 / count) - spent, spent / 2)


def _known_spend(directory: TrialDirectory | None) -> float:
    return usage_of(read_spend(directory.path / LEDGER)).known_cost if directory else 0
