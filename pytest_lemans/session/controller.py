"""The plugin of the one process that leads a run. It makes the plan, and gives pytest's events to the `Run`."""

import os
import resource
import secrets
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from _pytest.junitxml import xml_key

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Bench, Overrides
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.results.files import discard_folder, make_folder
from pytest_lemans.session import options
from pytest_lemans.session.arguments import BenchRequest
from pytest_lemans.session.board import Progress
from pytest_lemans.session.experiment import EXIT_CODES, Finding
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.plan import Cell, CellSpec, Plan, Shard, cells_from, cells_of
from pytest_lemans.session.reaper import reaper_for
from pytest_lemans.session.run import Run
from pytest_lemans.session.runner import FATAL, WORD, Status
from pytest_lemans.session.scheduling import ManyInFlight
from pytest_lemans.session.sides import draw_pairs
from pytest_lemans.session.summary import DryRun, header, not_reused, report, resource_lines, warnings
from pytest_lemans.session.workers import Interrupts, Workers
from pytest_lemans.text import printable

_FILES_A_TRIAL = 48
_NOTHING_FAILED = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
_GATED_EXIT_CODES = (*_NOTHING_FAILED, pytest.ExitCode.TESTS_FAILED)


@dataclass(frozen=True)
class Embedding:
    """What a `lemans` command asks of the session that it starts."""

    cells: Callable[[Bench], list[CellSpec]] | None = None
    """The grid, in place of every task, model and attempt."""
    quiet: bool = False
    """No header, and no progress that stays on the screen."""
    hidden: tuple[Path, ...] = ()
    only_proofs: bool = False


EMBEDDING = pytest.StashKey[Embedding]()


def make_plan(config: pytest.Config, request: BenchRequest, resources: ExitStack) -> Plan | None:
    chosen = options.read(config)
    if chosen.is_experiment and request.by_ini and not (config.option.lemans_ab or config.option.lemans_base):
        raise ConfigError("an experiment costs money, so a plain pytest starts none: give it as a flag, not an ini key")
    # An IDE's "Run All" must be free.
    agent = "oracle" if request.by_ini and not (chosen.agent or chosen.models or chosen.is_experiment) else chosen.agent
    overrides = Overrides(
        agent=agent,
        agent_command=chosen.agent_command,
        models=chosen.models,
        backend=chosen.backend,
        isolation=chosen.isolation,
        network=chosen.network,
        private_hosts=chosen.private_hosts,
        max_output_tokens=chosen.max_output_tokens,
    )
    bench = load_bench(request.path, overrides)
    if not bench.tasks:
        if request.by_flag or request.by_ini:
            raise ConfigError(f"{bench.directory} has no tasks: add one as tasks/NAME/instruction.md")
        # Other tools have a bench.yml too.
        return None
    options.announce(config, config.option)
    embedding, root = config.stash.get(EMBEDDING, Embedding()), config.rootpath
    resources.callback(discard_folder, scratch := make_folder("run"))
    design, specs = draw_pairs(bench, overrides, chosen, scratch) if chosen.is_experiment else (None, None)
    specs = embedding.cells(bench) if embedding.cells else specs
    grid = cells_of(bench, chosen, root) if specs is None else cells_from(specs, root)
    shard = Shard.of(*chosen.shard, grid) if chosen.shard else None
    cells = {cell.nodeid: cell for cell in grid if not shard or shard.holds(cell)}
    if shard and chosen.max_cost is not None:
        paying = [cell.nodeid in cells for cell in grid if cell.is_paid and not cell.task.unsupported]
        chosen = chosen._replace(max_cost=chosen.max_cost * sum(paying) / max(len(paying), 1))
    # A `lemans` command asks for a number of trials, however many processes it has.
    processes = 1 if EMBEDDING in config.stash else len(getattr(config.option, "tx", None) or [None])
    return Plan(
        secrets.token_hex(8),
        bench,
        chosen,
        cells,
        scratch,
        shuffled=EMBEDDING in config.stash and not design,
        at_once=processes * (chosen.concurrency or 1),
        shard=shard,
        elsewhere=tuple(cell for cell in grid if cell.nodeid not in cells),
        hidden=embedding.hidden,
        only_proofs=embedding.only_proofs,
        design=design,
    )


def lead(config: pytest.Config, plan: Plan, interrupts: Interrupts, resources: ExitStack) -> Run:
    # A copy, since pytest captures standard error while a trial runs.
    terminal = resources.enter_context(open(os.dup(2), "wb", buffering=0))  # noqa: SIM115

    def show(line: str) -> None:
        with suppress(OSError, ValueError):
            terminal.write(f"{line}\n".encode())

    _allow_open_files(plan.at_once)
    if plan.options.concurrency and not plan.options.dry_run:
        has_workers = bool(getattr(config.option, "tx", None))
        resources.enter_context(reaper_for(plan, options.required_files(config), has_workers=has_workers))
    run = Run(plan, config.hook, show)
    resources.callback(run.close)
    if plan.options.dry_run:
        config.pluginmanager.register(DryRun(config, run))
    else:
        config.pluginmanager.register(Controller(config, run, interrupts), "lemans-controller")
        plain_lines = EMBEDDING in config.stash and not config.stash[EMBEDDING].quiet
        config.pluginmanager.register(Progress(config, run, plain_lines=plain_lines))
    return run


