"""The `grade` command inside `lemans shell`."""

import re
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

from pytest_lemans.bench.task import Network, Task
from pytest_lemans.errors import ConfigError, GradingError, LemansError
from pytest_lemans.graders.checks import CHECKS, Checks
from pytest_lemans.graders.grader import TESTS, Grade, grader_for, is_graded
from pytest_lemans.sandboxes.archive import Parcel
from pytest_lemans.sandboxes.common import remove_directories, run_checked
from pytest_lemans.sandboxes.protocol import Backend, Leftover, Sandbox, SandboxSpec
from pytest_lemans.session.options import unprefixed
from pytest_lemans.text import one_line, printable
from pytest_lemans.trial.commands import STAGING, Processes, call
from pytest_lemans.trial.environment import MAIN, Environment, ProtectedPaths, Tests, Trial, open_logs
from pytest_lemans.trial.handover import Work, handover_of
from pytest_lemans.trial.procedure import grade
from pytest_lemans.trial.record import TrialFailure, TrialRecord, outcome_of
from pytest_lemans.trial.request import Stage, stages_of
from pytest_lemans.trial.workspace import Trees, Workspace
from pytest_lemans.waiting import in_background, wait_awake

# Lends the user's sandbox to a grading, which may then be called off but can never destroy it.


class CalledOff(Exception):
    """No `LemansError`, so that nothing takes it for a broken grading."""


class LentSandboxes:
    """Also the backend of that grading, so that it knows the sandboxes that the grading starts."""

    def __init__(self, backend: Backend, called_off: threading.Event) -> None:
        self._backend = backend
        self._called_off = called_off
        self.started: list[Sandbox] = []

    def of(self, sandbox: Sandbox) -> Sandbox:
        return cast(Sandbox, _Guarded(sandbox, self._called_off, stoppable=False))

    def check(self, spec: SandboxSpec) -> None:
        self._backend.check(spec)

    def start(self, spec: SandboxSpec) -> Sandbox:
        if self._called_off.is_set():
            raise CalledOff
        self.started.append(self._backend.start(spec))
        return cast(Sandbox, _Guarded(self.started[-1], self._called_off, stoppable=True))

    def leftovers(self) -> list[Leftover]:
        return self._backend.leftovers()


class _Guarded:
    def __init__(self, sandbox: Sandbox, called_off: threading.Event, *, stoppable: bool) -> None:
        self._sandbox = sandbox
        self._called_off = called_off
        self._stoppable = stoppable

    def stop(self) -> None:
        if self._stoppable:
            self._sandbox.stop()

    def __getattr__(self, name: str) -> Any:
        if self._called_off.is_set():
            raise CalledOff
        return getattr(self._sandbox, name)


# What `grade` prints.

SOLVED, UNSOLVED, NO_GRADE = 0, 1, 2


class GradeReport(NamedTuple):
    text: str
    status: int


def describe(
    task: Task, stage: Stage, record: TrialRecord, ending: Grade | BaseException, refused: list[str]
) -> GradeReport:
    folder = record.directory.path
    notes = list(record.result.warnings or [])
    if refused:
        notes.append(f"the grader's network refused {one_line(', '.join(dict.fromkeys(refused)), 500)}")
    if task.verifier.isolation == "shared" and not task.verifier.keep_processes:
        notes.append("your processes were left running; a trial ends the agent's before it grades")
    verdict, status = _verdict(ending)
    summary = [*(f"note: {note}" for note in notes), f"step {stage.number}: {verdict}" if stage.multistep else verdict]
    sections = [_log(folder / stage.grading_name("verifier.log")), _checks(folder / stage.grading_name(CHECKS))]
    return GradeReport(printable("\n\n".join(filter(None, [*sections, "\n".join(summary)]))) + "\n", status)


def _log(file: Path) -> str:
    return file.read_bytes().decode(errors="replace").strip("\n") if file.is_file() else ""


def _checks(file: Path) -> str:
    checks: dict[str, str] = {}
    with suppress(OSError, GradingError):
        parsed = Checks.parse(file.read_bytes())
        checks = parsed.checks | {name: "fail" for name in parsed.failures if name not in parsed.checks}
    rows = [(one_line(status, 20), one_line(name)) for name, status in checks.items()]
    width = max((len(status) for status, _ in rows), default=0)
    return "\n".join(f"{status:{width}}  {name}" for status, name in rows)


