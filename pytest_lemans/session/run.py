"""One run: what is checked before its first trial, what became of each cell, and what it came to.

It lives in the controller, and knows nothing of pytest. Trials tell it of their tries, from any process.
"""

import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import pluggy

from pytest_lemans.bench.digests import bench_revision
from pytest_lemans.bench.locate import fetched_home
from pytest_lemans.errors import ConfigError, GatewayError
from pytest_lemans.gateway.client import GatewayClient, GatewayProcess
from pytest_lemans.reports.audit.report import flagged_among
from pytest_lemans.reports.rows import Place, Row
from pytest_lemans.reports.run_files import Note, stored_notes
from pytest_lemans.results.files import remove_unfinished_writes
from pytest_lemans.results.model import OutcomeName
from pytest_lemans.results.store import CUT_SHORT, RESULT, Store, StoredTrial, TrialDirectory, Unreadable, trial_at
from pytest_lemans.session.budget import Budget
from pytest_lemans.session.experiment import Experiment
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.plan import Cell, Plan
from pytest_lemans.session.proofs import Proofs
from pytest_lemans.session.resume import CellLocks, Resumption, find_stored
from pytest_lemans.session.runner import STOPPING, Admission, Ending, Runner, Status, Untried, word_of
from pytest_lemans.text import one_line
from pytest_lemans.trial.queue import Need, Queue
from pytest_lemans.trial.record import TrialRecord, settle_abandoned
from pytest_lemans.trial.request import Proof

_FIRST_TRIALS = 3
_NOT_NEEDED = "the experiment has ended"


