"""The one process that leads a run: it checks, supervises, settles what was abandoned and sums up."""

import time
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import TYPE_CHECKING

import pytest

from pytest_lemans.bench.revision import bench_revision
from pytest_lemans.errors import GatewayError, LemansError
from pytest_lemans.gateway.client import GatewayClient
from pytest_lemans.results.files import remove_unfinished_writes
from pytest_lemans.session import display, readiness
from pytest_lemans.session.books import Books
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.interrupts import Interrupts
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.proofs import Proofs
from pytest_lemans.session.resume import CellLocks, Resumption
from pytest_lemans.session.runner import Runner
from pytest_lemans.session.status import FATAL, WORD
from pytest_lemans.session.workers import Workers
from pytest_lemans.text import one_line, printable

if TYPE_CHECKING:
    from pytest_lemans.gateway.process import GatewayProcess

_NOTHING_FAILED = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
_GATED_EXIT_CODES = (*_NOTHING_FAILED, pytest.ExitCode.TESTS_FAILED)


class Controller:
    """Another plugin finds it at `config.stash[CONTROLLER]`, and reads `plan`, `selected` and `outcome`."""

    def __init__(self, config: pytest.Config, plan: Plan, runner: Runner, interrupts: Interrupts) -> None:
        self.plan = plan
        self.selected: list[Cell] = []
        self.outcome = RunOutcome()
        self._config = config
        self._runner = runner
        self._interrupts = interrupts
        self._session: pytest.Session
        self._workers: Workers | None = None
        self._gateway: GatewayProcess | None = None
        self._resumption = Resumption()
        self._locks = CellLocks(plan.options.runs_directory)
        self._books = Books(config, plan, runner)
        self._fatal: str | None = None
        self._others_failed = False
        self._header_shown = False
        self._started = time.time()
        self.closing_lines: list[str] = []
        options = config.option
        self._runs_trials = not (options.collectonly or getattr(options, "setuponly", False))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        plan = self.plan
        if self._runs_trials:
            plan.revision = bench_revision(plan.bench.directory)
            if plan.options.resume:
                self._locks.take(list(plan.cells.values()), cache(self._say_waiting))
        self._resumption = plan.resume()
        if distributor := self._config.pluginmanager.get_plugin("dsession"):
            self._workers = Workers(self._config, distributor, plan, self)
            self._config.pluginmanager.register(self._workers)
            # Workers must be told its address before they say what is selected. It loads while they do.
            if self._runs_trials and self._needing_a_model(list(plan.cells.values())):
                self._start_gateway()

    def pytest_report_header(self) -> list[str]:
        self._header_shown = True
        resources = display.resource_lines(self.plan, self._runner) if self._runs_trials else []
        return display.header(self.plan, self._resumption) + resources + display.warnings(self.plan, self._resumption)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            if not self._workers and (not session.testsfailed or self._config.option.continue_on_collection_errors):
                self.begin([item.nodeid for item in session.items])
            finished = yield
            self._report_the_rest(interrupted=False)
            return finished
        except BaseException:
            # After a second Ctrl-C there is no more waiting.
            with suppress(KeyboardInterrupt):
                if self._runner.budget:
                    self._runner.budget.stop()
                if self._workers:
                    self._workers.cancel()
            self._report_the_rest(interrupted=True)
            if self._fatal:
                raise pytest.UsageError(self._fatal) from None
            raise

    @property
    def stopping(self) -> bool:
        return bool(self._workers and self._workers.stopping)

    def stop(self, reason: str) -> None:
        if self._workers:
            self._workers.stop(reason)
            self._turn_away_waiting_trials()
        else:
            self._session.shouldstop = reason

    def begin(self, nodeids: Sequence[str]) -> None:
        if not self._runs_trials:
            return
        plan = self.plan
        selected = [plan.cells[nodeid] for nodeid in nodeids if nodeid in plan.cells]
        to_run = [cell for cell in selected if cell.nodeid not in plan.reused]
        try:
            if self._needing_a_model(to_run):
                self._start_gateway()
            else:
                self._stop_gateway()
            unsupported = readiness.check_tasks(to_run, self._runner)
            for nodeid, reason in unsupported.items():
                plan.journal.rule_out(plan.cells[nodeid], reason)
            to_run = [cell for cell in to_run if cell.nodeid not in unsupported]
            if plan.gateway_address:
                readiness.check_models(self._needing_a_model(to_run), GatewayClient(plan.gateway_address))
            if to_run:
                readiness.check_runs_directory(plan.options.runs_directory)
            if to_run and not plan.options.resume:
                self._locks.share(to_run)
            if not self._header_shown and (line := display.not_reused(self._resumption)):
                self._runner.progress(line)
            if not plan.options.no_proof:
                self._prove(selected, to_run)
        except LemansError as error:
            raise pytest.UsageError(printable(str(error))) from None
        if self._gateway:
            self._gateway.keep_alive()
        if self._runner.budget:
            self._runner.budget.count_resumed(selected, self._resumption)
        self._resumption.renew(plan.reused[cell.nodeid] for cell in selected if cell.nodeid in plan.reused)
        self.selected = selected

    def _prove(self, selected: Sequence[Cell], to_run: Sequence[Cell]) -> None:
        # With no workers, the two halves of a proof still run side by side.
        at_once = max(len(getattr(self._config.option, "tx", ())), 2)
        for nodeid, breakage in Proofs(self.plan, self._runner, at_once).broken(selected, to_run).items():
            self.plan.journal.mark_broken(self.plan.cells[nodeid], breakage.reason, breakage.evidence)

    def _say_waiting(self) -> None:
        runs = self.plan.options.runs_directory
        self._runner.progress(f"another run is working on these trials in {runs}; waiting for it to end")

    def throttled(self, models: Collection[str]) -> Collection[str]:
        # A gateway that has gone shows in the trials.
        with suppress(GatewayError):
            if self.plan.gateway_address:
                return GatewayClient(self.plan.gateway_address).throttled(models)
        return ()

    def recover(self, nodeid: str, worker: str) -> bool:
        assert self._workers
        self._workers.excuse_crash()
        again = self._books.settle_crash(self.plan.cells[nodeid], worker, may_retry=not self.stopping)
        if self._session.shouldfail:
            self.stop(str(self._session.shouldfail))
        return again

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._others_failed |= report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._others_failed |= report.failed and not hasattr(report, WORD)
        self._books.note(report)
        if fatal := getattr(report, FATAL, None):
            self._fatal = self._fatal or fatal
            self.stop("stopping after a config error")
        self._turn_away_waiting_trials()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._interrupts.hold()
        self._stop_gateway()
        outcome = self.outcome = self._books.sum_up(self.selected, self._resumption)
        options = self.plan.options
        if outcome.budget:
            self.closing_lines.append(outcome.budget.line)
        if outcome.budget_cut:
            self.closing_lines.append("--lemans-resume with a higher --lemans-max-cost runs what is left")
        # With more shards than trials, some have nothing to do, and the gate must still hear from them.
        idle_shard = (
            self.plan.shard and self._runs_trials and not self.selected and session.exitstatus in _NOTHING_FAILED
        )
        if idle_shard:
            session.exitstatus = pytest.ExitCode.OK
        if self.selected or idle_shard:
            self._write_files()
        if not self._runs_trials or idle_shard or session.exitstatus not in _GATED_EXIT_CODES:
            return
        if options.fail_under is not None:
            passed, reason = outcome.gate(options.fail_under, options.max_invalid)
            verdict = "met" if passed else "not met"
            self.closing_lines.append(f"--lemans-fail-under {options.fail_under:g} is {verdict}: {reason}")
            failed = self._others_failed or not passed
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if failed else pytest.ExitCode.OK
        elif self.selected and not outcome.trials and not outcome.broken:
            self.closing_lines.append("no trial was run, so nothing was measured")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif outcome.missing or outcome.broken:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = display.report(self.outcome) + self.closing_lines
        if not terminalreporter.showheader or terminalreporter.no_header:
            lines = display.warnings(self.plan, self._resumption) + lines
        if lines:
            terminalreporter.write_sep("=", "lemans")
        for line in lines:
            terminalreporter.write_line(line)

    def pytest_unconfigure(self) -> None:
        self._stop_gateway()
        self._locks.release()

    def _turn_away_waiting_trials(self) -> None:
        if self._runner.budget and (self.stopping or self._session.shouldfail):
            self._runner.budget.stop()

    def _needing_a_model(self, cells: Sequence[Cell]) -> list[Cell]:
        return [
            cell
            for cell in cells
            if cell.model and cell.nodeid not in self.plan.reused and self._runner.needs_model(cell)
        ]

    def _start_gateway(self) -> None:
        from pytest_lemans.gateway.process import GatewayProcess

        if not self._gateway:
            self._gateway = GatewayProcess.start()
            self.plan.gateway_address = self._gateway.address

    def _stop_gateway(self) -> None:
        if self._gateway:
            self._gateway.stop()
        self._gateway = self.plan.gateway_address = None

    def _report_the_rest(self, *, interrupted: bool) -> None:
        self._interrupts.hold()
        # Calls still in flight reach their ledgers before those are read.
        self._stop_gateway()
        self._books.close(self.selected, interrupted=interrupted)
        if self.selected and self.plan.options.resume:
            remove_unfinished_writes(self.plan.options.runs_directory, before=self._started)
        for failure in self._runner.sweep() if self.selected else ():
            self.closing_lines.append(f"warning: {one_line(failure, 500)}; run `lemans cleanup`")

    def _write_files(self) -> None:
        outcome, runs, shard = self.outcome, self.plan.options.runs_directory, self.plan.shard
        folder = shard.folder(runs) if shard else runs
        try:
            self._books.note_untried(self.selected)
            outcome.files(self.plan.run_id, **({"shard": asdict(shard)} if shard else {})).write(folder)
        except OSError as error:
            self.closing_lines.append(f"warning: the summary could not be written to {folder}: {error.strerror}")
        else:
            trials = f"trials are in {runs};" if shard else "trials,"
            self.closing_lines.append(f"{trials} summary.json, summary.md and report.csv are in {folder}")


CONTROLLER = pytest.StashKey[Controller]()
