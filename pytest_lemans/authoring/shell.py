"""`lemans shell`: the user in the agent's place."""

import argparse
import os
import secrets
import select
import signal
import sys
import tempfile
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

from pytest_lemans.agents.reference import OracleAgent
from pytest_lemans.authoring.shell_grading import DESK, LONGEST_SESSION, GradeCommand, ShellGrader
from pytest_lemans.bench.task import Bench, Isolation, Task
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.results.store import RESULT, Store, StoredTrial, Unreadable
from pytest_lemans.sandboxes.leftovers import remove_strays
from pytest_lemans.sandboxes.protocol import Backend
from pytest_lemans.sandboxes.terminal import Terminal, TerminalBackend, TerminalSpec, WindowSize
from pytest_lemans.session.options import unprefixed, variable_names
from pytest_lemans.text import one_line, printable
from pytest_lemans.trial.agent import run_agent
from pytest_lemans.trial.environment import Trial, check_backend, packed
from pytest_lemans.trial.record import TrialFailure, TrialRecord
from pytest_lemans.trial.request import RunContext, Stage, TrialRequest, resolve, stages_of
from pytest_lemans.trial.restart import task_as_it_was_run
from pytest_lemans.trial.workspace import Workspace
from pytest_lemans.waiting import in_background, wait_awake

# What a name on the command line stands for: a task, and the work to apply to its starting state.

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Target:
    task: Task
    step: int
    """The step that the user is in."""
    applied: tuple[Stage, ...]
    """The steps whose work is done: by the patches of `trial`, or else by the solution."""
    trial: StoredTrial | None = None

    def patch(self, stage: Stage) -> Path:
        assert self.trial
        return self.trial.directory.path / stage.agent_name("agent.patch")


def find(name: str, bench: Bench, runs: Path) -> Task | StoredTrial:
    """A task's name wins over the ids that start with it."""
    path = Path(name).expanduser()
    for task in bench.tasks:
        if task.name == name or (name and path.resolve() == task.directory.resolve()):
            return task
    if (path / RESULT).is_file():
        return _readable(next(Store(path.absolute()).scan()))
    stored = {_directory(found).name: found for found in Store(runs.absolute()).scan()}
    matches = [name] if name in stored else [trial for trial in stored if name and trial.startswith(name)]
    if len(matches) == 1:
        return _readable(stored[matches[0]])
    tasks = [task.name for task in bench.tasks]
    if matches:
        meant = "".join(f", or the task {task}" for task in tasks if task.startswith(name))
        raise ConfigError(f"{name!r} starts {len(matches)} trial ids; name one of {_some(matches)}{meant}")
    nearest = get_close_matches(path.name, [*tasks, *stored], n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"The tasks are: {_some(tasks) or 'none'}."
    raise ConfigError(f"{name!r} is neither a task of {bench.directory} nor a trial in {runs}. {advice}")


def task_target(task: Task, *, solved: bool, step: int | None) -> Target:
    step = _checked(task, step) or (len(task.steps) if solved else 1)
    applied = tuple(stages_of(task)[: step - (not solved)])
    if applied:
        OracleAgent(task.agent, None).check(task)
    return Target(task, step, applied)


def trial_target(
    trial: StoredTrial, bench: Bench, *, step: int | None, backend: str | None, keep_isolation: bool
) -> Target:
    result = trial.result
    task = task_as_it_was_run(bench, result, backend=backend)
    if keep_isolation and result.isolation:
        verifier = replace(
            task.verifier, isolation=next((each for each in get_args(Isolation) if each == result.isolation), "shared")
        )
        task = replace(task, verifier=verifier)
    stages = stages_of(task)
    if result.total_steps not in (None, len(stages)):
        raise ConfigError(f"{result.trial} had {result.total_steps} step(s), and its task now has {len(stages)}")
    whole = Target(task, len(stages), tuple(stages), trial)
    stored = [stage.number for stage in stages if whole.patch(stage).is_file()]
    step = _checked(task, step) or max(stored, default=1)
    for stage in stages[:step]:
        if stage.number not in stored:
            instead = f"--step {stage.number - 1}" if stage.number > 1 else f"`lemans shell {task.name}`"
            raise ConfigError(f"{whole.patch(stage)} is missing, so there is no work to apply. Use {instead}.")
    return Target(task, step, tuple(stages[:step]), trial)


def _checked(task: Task, step: int | None) -> int | None:
    if step is not None and not 1 <= step <= len(task.steps):
        raise ConfigError(f"--step {step}: {task.name} has {len(task.steps)} step(s), counted from 1")
    return step


def _directory(found: StoredTrial | Unreadable) -> Path:
    if isinstance(found, StoredTrial):
        return found.directory.path
    return found.path.parent if found.path.name == RESULT else found.path


def _readable(found: StoredTrial | Unreadable) -> StoredTrial:
    if isinstance(found, Unreadable):
        raise ConfigError(f"{found.path} is unreadable: {found.reason}")
    return found


def _some(names: list[str]) -> str:
    return ", ".join(map(one_line, names[:_NAMES_SHOWN])) + (", …" if len(names) > _NAMES_SHOWN else "")


# The few lines above the first prompt.


def banner(target: Target) -> str:
    task = target.task.during(target.task.steps[target.step - 1])
    step = f", step {target.step} of {len(task.steps)}" if task.multistep else ""
    network = task.agent.network
    reach = f"allowlist ({', '.join(network.hosts)})" if network.mode == "allowlist" else network.mode
    lines = [
        f"{task.name}{step}: {_state(target)}",
        f"backend {task.environment.backend}, network {reach}, isolation {task.verifier.isolation}",
        "`grade` runs the grader. `exit` removes the sandbox, with your edits.",
    ]
    return printable("\n".join(lines))


def _state(target: Target) -> str:
    if target.trial:
        result = target.trial.result
        ending = f"reward {result.reward:g}" if result.reward is not None else result.outcome.name
        return f"the work of {result.trial} ({ending})"
    if len(target.applied) == target.step:
        return "solved"
    return "the earlier steps solved" if target.applied else "the starting state"


# Turns the signals that end a program into one exception, so that the sandbox is removed first.

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


@contextmanager
def ending_once() -> Iterator[Callable[[], None]]:
    """Only the first signal raises `Signalled`. Yields a function after which none does."""
    armed = True

    def disarm() -> None:
        nonlocal armed
        armed = False

    def end(number: int, _: object) -> None:
        if armed:
            disarm()
            raise Signalled(number)

    heeded = [number for number in _ENDING if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, end) for number in heeded}
    try:
        yield disarm
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