class Run:
    def __init__(self, plan: Plan, hook: pluggy.HookRelay, show: Callable[[str], None]) -> None:
        self.plan = plan
        self.runner = Runner(plan, hook, self)
        self.show = show
        """Where lines of progress go."""
        self.resumption = Resumption()
        self.selected: list[Cell] = []
        self.tries: dict[str, list[TrialDirectory]] = defaultdict(list)
        """This run's own, oldest first, by node id."""
        self.untried: dict[str, Untried] = {}
        self.closing_lines: list[str] = []
        self.gateway: GatewayProcess | None = None
        self._experiment: Experiment | None = None
        self._in_flight: set[str] = set()
        self._held: dict[str, Future[Admission | Ending]] = {}
        """Trials of an experiment that wait to see whether they are needed."""
        self._budget = Budget(plan.shared_budget) if plan.shared_budget else None
        self._locks = CellLocks(plan.options.runs_directory)
        self._queue = Queue()
        self._proofs: dict[str, Proof] = {}
        self._crashes: Counter[str] = Counter()
        self._scored_rows: set[object] = set()
        self._failed_starts: dict[str, str] = {}
        self._lock = threading.RLock()
        self._started = time.time()

    # Before the first trial

    def open(self, *, for_real: bool) -> None:
        """Find what a resume reuses. It goes over the whole grid, so that no two shards count the same trial."""
        plan, runs = self.plan, self.plan.options.runs_directory
        if for_real:
            plan.revision = bench_revision(plan.bench.directory)
        if not plan.options.resume:
            return
        if for_real:
            waiting = f"another run is working on these trials in {runs}; waiting for it to end"
            self._locks.take(list(plan.cells.values()), cache(lambda: self.tell(waiting)))
        grid = sorted([*plan.cells.values(), *plan.elsewhere], key=lambda cell: cell.number)
        variant = plan.design.own_variant if plan.design else None
        plain = [replace(cell, task=replace(cell.task, variant=variant)) for cell in grid if plan.is_of_the_base(cell)]
        self.resumption = find_stored(Store(runs), grid, plain)
        plan.reused = {nodeid: each for nodeid, each in self.resumption.scored.items() if nodeid in plan.cells}

    def start_gateway_for(self, cells: Sequence[Cell]) -> None:
        if not self._needing_a_model(cells):
            self._stop_gateway()
        elif not self.gateway:
            self.gateway = GatewayProcess.start()
            self.plan.gateway_address = self.gateway.address

    def begin(self, selected: list[Cell]) -> None:
        """Check the tasks, the models and the disk, and prove the tasks. Raises `LemansError` to stop the run."""
        plan = self.plan
        to_run = [cell for cell in selected if cell.nodeid not in plan.reused]
        if plan.design:
            experiment = self._experiment = Experiment(plan, plan.design, selected)
            for nodeid in plan.reused:
                self._record(nodeid)
            to_run = [cell for cell in to_run if experiment.needs(cell.nodeid) or cell.task.unsupported]
        self.start_gateway_for(to_run)
        for nodeid, reason in self.runner.unsupported(to_run).items():
            self.untried[nodeid] = Untried("broken" if plan.cells[nodeid].task.broken else "unsupported", reason)
        to_run = [cell for cell in to_run if cell.nodeid not in self.untried]
        if plan.gateway_address:
            _check_models(self._needing_a_model(to_run), GatewayClient(plan.gateway_address), plan.bench.directory)
        if to_run:
            _check_runs_directory(plan.options.runs_directory)
            if not plan.options.resume:
                self._locks.share(to_run)
        if not plan.options.no_proof:
            proofs = Proofs(plan, self.runner, self.tell, self._queue)
            for nodeid, found in proofs.of(selected, to_run).items():
                if isinstance(found, Proof) and plan.only_proofs:
                    self.untried[nodeid] = Untried("skipped", "its proof holds")
                elif isinstance(found, Proof) or not (plan.cells[nodeid].is_paid or plan.only_proofs):
                    self._proofs[nodeid] = found if isinstance(found, Proof) else Proof()
                else:
                    self.untried[nodeid] = Untried("broken", found.reason, found.evidence)
        if self._experiment:
            self._experiment.leave_out(plan.cells[nodeid] for nodeid in self.untried)
        if self.gateway:
            self.gateway.keep_alive()
        own = [cell for cell in selected if not plan.is_of_the_base(cell)]
        if self._budget:
            paid = (cell for cell in own if cell.is_paid)
            self._budget.count_resumed((cell, trial) for cell in paid for trial in self.resumption.trials_of(cell))
        self.resumption.renew(plan.reused[cell.nodeid] for cell in own if cell.nodeid in plan.reused)
        self.selected = selected

    # While the trials run

    def admit(self, nodeid: str) -> Future[Admission | Ending]:
        return self._decide(nodeid, Future())

    def _decide(self, nodeid: str, admission: Future[Admission | Ending]) -> Future[Admission | Ending]:
        cell = self.plan.cells[nodeid]

        def answer(refusal: str | None) -> None:
            last = self.tries[nodeid][-1:]
            self._in_flight |= set() if refusal else {nodeid}
            if refusal and self._experiment and refusal != _NOT_NEEDED:
                self._experiment.give_up(nodeid, refusal)
            admission.set_result(
                Admission(self._proofs.get(nodeid))
                if refusal is None
                else last[0]
                if last
                else Untried("skipped", refusal)
            )

        def no_longer_needed() -> str | None:
            """It may have waited for the budget. Its `ended` gives back what was set aside."""
            return _NOT_NEEDED if self._experiment and not self._experiment.needs(nodeid) else None

        with self._lock:
            if ending := self.untried.get(nodeid) or self.plan.reused.get(nodeid):
                admission.set_result(ending)
            elif self._experiment and not self._experiment.needs(nodeid):
                answer(_NOT_NEEDED)
            elif self._experiment and self._in_flight and self._experiment.may_be_over and not self.tries.get(nodeid):
                self._held[nodeid] = admission
            elif self._budget and cell.is_paid:
                self._budget.ask(cell).add_done_callback(lambda asked: answer(asked.result() or no_longer_needed()))
            else:
                answer(None)
        return admission

    def started(self, nodeid: str, directory: TrialDirectory) -> int:
        with self._lock:
            self.tries[nodeid].append(directory)
            if self._budget:
                self._budget.started(self.plan.cells[nodeid], directory)
            return len(self.tries[nodeid])

    def take(self, name: str, need: Need) -> Future[bool]:
        return self._queue.take(name, need)

    def hold(self, name: str, need: Need | None) -> None:
        self._queue.hold(name, need)

    def was_crowded(self, name: str) -> bool:
        return self._queue.was_crowded(name)

    def ended(self, nodeid: str) -> None:
        self._queue.forget(nodeid)
        with self._lock:
            if self._experiment and self.tries.get(nodeid):
                self._record(nodeid)
            self._in_flight.discard(nodeid)
            self._held.pop(nodeid, None)
            if self._budget:
                self._budget.release(self.plan.cells[nodeid])
            held, self._held = self._held, {}
            for waiting, admission in held.items():
                self._decide(waiting, admission)

    def stays_unscored(self, nodeid: str, *, skipped: bool) -> None:
        with self._lock:
            if self._experiment and (cell := self.plan.cells.get(nodeid)):
                why = "was skipped" if skipped else "stayed invalid; mend the cause, and run it again"
                self._experiment.give_up(nodeid, f"{cell.name} {why}")

    def _record(self, nodeid: str) -> None:
        assert self._experiment
        # A result that cannot be read leaves its pair open, and the experiment undecided.
        with suppress(OSError, ValueError):
            earlier = [each.result for each in self.resumption.invalid.get(nodeid, ())]
            results = [*earlier, *(directory.load() for directory in self.trials_of(self.plan.cells[nodeid]))]
            if results[-1].scored:
                self._experiment.record(nodeid, [Row.from_result(result) for result in results])

    def false_start(self, nodeid: str, *, scored: bool) -> str | None:
        """Given each trial that has ended. Says why the run should stop, if an agent's command cannot work at all.

        It goes by the trials that began first, since those that fail end sooner than those that work.
        """
        cell = self.plan.cells[nodeid]
        row = cell.place[1:]
        if scored:
            self._scored_rows.add(row)
        if row in self._scored_rows or not self.tries.get(nodeid) or not self.runner.runs_a_command(cell):
            return None
        with suppress(OSError, ValueError):
            if (ending := self.tries[nodeid][-1].load().outcome).name in ("agent_error", "environment_error"):
                self._failed_starts[nodeid] = ending.detail or ending.name
        to_try = {each.nodeid: each for each in self.selected if each.place[1:] == row}
        to_try = {name: each for name, each in to_try.items() if name not in self.untried}
        if to_try.keys() & self.plan.reused.keys() or to_try.keys() <= self._failed_starts.keys():
            return None
        # One task's image may be at fault, so its attempts alone are not enough.
        tasks = min(_FIRST_TRIALS, len({each.task.name for each in to_try.values()}))
        first: list[Cell] = []
        for name in (name for name, tries in list(self.tries.items()) if tries and name in to_try):
            if name not in self._failed_starts:
                break
            first.append(to_try[name])
        if len(first) < _FIRST_TRIALS or len({each.task.name for each in first}) < tasks:
            return None
        last = self._failed_starts[first[-1].nodeid]
        return (
            f"the first {len(first)} trials of the agent {cell.task.agent.name} were all invalid, so the run stopped. "
            f"Mend the cause, and go on with --lemans-resume. The last of them:\n{last}"
        )

    def tell(self, line: str) -> None:
        self.show(f"lemans: {one_line(line)}")

    def turn_away_waiting_trials(self) -> None:
        self._queue.stop()
        with self._lock:
            while self._held:
                self._held.popitem()[1].set_result(Untried("skipped", STOPPING))
            if self._budget:
                self._budget.stop()

    def throttled(self, models: Collection[str]) -> Collection[str]:
        """Those whose calls are paused just now."""
        # A gateway that has gone shows in the trials.
        with suppress(GatewayError):
            if self.plan.gateway_address:
                return GatewayClient(self.plan.gateway_address).throttled(models)
        return ()

    def settle_crash(self, cell: Cell, worker: str, *, may_retry: bool) -> Status | None:
        """What a cell whose worker died comes to. None if it is to be tried again."""
        self._crashes[cell.nodeid] += 1
        try:
            if cell.nodeid not in self.plan.reused and len(self.tries[cell.nodeid]) < self._crashes[cell.nodeid]:
                # It died before it stored anything. That is a try too, or it could die for ever.
                self.started(cell.nodeid, TrialRecord(self.runner.request(cell)).directory)
            trial = self.settled(cell, "harness_crash", f"the worker that ran this trial ({worker}) died")
        except (OSError, ValueError) as error:
            return Status.lost(error)
        finally:
            self.ended(cell.nodeid)
        # What fails here is tried again, and reported, at the end of the run.
        self.runner.sweep(trial.directory.id)
        again = may_retry and self.plan.wants_another_try(trial.result, len(self.tries[cell.nodeid]))
        return None if again else Status.of(trial)

    def settled(self, cell: Cell, outcome: OutcomeName, detail: str) -> StoredTrial:
        """The cell's last try, which gets this outcome if it has none. Raises OSError or ValueError."""
        directory = self.trials_of(cell)[-1]
        return StoredTrial(directory, settle_abandoned(directory, outcome, detail))

    def trials_of(self, cell: Cell) -> list[TrialDirectory]:
        """The last one is the cell's result."""
        reused = self.plan.reused.get(cell.nodeid)
        return [reused] if reused else self.tries.get(cell.nodeid, [])

    # After the last one

    def finish(self, reported: Collection[str]) -> None:
        """Complete the stored results, and remove what is left of the sandboxes."""
        # Calls still in flight reach their ledgers before those are read.
        self._stop_gateway()
        for nodeid, directories in list(self.tries.items()):
            for directory in directories:
                with suppress(OSError, ValueError):
                    if nodeid in reported:
                        settle_abandoned(directory, "harness_crash", "its result could not be stored when it ended")
                    _count_late_spend(directory)
        if self.selected and self.plan.options.resume:
            remove_unfinished_writes(self.plan.options.runs_directory, before=self._started)
        for failure in self.runner.sweep() if self.selected else ():
            self.closing_lines.append(f"warning: {one_line(failure, 500)}; run `lemans cleanup`")

    def sum_up(self, skipped: Collection[str]) -> RunOutcome:
        """`skipped` are the cells that a marker or the budget kept from running."""
        self._stop_gateway()
        outcome = RunOutcome(unreadable=[*self.resumption.unreadable])
        if self._budget and self.selected:
            outcome.budget = self._budget.report()
        solved = []
        for cell in self.selected:
            results = []
            for directory in self.trials_of(cell):
                match trial_at(str(directory.path)) or Unreadable(directory.path / RESULT, "it is missing"):
                    case StoredTrial(result=result):
                        results.append(result)
                    case Unreadable() as damaged:
                        outcome.unreadable.append(damaged)
            earlier = [each.result for each in self.resumption.invalid.get(cell.nodeid, ())]
            untried = self.untried.get(cell.nodeid)
            outcome.superseded += map(Row.from_result, earlier + (results if untried else results[:-1]))
            if untried:
                (outcome.broken if untried.kind == "broken" else outcome.unsupported)[
                    cell.task.name, untried.reason
                ] += 1
            elif results:
                last = results[-1]
                if last.solved:
                    solved.append(StoredTrial(self.trials_of(cell)[-1], last))
                outcome.trials.append((word_of(last), replace(Row.from_result(last), variant=cell.task.variant)))
                outcome.agent_notes.update((last.agent, *note) for note in (last.agent_notes or {}).items())
                outcome.refusals += [(cell.task, last.refused_hosts)] if last.refused_hosts else []
            elif self._experiment and not self._experiment.needs(cell.nodeid):
                continue
            elif cell.nodeid in skipped:
                outcome.skipped += 1
            else:
                outcome.missing += 1
        outcome.flagged = flagged_among(solved)
        if self._experiment and self.selected:
            outcome.finding = self._experiment.finding(outcome.budget_cut)
        return outcome

    def write_files(self, outcome: RunOutcome) -> str:
        """Returns a line that says where they are, or why they are not."""
        runs, shard = self.plan.options.runs_directory, self.plan.shard
        folder = shard.folder(runs) if shard else runs
        try:
            self._note_untried()
            outcome.files(self.plan.run_id, **({"shard": asdict(shard)} if shard else {})).write(folder)
        except OSError as error:
            return f"warning: the summary could not be written to {folder}: {error.strerror}"
        trials = f"trials are in {runs};" if shard else "trials,"
        return f"{trials} summary.json, summary.md and report.csv are in {folder}"

    def close(self) -> None:
        self._stop_gateway()
        self._locks.release()

    def _note_untried(self) -> None:
        runs, shard = self.plan.options.runs_directory, self.plan.shard
        found: Counter[tuple[Place, Untried]] = Counter(
            (cell.place, self.untried[cell.nodeid]) for cell in self.selected if cell.nodeid in self.untried
        )
        answered = {cell.place for cell in self.selected if self.tries.get(cell.nodeid)}
        answered |= set() if shard else {place for place, _ in found}
        for file, note in stored_notes(runs).items():
            if note.place in answered:
                file.unlink(missing_ok=True)
        for ((task, agent, model, variant), untried), trials in found.items():
            who = {"task": task, "agent": agent, "model": model, "variant": variant, "shard": shard and shard.number}
            what = {"kind": untried.kind, "reason": untried.reason, "trials": trials, "found_at": datetime.now(UTC)}
            Note.model_validate(who | what).store(runs)

    def _needing_a_model(self, cells: Sequence[Cell]) -> list[Cell]:
        to_run = (cell for cell in cells if cell.nodeid not in self.plan.reused)
        return [cell for cell in to_run if cell.model and self.runner.needs_model(cell)]

    def _stop_gateway(self) -> None:
        if self.gateway:
            self.gateway.stop()
        self.gateway = self.plan.gateway_address = None


def _check_models(cells: Sequence[Cell], gateway: GatewayClient, bench: Path) -> None:
    """A task's own bench file can price a model differently."""
    priced = dict.fromkeys((cell.model, cell.task.agent.prices_of(cell.model)) for cell in cells if cell.model)
    for model, prices in priced:
        try:
            gateway.check(model, prices)
        except ConfigError as error:
            if "bench.yml" not in str(error) or not fetched_home(bench):
                raise
            advice = "A fetched bench takes them from a bench.yml of your own, which names it as `tasks: git+URL`"
            raise ConfigError(f"{error}\n{advice}") from None


def _check_runs_directory(runs: Path) -> None:
    try:
        runs.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=runs).close()
    except OSError as error:
        raise ConfigError(
            f"trials cannot be stored in {runs}: {error.strerror}. Name another folder with --lemans-runs-dir"
        ) from error


def _count_late_spend(directory: TrialDirectory) -> None:
    """A model call that was in flight when its trial died is billed after the result was stored.

    `load` adds it from the ledger. Saving puts it where every reader of result.json sees it.
    """
    result = directory.load()
    if result.outcome.name in CUT_SHORT - {"pending"}:
        directory.save(result)
