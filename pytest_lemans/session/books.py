"""Sees that every selected cell is accounted for, and reports for those whose own process could not."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import pytest

from pytest_lemans.reports.rows import Place, Row
from pytest_lemans.reports.untried import Note, stored_notes
from pytest_lemans.results.model import OutcomeName
from pytest_lemans.results.store import CUT_SHORT, StoredTrial, TrialDirectory
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.resume import Resumption
from pytest_lemans.session.runner import Runner
from pytest_lemans.session.status import WORD, Status, word_of
from pytest_lemans.trial.abandoned import settle_abandoned
from pytest_lemans.trial.record import TrialRecord


class Books:
    def __init__(self, config: pytest.Config, plan: Plan, runner: Runner) -> None:
        self._hook = config.hook
        self._plan = plan
        self._runner = runner
        self._crashes: Counter[str] = Counter()
        self._reported: set[str] = set()
        self._skipped: set[str] = set()

    def note(self, report: pytest.TestReport) -> None:
        if hasattr(report, WORD) or not report.passed or report.when == "call":
            self._reported.add(report.nodeid)
        if report.skipped:
            self._skipped.add(report.nodeid)

    def settle_crash(self, cell: Cell, worker: str, *, may_retry: bool) -> bool:
        """Returns whether the cell is to be tried again. If not, it has been reported."""
        plan = self._plan
        if cell.nodeid in self._reported:
            return False
        if plan.unsupported(cell) or plan.journal.breakage(cell):
            self._report_not_run(cell)
            return False
        self._crashes[cell.nodeid] += 1
        if cell.nodeid not in plan.reused and len(plan.tries(cell)) < self._crashes[cell.nodeid]:
            # It died before it stored anything. That is a try too, or it could die for ever.
            try:
                plan.journal.record(cell, TrialRecord(self._runner.request(cell)).directory)
            except OSError as error:
                self._release(cell)
                self._report(cell, Status.lost(error), None)
                return False
        trial = self._settled(cell, "harness_crash", f"the worker that ran this trial ({worker}) died")
        self._release(cell)
        if trial:
            # What fails here is tried again, and reported, at the end of the run.
            self._runner.sweep(trial.directory.id)
        if trial and may_retry and plan.wants_another_try(cell, trial.result):
            return True
        if trial:
            self._report(cell, Status.of(trial), trial.result.duration)
        return False

    def close(self, selected: Sequence[Cell], *, interrupted: bool) -> None:
        """As with any test, a trial that an interrupt or -x kept from starting gets no report."""
        for cell in selected:
            for directory in self._plan.journal.tries(cell):
                with suppress(OSError, ValueError):
                    if cell.nodeid in self._reported:
                        settle_abandoned(directory, "harness_crash", "its result could not be stored when it ended")
                    _count_late_spend(directory)
            if cell.nodeid in self._reported or (interrupted and not self._plan.journal.tries(cell)):
                continue
            if not self._plan.tries(cell) or self._plan.journal.breakage(cell):
                self._report_not_run(cell)
            elif trial := self._settled(cell, "cancelled", "the run was interrupted"):
                self._report(cell, Status.of(trial), trial.result.duration)

    def sum_up(self, selected: Sequence[Cell], resumption: Resumption) -> RunOutcome:
        outcome = RunOutcome(unreadable=len(resumption.unreadable))
        if self._runner.budget and selected:
            outcome.budget = self._runner.budget.report()
        for cell in selected:
            results = []
            for directory in self._plan.tries(cell):
                try:
                    results.append(directory.load())
                except (OSError, ValueError):
                    outcome.unreadable += 1
            outcome.superseded += (Row.from_result(each.result) for each in resumption.invalid.get(cell.nodeid, ()))
            outcome.superseded += map(Row.from_result, results[:-1])
            if breakage := self._plan.journal.breakage(cell):
                outcome.broken[cell.task.name, breakage[0]] += 1
                outcome.superseded += map(Row.from_result, results[-1:])
            elif results:
                outcome.trials.append((word_of(results[-1]), Row.from_result(results[-1])))
                outcome.agent_notes.update(
                    (results[-1].agent, *note) for note in (results[-1].agent_notes or {}).items()
                )
            elif reason := self._plan.unsupported(cell):
                outcome.unsupported[cell.task.name, reason] += 1
            elif cell.nodeid in self._skipped:
                outcome.skipped += 1
            else:
                outcome.missing += 1
        return outcome

    def note_untried(self, selected: Sequence[Cell]) -> None:
        plan, runs = self._plan, self._plan.options.runs_directory
        found: Counter[tuple[Place, str, str]] = Counter()
        tried = set()
        for cell in selected:
            if breakage := plan.journal.breakage(cell):
                found[cell.place, "broken", breakage[0]] += 1
            elif reason := plan.unsupported(cell):
                found[cell.place, "unsupported", reason] += 1
            elif plan.journal.tries(cell):
                tried.add(cell.place)
        renewed = tried | {place for place, _, _ in found}
        for file, note in stored_notes(runs).items():
            if note.place in tried or (note.place in renewed and not plan.shard):
                file.unlink(missing_ok=True)
        for ((task, agent, model, variant), kind, reason), trials in found.items():
            who = {"task": task, "agent": agent, "model": model, "variant": variant}
            what = {"kind": kind, "reason": reason, "trials": trials, "found_at": datetime.now(UTC)}
            Note.model_validate({**who, **what, "shard": plan.shard and plan.shard.number}).store(runs)

    def _release(self, cell: Cell) -> None:
        # On a full disk the reservation stays, which errs towards spending less.
        with suppress(OSError):
            if self._runner.budget:
                self._runner.budget.release(cell)

    def _settled(self, cell: Cell, outcome: OutcomeName, detail: str) -> StoredTrial | None:
        """The cell's last try. If that cannot be read, the cell is reported as lost."""
        directory = self._plan.tries(cell)[-1]
        try:
            return StoredTrial(directory, settle_abandoned(directory, outcome, detail))
        except (OSError, ValueError) as error:
            self._report(cell, Status.lost(error), None)
            return None

    def _report(self, cell: Cell, status: Status, duration: float | None) -> None:
        report = _blank_report(cell, "call")
        report.duration = duration or 0
        report.user_properties.extend(status.properties)
        status.stamp(report)
        self._log(cell, report)

    def _report_not_run(self, cell: Cell) -> None:
        if breakage := self._plan.journal.breakage(cell):
            self._report(cell, Status.broken(*breakage), None)
            return
        report = _blank_report(cell, "setup")
        report.outcome = "skipped"
        report.longrepr = (
            str(cell.task.instruction_file),
            1,
            self._plan.unsupported(cell) or "no worker was left to run it",
        )
        self._log(cell, report)
        # Nobody asked for this skip, so the trial counts as missing.
        self._skipped.discard(cell.nodeid)

    def _log(self, cell: Cell, report: pytest.TestReport) -> None:
        teardown = _blank_report(cell, "teardown")
        teardown.user_properties.extend(report.user_properties)
        self._hook.pytest_runtest_logreport(report=report)
        self._hook.pytest_runtest_logreport(report=teardown)
        self._hook.pytest_runtest_logfinish(nodeid=cell.nodeid, location=report.location)


def _count_late_spend(directory: TrialDirectory) -> None:
    """A model call that was in flight when its trial died is billed after the result was stored.

    `load` adds it from the ledger. Saving puts it where every reader of result.json sees it.
    """
    result = directory.load()
    if result.outcome.name in CUT_SHORT - {"pending"}:
        directory.save(result)


def _blank_report(cell: Cell, when: Literal["setup", "call", "teardown"]) -> pytest.TestReport:
    return pytest.TestReport(cell.nodeid, (cell.file_id, 0, cell.name), {}, "passed", None, when)