# Copies bytes between the user's terminal and the sandbox's. The sandbox never holds the user's own.

HUNG_UP = 129
_STDIN, _STDOUT = 0, 1
_TICK = 0.05
_USUAL_SIZE = WindowSize(24, 80)
# What a program that was cut off leaves on: the second screen, mouse and focus reports, bracketed paste, cursor keys,
# the keypad, a hidden cursor and colours.
_PLAIN_MODES = (
    b"\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[?1l\x1b>\x1b[?25h\x1b[m"
)


def window_size() -> WindowSize | None:
    """None unless standard input is a terminal."""
    try:
        columns, rows = os.get_terminal_size(_STDIN)
    except OSError:
        return None
    return WindowSize(rows, columns) if rows and columns else _USUAL_SIZE


def converse(terminal: Terminal, size: WindowSize | None) -> int:
    """Returns the command's exit code."""
    over = threading.Event()
    with _raw_mode() if size else nullcontext():
        try:
            typing = in_background(lambda: _send_input(terminal, over, piped=size is None))
            showing = in_background(lambda: _show_output(terminal, over))
            while not showing.done():
                wait_awake(showing, _TICK)
                if size and typing.done():
                    return HUNG_UP
                if size and (now := window_size() or size) != size:
                    terminal.resize(size := now)
        finally:
            over.set()
    return showing.result()


def _send_input(terminal: Terminal, over: threading.Event, *, piped: bool) -> None:
    with suppress(OSError):
        while not over.is_set():
            if select.select([_STDIN], [], [], _TICK)[0] and not over.is_set():
                if not (data := os.read(_STDIN, 65536)):
                    break
                terminal.write(data)
    if piped and not over.is_set():
        terminal.end_input()


def _show_output(terminal: Terminal, over: threading.Event) -> int:
    while (data := terminal.read()) and not over.is_set():
        while data:
            select.select([], [_STDOUT], [])
            with suppress(BlockingIOError):
                data = data[os.write(_STDOUT, data) :]
    return terminal.wait()


@contextmanager
def _raw_mode() -> Iterator[None]:
    settings = termios.tcgetattr(_STDIN)
    try:
        tty.setraw(_STDIN, termios.TCSANOW)
        yield
    finally:
        with suppress(OSError, termios.error):
            termios.tcsetattr(_STDIN, termios.TCSANOW, settings)
            # Input that was meant for the sandbox must not run in the user's own shell.
            termios.tcflush(_STDIN, termios.TCIFLUSH)
            if os.isatty(_STDOUT) and select.select([], [_STDOUT], [], 1)[1]:
                os.write(_STDOUT, _PLAIN_MODES)


