"""Shows how far a run is: a live board on a terminal, or else a line for each event."""

import math
import os
import sys
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import pytest

from pytest_lemans.reports.actions import action_of
from pytest_lemans.reports.trial_files import journal_steps, open_artifact
from pytest_lemans.results.files import as_dict, as_list, json_object
from pytest_lemans.results.ledger import LEDGER, read_spend, usage_of
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import RESULT, TrialDirectory
from pytest_lemans.session.plan import Cell, Design
from pytest_lemans.session.run import Run
from pytest_lemans.text import one_line

if TYPE_CHECKING:
    from pytest_lemans.session.board_picture import Picture

# Follows the trials in flight through their files, whichever process runs them.

_TAIL_BYTES = 256 << 10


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
    _action: tuple[object, str] = (None, "")

    def action(self) -> str:
        """What the agent's latest reply does, while it is at work."""
        if not self.phase.startswith("agent"):
            return ""
        step = self.phase.removeprefix("agent")
        for name in (f"agent.traffic{step}.jsonl", f"agent.history{step}.jsonl"):
            if version := _version(self.directory.path / name):
                if version != self._action[0]:
                    self._action = version, _latest_action(self.directory.path, name)
                return self._action[1]
        return ""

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


def _latest_action(directory: Path, name: str) -> str:
    if not (file := open_artifact(directory, name)):
        return ""
    with file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        lines = file.read(_TAIL_BYTES).split(b"\n")[-20:]
    for line in reversed(lines):
        if reply := as_dict(json_object(line).get("reply")):
            calls = [call | {"function_name": call.get("name")} for call in map(as_dict, as_list(reply.get("calls")))]
            return one_line(action_of({"source": "agent", "message": reply.get("text"), "tool_calls": calls}))
        for step in journal_steps(line, []):
            if step.get("source") == "assistant":
                return one_line(action_of(step))
    return ""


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


# The gem's plain lines, one for each event.

_VERBS = {"agent_timeout": "timeout", "step_limit_reached": "step_limit", "cost_ceiling_reached": "cost_limit"}


def event_lines(event: Event, attempts: int, design: Design | None = None) -> list[str]:
    """An experiment names its side, and goes on until it has a verdict."""
    task, result = event.cell.task.name, event.result
    if design:
        task += f" ({(design.a, design.b)[event.cell.number % 2]})"
    if result is None:
        attempt = event.cell.attempt
        total = "" if design else f"/{max(attempt, attempts)}"
        return [_line("run", task, f"attempt {attempt}{total}", event.trial)]
    seconds = "" if result.elapsed is None else f"{result.elapsed}s"
    if result.scored:
        credit = "" if result.credit in (None, result.reward) else f" credit={result.credit}"
        return [_line(_VERBS.get(result.outcome.name, "completed"), task, f"reward={result.reward}{credit}", seconds)]
    if result.outcome.name == "cancelled":
        return [_line("interrupt", task, "cancelled", seconds)]
    return [_line("invalid", task, result.outcome.name, seconds), *error_lines(event)]


def error_lines(event: Event) -> list[str]:
    """Why a trial is invalid, which the board has no room for."""
    detail = _detail(event.result)
    return [_line("error", event.cell.task.name, detail)] if detail else []


def _detail(result: Result | None) -> str:
    if result is None or result.scored or result.outcome.name == "cancelled":
        return ""
    return (result.outcome.detail or "").strip()


def _line(verb: str, *parts: str) -> str:
    return "  ".join([verb.rjust(12), *(one_line(part) for part in parts if part)])


# Keeps a few changing lines below the cursor, which stays where ordinary output left it.
#
# So no line is ever counted backwards, which a resize would spoil, and a run that is killed leaves no mode to undo.

_DOWN = "\x1bD"  # Keeps the column, and scrolls at the bottom.
_ENTER = "\x1b7\x1b[?25l\x1b[?7l"  # Remember the cursor, hide it, do not wrap.
_LEAVE = "\x1b[?7h\x1b8\x1b[?25h"
_CLEAR_LINE = "\x1b[K"
_CLEAR_BELOW = "\x1b[J"


def interactive(terminal: bool, environment: Mapping[str, str]) -> bool:
    """The gem's rule for the live board."""
    refused = any(
        environment.get(name) == value for name, value in (("NONINTERACTIVE", "1"), ("CI", "true"), ("TERM", "dumb"))
    )
    return terminal and (environment.get("FORCE_INTERACTIVE") == "1" or not refused)


