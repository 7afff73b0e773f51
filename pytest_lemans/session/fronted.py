"""The plugin that fits a pytest session to the `lemans` command, which speaks for it."""

import io
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TextIO

import pytest
from _pytest._io import TerminalWriter

from pytest_lemans.bench.task import Bench
from pytest_lemans.errors import LemansError
from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.session.board.plugin import attach
from pytest_lemans.session.controller import Controller
from pytest_lemans.session.dry_run import DryRun
from pytest_lemans.session.grid import CellSpec
from pytest_lemans.session.option_table import unprefixed
from pytest_lemans.text import tail


class Front:
    def __init__(
        self, cells: Callable[[Bench], list[CellSpec]] | None, *, quiet: bool = False, hidden: tuple[Path, ...] = ()
    ) -> None:
        """With `quiet`, there is no header, and no progress that stays on the screen."""
        self.cells = cells
        self.hidden = hidden
        self._quiet = quiet
        self.breakages: dict[int, str] = {}
        self.trials: dict[int, TrialDirectory] = {}
        """Each cell's last try, by the cell's place in the grid."""
        self.unsupported: dict[int, str] = {}
        """Why a cell was skipped, likewise."""
        self.leader: Controller | DryRun | None = None
        self.interrupted = False
        self.broken = False
        """Whether pytest met a fault outside any trial, which only `transcript` explains."""
        self.transcript = io.StringIO()

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[FRONT] = self

    def pytest_plugin_registered(self, plugin: object) -> None:
        if isinstance(plugin, pytest.TerminalReporter):
            # It stays registered, since xdist and other plugins count on it.
            plugin._tw = TerminalWriter(self.transcript)
        elif isinstance(plugin, Controller | DryRun):
            self.leader = plugin

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """After the controller has found what a resume reuses, and before xdist starts its workers."""
        assert self.leader
        for line in () if self._quiet else self.leader.pytest_report_header():
            is_warning = line.startswith(("lemans: warning: ", "lemans: and "))
            say([line if is_warning else line.removeprefix("lemans: ")], sys.stderr if is_warning else sys.stdout)
        if isinstance(self.leader, Controller):
            attach(session.config, self.leader, plain_lines=not self._quiet)
            plan = self.leader.plan
            del session.config.option.tx[max(1, len(plan.cells) - len(plan.reused)) :]

    def pytest_sessionfinish(self) -> None:
        """The journal does not outlive the session."""
        if isinstance(self.leader, Controller):
            plan = self.leader.plan
            self.trials = {cell.number: tries[-1] for cell in plan.cells.values() if (tries := plan.tries(cell))}
            self.unsupported = {cell.number: why for cell in plan.cells.values() if (why := plan.unsupported(cell))}
            broken = {cell.number: plan.journal.breakage(cell) for cell in plan.cells.values()}
            self.breakages = {number: f"the task is broken: {why[0]}" for number, why in broken.items() if why}

    def require_a_whole_run(self) -> None:
        if self.broken or not self.leader:
            raise LemansError(f"the run stopped early. pytest said:\n{tail(self.transcript.getvalue(), 4000)}")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.broken |= report.failed

    def pytest_internalerror(self) -> None:
        self.broken = True

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest and xdist stop a session with subclasses of their own.
        if excinfo.type is KeyboardInterrupt:
            self.interrupted = True
        else:
            self.broken = True


FRONT = pytest.StashKey[Front]()


def say(lines: Iterable[str], stream: TextIO) -> None:
    for line in lines:
        print(unprefixed(line), file=stream, flush=True)