def _verdict(ending: Grade | BaseException) -> tuple[str, int]:
    if isinstance(ending, BaseException):
        detail = str(ending) if isinstance(ending, LemansError) else outcome_of(ending).detail
        return f"INVALID  no grade: {unprefixed(detail or '')}", NO_GRADE
    word = "SOLVED" if ending.reward >= 1 else "PARTIAL" if ending.reward else "UNSOLVED"
    lines = [f"{word}  reward {ending.reward:g}  credit {ending.credit:g}"]
    lines += [f"feature {one_line(name)}: {'pass' if ok else 'fail'}" for name, ok in ending.features.items()]
    return "\n".join(filter(None, [*lines, ending.detail])), SOLVED if ending.reward >= 1 else UNSOLVED


# Takes back what a grading did to the user's sandbox, under `shared` isolation.

# A trial freezes every process while it kills. That would suspend the user's foreground job, and wake their others.
_WITHOUT_FREEZING = 'kill() { [[ $2 == -1 ]] || builtin kill "$@"; }\n'


class Savepoints:
    def __init__(self, task: Task, sandbox: Sandbox, network: Network, *, with_files: bool) -> None:
        """`network` is the user's. Files can be put back only where a trial could make a patch."""
        self.with_files = with_files
        self._network = network
        self._task = task
        self._sandbox = sandbox
        self._trees = Trees(sandbox, task.environment.workdir)
        self._tree = self._trees.record() if with_files else ""

    @contextmanager
    def undoing(self) -> Iterator[Callable[[], object]]:
        """Yields a function that ends the processes started in the block. Each undoing is tried, whatever fails."""
        sandbox, task = self._sandbox, self._task
        if self.with_files:
            self._tree = self._trees.record(self._tree)
        with ExitStack() as undo:
            # The tree lacks what git ignores, which `restore` overwrites all the same.
            edited = undo.enter_context(ProtectedPaths(task))
            edited.snapshot(sandbox)
            kill = _WITHOUT_FREEZING + call("processes", "kill_all_except", *Processes.record(sandbox).recorded)
            end_processes = partial(run_checked, sandbox, "ending the grader's processes", kill)
            wipe = remove_directories(TESTS, task.verifier.logs_dir, STAGING)
            undo.callback(sandbox.switch_network, self._network)
            undo.callback(open_logs, sandbox, task)
            undo.callback(run_checked, sandbox, f"removing {TESTS} and $LOGS", wipe)
            undo.callback(edited.restore, sandbox)
            if self.with_files:
                undo.callback(self._trees.reset, self._tree)
            undo.callback(end_processes)
            yield end_processes


# Grades the user's sandbox as a trial would, and leaves it as it was.

_INTERRUPTED = 130


class ShellGrader:
    def __init__(self, workspace: Workspace, reread: Callable[[], Task], network: Network) -> None:
        """`reread` gives the task as it is on disk now, so that its author can edit the tests between gradings."""
        self._request = workspace.trial.request
        self._files = workspace.trial.files
        self._workspace = workspace
        self._sandbox = workspace.sandbox
        self._reread = reread
        task = self._request.task
        shared = any(task.during(step).verifier.isolation == "shared" for step in task.steps)
        self._savepoints = (
            Savepoints(task, self._sandbox, network, with_files=workspace.makes_patches) if shared else None
        )

    def grade(self, step: int, called_off: threading.Event) -> GradeReport:
        """By the tests of `step`, or of the next step that has any."""
        try:
            task = replace(self._request.task, steps=self._reread().steps)
            stage = next((each for each in stages_of(task) if each.number >= step and is_graded(task, each.step)), None)
            if not stage or step < 1:
                raise ConfigError(f"{task.name} has {len(task.steps)} step(s), counted from 1")
            grader = grader_for(task, stage.step)
            with Parcel(stage.step.tests, grader.support) as tests:
                return self._grade(task.during(stage.step), Tests(grader, tests), stage, called_off)
        except (LemansError, TrialFailure) as error:
            return GradeReport(f"grade: {printable(unprefixed(str(error)))}\n", NO_GRADE)

    def _grade(self, task: Task, tests: Tests, stage: Stage, called_off: threading.Event) -> GradeReport:
        loan = LentSandboxes(self._request.backend, called_off)
        request = replace(self._request, task=task, backend=loan)
        record = TrialRecord(request)
        refused_before = self._sandbox.refused_hosts()
        trial, handover = Trial(request, record, self._files), handover_of(task)
        lent = Environment(self._workspace.environment.settings, {MAIN: loan.of(self._sandbox)})
        baseline = self._workspace.work(stage, graded_here=False).baseline
        work = Work(lent, False, record.warn, baseline, lambda _, held_back: record.hold_back(held_back))
        savepoints = self._savepoints if handover.in_place else None
        if savepoints and not savepoints.with_files:
            record.warn("what the grader changed in your files stays: this workdir cannot be recorded")
        with savepoints.undoing() if savepoints else nullcontext() as end_processes:
            grading = in_background(lambda: grade(trial, work, handover, tests, stage))
            while not grading.done():
                wait_awake(grading, 0.1)
                if called_off.is_set():
                    for sandbox in loan.started:
                        sandbox.stop()
                    if end_processes:
                        end_processes()
        if called_off.is_set():
            return GradeReport("grade: interrupted\n", _INTERRUPTED)
        refused = [host for host in self._sandbox.refused_hosts() if host not in refused_before]
        refused += [host for sandbox in loan.started for host in sandbox.refused_hosts()]
        return describe(task, stage, record, grading.exception() or grading.result(), refused)


