"""Decides which trials may start under `--lemans-max-cost`."""

import math
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from pytest_lemans.gateway.client import SharedBudget
from pytest_lemans.reports.rows import Row, known_spend
from pytest_lemans.results.ledger import LEDGER, read_spend, reserve_for, usage_of
from pytest_lemans.results.store import StoredTrial, TrialDirectory
from pytest_lemans.session.plan import Cell
from pytest_lemans.session.runner import STOPPING
from pytest_lemans.text import counted, one_line

_Entrant = tuple[str, str | None, str | None]


@dataclass(frozen=True)
class BudgetReport:
    line: str
    cut_the_grid: bool


class Budget:
    """Tries wait in the grid's order. Spending never makes room, so the line moves only when a try ends."""

    def __init__(self, shared_budget: SharedBudget) -> None:
        self._shared = shared_budget
        self._waiting: dict[int, tuple[Cell, Future[str | None]]] = {}
        self._running: dict[int, tuple[Cell, TrialDirectory | None]] = {}
        self._scored: dict[_Entrant, tuple[int, float]] = {}
        """The number of scored trials, and the cost of the dearest."""
        self._unpriced: list[tuple[Cell, Row]] = []
        """The trials with spend of which the gateway knows nothing."""
        self._unknown_calls = 0
        """Those that the shared budget holds a reserve for."""
        self._cut = 0
        """Tries that were refused or cancelled."""
        self._last_refusal: str | None = None
        self._stopping = False

    def count_resumed(self, trials: Iterable[tuple[Cell, StoredTrial]]) -> None:
        rows = [(cell, Row.from_result(trial.result), trial.directory) for cell, trial in trials]
        self._shared.add(known_spend([row for _, row, _ in rows]), sum(self._learn(*each) for each in rows))

    def ask(self, cell: Cell) -> Future[str | None]:
        """Ends with None when the cell's next try may start, or with the reason why it may not."""
        answer: Future[str | None] = Future()
        self._waiting[cell.number] = cell, answer
        self._admit()
        return answer

    def started(self, cell: Cell, directory: TrialDirectory) -> None:
        if cell.number in self._running:
            self._running[cell.number] = cell, directory

    def release(self, cell: Cell) -> None:
        """The cell's try is over, however it ended."""
        self._waiting.pop(cell.number, None)
        _, directory = self._running.pop(cell.number, (cell, None))
        # If it cannot be read, the shared budget has its spend all the same, and the summary reports the loss.
        with suppress(OSError, ValueError):
            if directory:
                self._learn(cell, row := Row.from_result(directory.load()), directory)
                self._cut += row.outcome == "cancelled" and self._shared.left() <= 0
        self._admit()

    def stop(self) -> None:
        """Turn away the trials that wait, and all that ask later."""
        self._stopping = True
        self._admit()

    def report(self) -> BudgetReport:
        shared_budget = self._shared
        parts = [f"--lemans-max-cost {shared_budget.cap:g}: ${round(shared_budget.spent(), 6):g} spent"]
        if self._unknown_calls:
            calls = counted(self._unknown_calls, "call")
            parts.append(f"{calls} of unknown cost, counted as ${round(shared_budget.reserved(), 6):g} more")
        if self._unpriced:
            presumed = self._presumed()
            amount = f", counted as ${round(presumed, 6):g} more" if presumed < math.inf else ""
            parts.append(f"{counted(len(self._unpriced), 'trial')} of unknown cost{amount}")
        if self._cut:
            reason = self._last_refusal or "the budget is spent"
            parts.append(f"{counted(self._cut, 'trial')} skipped or cancelled, because {reason}")
        return BudgetReport("; ".join(parts), bool(self._cut))

    def _admit(self) -> None:
        for number, (cell, answer) in sorted(self._waiting.items()):
            if self._running and not self._stopping and not self._fits_beside_others(cell):
                return
            del self._waiting[number]
            if self._stopping:
                answer.set_result(STOPPING)
            elif not self._running and (refusal := self._refusal(cell)):
                self._cut, self._last_refusal = self._cut + 1, refusal
                answer.set_result(f"--lemans-max-cost {self._shared.cap:g}: {refusal}")
            else:
                self._running[number] = cell, None
                answer.set_result(None)

    def _refusal(self, cell: Cell) -> str | None:
        """Why the cell may not start even alone.

        Its whole `cost_limit` need not fit, or a generous limit would leave most of a small budget unused.
        """
        for other, row in self._unpriced:
            if other.task.agent.cost_limit is None and _entrant(other) not in self._scored:
                trial = one_line(row.trial)
                return f"the cost of {trial} is unknown, with no agent.cost_limit or scored trial to go by"
        left = self._shared.left(self._presumed())
        if left <= 0:
            return "the budget is spent"
        _, dearest = self._scored.get(_entrant(cell), (0, 0))
        limit = cell.task.agent.cost_limit
        if left < round(dearest if limit is None else min(dearest, limit), 9):
            return "what is left may not cover another trial"
        return None

    def _fits_beside_others(self, cell: Cell) -> bool:
        running = self._running.values()
        if cell.task.agent.cost_limit is None:
            # An estimate from few trials is trusted with few.
            count, _ = self._scored.get(_entrant(cell), (0, 0))
            if sum(_entrant(other) == _entrant(cell) for other, _ in running) > count:
                return False
        # Ledgers are read before the shared budget and written after it, so no call is missed in between.
        set_aside = sum(self._need(other, _known_spend(directory)) for other, directory in running) + self._presumed()
        return self._shared.left(set_aside) > 0 and self._shared.left(set_aside + self._need(cell, 0)) >= 0

    def _need(self, cell: Cell, spent: float) -> float:
        """What a trial that has spent this much may yet need."""
        if (limit := cell.task.agent.cost_limit) is not None:
            return max(limit - spent, 0)
        if _entrant(cell) not in self._scored:
            return math.inf
        count, dearest = self._scored[_entrant(cell)]
        return max(dearest * (1 + 1 / count) - spent, spent / 2)

    def _presumed(self) -> float:
        """What calls of unknown cost are taken to have cost."""
        total = 0.0
        for cell, row in self._unpriced:
            limit = cell.task.agent.cost_limit
            _, dearest = self._scored.get(_entrant(cell), (0, math.inf))
            total += dearest if limit is None else max(limit - row.known_cost_usd, 0)
        return total

    def _learn(self, cell: Cell, row: Row, directory: TrialDirectory) -> float:
        """Returns what the gateway set aside for the trial's calls of unknown cost."""
        spends = read_spend(directory.path / LEDGER) if row.unknown_calls else []
        guesses = [spend.guessed_cost_usd for spend in spends if spend.cost_usd is None]
        if row.unknown_calls and (not guesses or None in guesses):
            self._unpriced.append((cell, row))
            return 0
        reserve = reserve_for(spends)
        self._unknown_calls += row.unknown_calls
        if row.scored:
            count, dearest = self._scored.get(_entrant(cell), (0, 0))
            self._scored[_entrant(cell)] = (count + 1, max(dearest, row.known_cost_usd + reserve))
        return reserve


def _entrant(cell: Cell) -> _Entrant:
    """Trials that are likely to cost about the same."""
    return cell.place[1:]


def _known_spend(directory: TrialDirectory | None) -> float:
    return usage_of(read_spend(directory.path / LEDGER)).known_cost if directory else 0