def _allow_open_files(trials: int) -> None:
    """The usual 1,024 last for some 40 trials. Workers and the gateway inherit the new limit."""
    now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 256 + _FILES_A_TRIAL * trials
    if 0 <= now < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if most < 0 else min(wanted, most), most))
        except (OSError, ValueError):
            most = now
        if 0 <= most < wanted / 2:
            raise ConfigError(
                f"{trials} trials at once need about {wanted} open files, and this machine allows {most}. "
                "Raise that with `ulimit -n`, or lower --lemans-concurrency"
            )


class Controller:
    def __init__(self, config: pytest.Config, run: Run, interrupts: Interrupts) -> None:
        self.run = run
        self.outcome = RunOutcome()
        self._config = config
        self._interrupts = interrupts
        self._session: pytest.Session
        self._workers: Workers | None = None
        self._reported: set[str] = set()
        self._skipped: set[str] = set()
        self._fatal: str | None = None
        self._verdict: str | None = None
        self._others_failed = False
        self._header_shown = False
        self._files_are_due = False
        self._runs_trials = not (config.option.collectonly or getattr(config.option, "setuponly", False))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        self.run.open(for_real=self._runs_trials)
        if distributor := self._config.pluginmanager.get_plugin("dsession"):
            self._workers = Workers(self._config, distributor, self.run.plan, self, self.run)
            self._config.pluginmanager.register(self._workers)
        elif self._runs_trials and (self.run.plan.at_once > 1 or self.run.plan.shuffled):
            self._config.pluginmanager.register(ManyInFlight(self._config, self.run.plan, self))
        # Workers must be told its address before they say what is selected. It loads meanwhile.
        if self._runs_trials:
            self.run.start_gateway_for(list(self.run.plan.cells.values()))

    def pytest_report_header(self) -> list[str]:
        self._header_shown = True
        return header(self.run) + (resource_lines(self.run) if self._runs_trials else []) + warnings(self.run)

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
                self.run.turn_away_waiting_trials()
                if self._workers:
                    self._workers.cancel()
            self._report_the_rest(interrupted=True)
            if self._fatal:
                raise pytest.UsageError(self._fatal) from None
            raise

    def begin(self, nodeids: Sequence[str]) -> None:
        if not self._runs_trials:
            return
        run, cells = self.run, self.run.plan.cells
        if not self._header_shown and (line := not_reused(run.resumption)):
            run.tell(line)
        try:
            run.begin([cells[nodeid] for nodeid in nodeids if nodeid in cells])
        except LemansError as error:
            raise pytest.UsageError(printable(str(error))) from None

    @property
    def stopping(self) -> bool:
        return self._workers.stopping if self._workers else bool(self._session.shouldstop)

    def stop(self, reason: str) -> None:
        if self._workers:
            self._workers.stop(reason)
        else:
            self._session.shouldstop = reason
        self.run.turn_away_waiting_trials()

    def throttled(self, models: Collection[str]) -> Collection[str]:
        return self.run.throttled(models)

    def recover(self, nodeid: str, worker: str) -> bool:
        assert self._workers
        self._workers.excuse_crash()
        cell = self.run.plan.cells[nodeid]
        if nodeid in self._reported:
            return False
        if nodeid in self.run.untried:
            self._report_not_run(cell)
        elif status := self.run.settle_crash(cell, worker, may_retry=not self.stopping):
            self._report(cell, status)
        if self._session.shouldfail:
            self.stop(str(self._session.shouldfail))
        return nodeid not in self._reported

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._others_failed |= report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._others_failed |= report.failed and not hasattr(report, WORD)
        if hasattr(report, WORD) or not report.passed or report.when == "call":
            self._reported.add(report.nodeid)
        if report.skipped:
            self._skipped.add(report.nodeid)
        if report.skipped or (report.failed and report.when == "setup"):
            self.run.stays_unscored(report.nodeid, skipped=report.skipped)
        if fatal := getattr(report, FATAL, None):
            self._fatal = self._fatal or fatal
            self.stop("stopping after a config error")
        elif hasattr(report, WORD) and not self._fatal:
            scored = report.when == "call"
            if reason := self.run.false_start(report.nodeid, scored=scored):
                self._fatal = printable(reason)
                self.stop("stopping, since the agent cannot work")
        if self.stopping or self._session.shouldfail:
            self.run.turn_away_waiting_trials()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        self._interrupts.hold()
        self._sum_up(session)
        try:
            return (yield)
        finally:
            # pytest leaves the terminal summary out under --no-summary, without a terminal, and after its own crash.
            self._write_files()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._write_files()
        lines = report(self.outcome) + self.closing_lines
        if not terminalreporter.showheader or terminalreporter.no_header:
            lines = warnings(self.run) + lines
        if lines:
            terminalreporter.write_sep("=", "lemans")
        for line in lines:
            terminalreporter.write_line(line)

    @property
    def closing_lines(self) -> list[str]:
        finding = self.outcome.finding
        return [*self.run.closing_lines, *filter(None, [self._verdict]), *(["", *finding.lines] if finding else ())]

    def _sum_up(self, session: pytest.Session) -> None:
        """Decides the exit status."""
        run, chosen = self.run, self.run.plan.options
        outcome = self.outcome = run.sum_up(self._skipped)
        if outcome.budget:
            run.closing_lines.append(outcome.budget.line)
        if outcome.finding:
            self._add_to_junit(outcome.finding)
        elif outcome.budget_cut:
            run.closing_lines.append("--lemans-resume with a higher --lemans-max-cost runs what is left")
        self._files_are_due = bool(run.selected) and not run.plan.only_proofs
        if not self._runs_trials or session.exitstatus not in _GATED_EXIT_CODES:
            return
        if run.plan.design:
            session.exitstatus = EXIT_CODES[outcome.finding.verdict if outcome.finding else "undecided"] or int(
                self._others_failed
            )
        elif run.plan.shard and not run.selected and session.exitstatus in _NOTHING_FAILED:
            # With more shards than trials, some have nothing to do, and the gate must still hear from them.
            self._files_are_due, session.exitstatus = True, pytest.ExitCode.OK
        elif chosen.fail_under is not None:
            passed, reason = outcome.gate(chosen.fail_under, chosen.max_invalid)
            self._verdict = f"--lemans-fail-under {chosen.fail_under:g} is {'met' if passed else 'not met'}: {reason}"
            failed = self._others_failed or not passed
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if failed else pytest.ExitCode.OK
        elif run.selected and not outcome.trials and not outcome.broken:
            self._verdict = "no trial was run, so nothing was measured"
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif outcome.missing or outcome.broken:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _add_to_junit(self, finding: Finding) -> None:
        if not (junit := self._config.stash.get(xml_key, None)):
            return
        nodeid, place, text = "lemans::verdict", ("lemans", 0, "verdict"), "\n".join(finding.lines)
        made = pytest.TestReport(
            nodeid, place, {}, "passed", None, "setup" if finding.verdict == "undecided" else "call"
        )
        if EXIT_CODES[finding.verdict]:
            made.outcome, made.longrepr = "failed", text
        shown = [(name, finding.figures[name]) for name in ("verdict", "pairs", "change", "low", "high")]
        for each in (made, pytest.TestReport(nodeid, place, {}, "passed", None, "teardown", user_properties=shown)):
            junit.pytest_runtest_logreport(each)

    def _write_files(self) -> None:
        if self._files_are_due:
            self._files_are_due = False
            self.run.closing_lines.append(self.run.write_files(self.outcome))

    def _report_the_rest(self, *, interrupted: bool) -> None:
        """As with any test, a trial that an interrupt or -x kept from starting gets no report."""
        self._interrupts.hold()
        run = self.run
        run.finish(self._reported)
        for cell in run.selected:
            if cell.nodeid in self._reported or (interrupted and not run.tries.get(cell.nodeid)):
                continue
            if cell.nodeid in run.untried or not run.trials_of(cell):
                self._report_not_run(cell)
                continue
            try:
                self._report(cell, Status.of(run.settled(cell, "cancelled", "the run was interrupted")))
            except (OSError, ValueError) as error:
                self._report(cell, Status.lost(error))

    def _report(self, cell: Cell, status: Status) -> None:
        """For a cell whose own process could not."""
        made = _blank_report(cell, "call")
        made.duration = status.seconds or 0
        made.user_properties.extend(status.properties)
        status.stamp(made)
        self._log(cell, made)

    def _report_not_run(self, cell: Cell) -> None:
        untried = self.run.untried.get(cell.nodeid)
        if untried and untried.kind == "broken":
            self._report(cell, Status.broken(untried.reason, untried.evidence))
            return
        made = _blank_report(cell, "setup")
        made.outcome = "skipped"
        made.longrepr = (
            str(cell.task.instruction_file),
            1,
            untried.reason if untried else "no worker was left to run it",
        )
        self._log(cell, made)
        # Nobody asked for this skip, so the trial counts as missing.
        self._skipped.discard(cell.nodeid)

    def _log(self, cell: Cell, made: pytest.TestReport) -> None:
        teardown, hook = _blank_report(cell, "teardown"), self._config.hook
        teardown.user_properties.extend(made.user_properties)
        hook.pytest_runtest_logreport(report=made)
        hook.pytest_runtest_logreport(report=teardown)
        hook.pytest_runtest_logfinish(nodeid=cell.nodeid, location=made.location)


def _blank_report(cell: Cell, when: Literal["setup", "call", "teardown"]) -> pytest.TestReport:
    return pytest.TestReport(cell.nodeid, (cell.file_id, 0, cell.name), {}, "passed", None, when)