# Answers the `grade` command. It needs no network and nothing but bash in the sandbox.

DESK = "/dev/shm/.lemans"
"""Outside every folder that a grading empties, copies or records."""
LONGEST_SESSION = 7 * 24 * 3600.0
_CLOSING_PATIENCE = 60.0
_REQUEST = re.compile(r"^(grade|cancel) (\d{1,10}) ?(\d{0,6})$", re.MULTILINE | re.ASCII)


class GradeCommand:
    def __init__(self, sandbox: Sandbox, examiner: ShellGrader, step: int) -> None:
        self._sandbox = sandbox
        self._examiner = examiner
        self._step = step
        self._waiting: SimpleQueue[tuple[str, int] | None] = SimpleQueue()
        self._called_off: dict[str, threading.Event] = {}
        self._closed = threading.Event()

    @contextmanager
    def open(self, *, to_all: bool = False) -> Iterator[None]:
        """With `to_all`, any user can ask. Closing it stops the sandbox, which ends a grading in progress at once."""
        install = f"mkdir -p {DESK} && cd {DESK} && mkfifo requests silence"
        for name in ("grade", "startup"):
            text = (Path(__file__).with_name("scripts") / "shell" / f"{name}.sh").read_text(encoding="utf-8")
            install += f" && printf %s {shlex.quote(text)} >{name}"
        install += " && chmod -R a+rwX ." if to_all else ""
        run_checked(self._sandbox, "installing `grade`", install)
        in_background(self._take_requests)
        answering = in_background(self._answer)
        try:
            yield
        finally:
            self._closed.set()
            self._waiting.put(None)
            for event in list(self._called_off.values()):
                event.set()
            self._sandbox.stop()
            wait_awake(answering, _CLOSING_PATIENCE)

    def _take_requests(self) -> None:
        take = f'read -r request <>{DESK}/requests && echo "$request"'
        while not self._closed.is_set():
            output = ""
            # The end of a grading kills this command along with the grader's.
            with suppress(LemansError):
                output = self._sandbox.exec(take, timeout=LONGEST_SESSION, cwd="/").output
            if not (request := _REQUEST.search(output)):
                self._closed.wait(0.2)
            elif request[1] == "grade":
                self._called_off[request[2]] = threading.Event()
                self._waiting.put((request[2], int(request[3] or self._step)))
            elif event := self._called_off.get(request[2]):
                event.set()

    def _answer(self) -> None:
        while (request := self._waiting.get()) and not self._closed.is_set():
            caller, step = request
            try:
                report = self._examiner.grade(step, self._called_off[caller])
            except Exception as error:
                # The caller waits for an answer, whatever went wrong.
                report = GradeReport(f"grade: {printable(outcome_of(error).detail or '')}\n", NO_GRADE)
            answer = shlex.quote(f"{report.status}\n{report.text}")
            with suppress(LemansError):
                self._sandbox.exec(f"umask 022; printf %s {answer} >draft; mv draft answer.{caller}", cwd=DESK)
