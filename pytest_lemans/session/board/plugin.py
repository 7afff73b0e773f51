"""Chooses the progress display, and keeps it current while the trials run."""

import os
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

import pytest

from pytest_lemans.session.board.lines import error_lines, event_lines
from pytest_lemans.session.board.screen import Screen, SharedFile, interactive
from pytest_lemans.session.board.watch import Event, Watch
from pytest_lemans.session.run import Run

if TYPE_CHECKING:
    from pytest_lemans.session.board.picture import Picture

_REDRAW_SECONDS = 0.1


class Progress:
    """A board on a terminal under `-n`. With `plain_lines` the last board stays, or else each event gets a line."""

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
        beside_pytest = self._config.pluginmanager.has_plugin("dsession") and _is_terminal(sys.stdout)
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
                from pytest_lemans.session.board.picture import Picture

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
                print(*event_lines(event, self._plan.options.attempts), sep="\n", file=self._output, flush=True)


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