# One visit to a sandbox: a trial's setup and the target's work, then the user in the agent's place.

_INTERACTIVE = f'exec -a bash "$BASH" --rcfile {DESK}/startup -i'
_PIPED = f'source {DESK}/startup; exec -a bash "$BASH" -s'


def open_shell(
    target: Target, backend: Backend, run: RunContext, reread: Callable[[], Task], banner: Callable[[], None]
) -> int:
    """Returns the shell's exit status. What a trial would store goes to a temporary folder."""
    environment = target.task.environment
    if not isinstance(backend, TerminalBackend):
        raise ConfigError(f"the {environment.backend} backend cannot open a terminal. Add --backend docker or local.")
    task = replace(target.task, environment=replace(environment, sandbox_ttl=LONGEST_SESSION))
    with ending_once() as ignore_signals, ExitStack() as resources:
        try:
            scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="lemans-shell-")))
            request = TrialRequest(task, None, 1, OracleAgent, backend, replace(run, runs_directory=scratch))
            check_backend(request)
            resources.callback(remove_strays, backend, run.run_id)
            trial = Trial(request, TrialRecord(request), resources.enter_context(packed(task)))
            workspace = Workspace(trial, resources.enter_context(trial.start()), resources)
            _apply_work(target, workspace)
            sandbox, here = workspace.sandbox, workspace.trial.task.during(task.steps[target.step - 1])
            # Registered first, to be closed once the sandbox has stopped.
            host_end = resources.enter_context(ExitStack())
            examiner = ShellGrader(workspace, reread, here.agent.network)
            resources.enter_context(
                GradeCommand(sandbox, examiner, target.step).open(to_all=here.agent.user is not None)
            )
            size = window_size()
            variables = resolve(environment.variables, run) | {"LEMANS_DESK": DESK, "LEMANS_TASK": task.name}
            variables |= {"TERM": os.environ.get("TERM") or "xterm"} if size else {}
            command = _INTERACTIVE if size else _PIPED
            spec = TerminalSpec(command, here.environment.workdir, variables, size, here.agent.user)
            terminal = backend.open_terminal(sandbox, spec)
            host_end.callback(terminal.close)
            if size:
                banner()
            return converse(terminal, size)
        except Signalled as signalled:
            return signalled.status
        finally:
            ignore_signals()


def _apply_work(target: Target, workspace: Workspace) -> None:
    task = workspace.trial.task
    workspace.open()
    for stage in target.applied:
        work = target.patch(stage) if target.trial else "the solution"
        try:
            workspace.begin(stage)
            if isinstance(work, Path):
                workspace.apply(work.read_bytes())
            else:
                _solve(workspace, stage)
            workspace.close(stage)
        except (LemansError, TrialFailure, OSError) as error:
            step = f" --step {stage.number}" if stage.multistep else ""
            start = f"`lemans shell {task.name}{step}` opens the state before it."
            raise LemansError(f"{work} could not be applied: {unprefixed(str(error))}\n{start}") from error
    if len(target.applied) < target.step:
        workspace.begin(stages_of(task)[target.step - 1])


def _solve(workspace: Workspace, stage: Stage) -> None:
    ending = run_agent(OracleAgent(workspace.trial.task.agent, None), workspace, stage)
    if ending.name != "completed":
        raise LemansError("it ran out of time; raise agent.timeout")
    # Where the grader alone judges a solution, its failure does not stop the trial.
    if ending.detail:
        workspace.trial.run.progress(f"warning: {' '.join(ending.detail.split())}")


# The `RunContext` of a command that starts sandboxes without a pytest session.


def run_context(options: argparse.Namespace, bench: Bench, runs: Path, *hidden: Path) -> RunContext:
    """`options` has `--host-path` and `--env`. No sandbox sees the bench, the runs or what else is `hidden`."""
    return RunContext(
        run_id=secrets.token_hex(8),
        runs_directory=runs,
        host_paths=tuple(Path(path).expanduser().absolute() for path in options.host_path or ()),
        hidden_paths=(*bench.source_directories, runs.absolute(), *hidden),
        host_variables=variable_names(options.env),
        trusts_compose=bool(getattr(options, "trust_compose", False)),
        progress=tell,
    )


def tell(line: str) -> None:
    print(f"lemans: {one_line(line, 600)}", file=sys.stderr)