class Screen:
    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._lock = threading.RLock()
        self._shown: Sequence[str] = ()
        self._open_line = ""

    def size(self) -> tuple[int, int]:
        """The columns and lines that the board may use."""
        columns = lines = 0
        with suppress(OSError, ValueError):
            columns, lines = os.get_terminal_size(self._terminal.fileno())
        return (columns or 80) - 1, (lines or 24) - 2

    def draw(self, lines: Sequence[str]) -> None:
        with self._lock:
            if not lines:
                self.clear()
            elif lines != self._shown:
                self._shown = lines
                room = f"{_DOWN * len(lines)}\x1b[{len(lines)}A"
                body = "".join(f"\r\n{_CLEAR_LINE}{line}" for line in lines)
                self._send(f"{room}{_ENTER}{_CLEAR_LINE}{body}{_CLEAR_BELOW}{_LEAVE}")

    def clear(self) -> None:
        with self._lock:
            if self._shown:
                self._send(_CLEAR_BELOW)
            self._shown = ()

    def say(self, lines: Sequence[str]) -> None:
        """Lines that stay. They go above a line that pytest has begun."""
        with self._lock:
            if lines:
                self._shown = ()
                self._send(f"\r{_CLEAR_BELOW}" + "".join(f"{line}\n" for line in lines) + self._open_line)

    def pass_on(self, text: str, file: TextIO) -> int:
        """Write to another file on this terminal."""
        with self._lock:
            self.clear()
            self._open_line = (self._open_line + text).rpartition("\n")[2].rpartition("\r")[2]
            written = file.write(text)
            file.flush()
            return written

    def _send(self, text: str) -> None:
        # A terminal that has gone must not end the run.
        with suppress(OSError, ValueError):
            self._terminal.write(text)
            self._terminal.flush()


class SharedFile:
    """Stands in for pytest's output, so that the board steps aside for each write."""

    def __init__(self, file: TextIO, screen: Screen) -> None:
        self._file = file
        self._screen = screen

    def write(self, text: str) -> int:
        return self._screen.pass_on(text, self._file)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


# Chooses the progress display, and keeps it current while the trials run.

_REDRAW_SECONDS = 0.1


class Progress:
    """A board on a terminal. With `plain_lines` the last board stays, or else each event gets a line."""

    def __init__(self, config: pytest.Config, run: Run, *, plain_lines: bool) -> None:
        self._plain_lines = plain_lines
        self._config = config
        self._run = run
        self._plan = run.plan
        self._lock = threading.RLock()
        self._watch: Watch | None = None
        self._output: TextIO
        self._screen: Screen | None = None
        self._picture: Picture | None = None

    # Outermost, so that it still sees the trials that the controller settles at the end.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        live = interactive(_is_terminal(sys.stderr), os.environ)
        # What pytest sends down a pipe, say to tee, may reach the terminal at any moment.
        is_parallel = self._plan.at_once > 1 or self._config.pluginmanager.has_plugin("dsession")
        beside_pytest = is_parallel and _is_terminal(sys.stdout)
        if not self._plain_lines and not (live and beside_pytest):
            return (yield)
        with ExitStack() as resources:
            self._output = _uncaptured(sys.stderr if live else sys.stdout, resources)
            if live:
                resources.enter_context(self._board())
            resources.enter_context(self._watching())
            return (yield)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        with self._lock:
            if self._watch and (cell := self._plan.cells.get(nodeid)):
                self._watch.begin(cell)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        with self._lock:
            if self._watch and (cell := self._plan.cells.get(nodeid)):
                self._tell(self._watch.end(cell))

    @contextmanager
    def _board(self) -> Iterator[None]:
        screen = self._screen = Screen(self._output)
        with ExitStack() as resources:
            resources.callback(setattr, self._run, "show", self._run.show)
            self._run.show = lambda line: screen.say([line])
            reporter = self._config.pluginmanager.get_plugin("terminalreporter")
            if reporter and _is_terminal(file := reporter._tw._file):
                reporter._tw._file = SharedFile(file, screen)
                resources.callback(setattr, reporter._tw, "_file", file)
            try:
                yield
            finally:
                screen.clear()
                if self._plain_lines and self._picture:
                    screen.say(self._picture.lines(*screen.size()))

    @contextmanager
    def _watching(self) -> Iterator[None]:
        watch = self._watch = Watch(self._run)
        finished = threading.Event()

        def keep_current() -> None:
            while not finished.wait(_REDRAW_SECONDS):
                self._update(watch)

        thread = threading.Thread(target=keep_current, name="lemans-board", daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            watch.count_late_spend()
            self._update(watch)
            self._watch = None

    def _update(self, watch: Watch) -> None:
        with self._lock:
            self._tell(watch.look())
            if not self._screen:
                return
            if not self._picture and self._run.selected:
                from pytest_lemans.session.board_picture import Picture

                colour = not os.environ.get("NO_COLOR") and getattr(self._config.option, "color", None) != "no"
                unicode = self._output.encoding.lower().startswith("utf")
                self._picture = Picture(self._run.selected, watch, colour=colour, unicode=unicode)
            if self._picture:
                self._screen.draw(self._picture.lines(*self._screen.size()))

    def _tell(self, events: Sequence[Event]) -> None:
        if self._screen:
            self._screen.say([line for event in events for line in error_lines(event)])
            return
        # A reader that has gone, such as head, must not end the run.
        with suppress(OSError, ValueError):
            for event in events:
                print(
                    *event_lines(event, self._plan.options.attempts, self._plan.design),
                    sep="\n",
                    file=self._output,
                    flush=True,
                )


def _is_terminal(file: TextIO | None) -> bool:
    return bool(file and not file.closed and file.isatty())


def _uncaptured(file: TextIO, resources: ExitStack) -> TextIO:
    """A copy that pytest leaves alone when it captures a trial's output."""
    try:
        file.flush()
        copy = open(os.dup(file.fileno()), "w", encoding=file.encoding, errors="replace")  # noqa: SIM115
    except (OSError, ValueError):
        return file
    resources.enter_context(_closing_quietly(copy))
    return copy


@contextmanager
def _closing_quietly(file: TextIO) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(OSError):
            file.close()
