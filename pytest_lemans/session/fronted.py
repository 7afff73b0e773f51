"""A session whose caller speaks for it."""

import io
import sys
from collections.abc import Iterable
from typing import TextIO

import pytest
from _pytest._io import TerminalWriter

from pytest_lemans.errors import LemansError
from pytest_lemans.session.controller import EMBEDDING, Controller, Embedding
from pytest_lemans.session.dry_run import DryRun
from pytest_lemans.session.option_table import unprefixed
from pytest_lemans.session.runner import Ending
from pytest_lemans.text import tail


class EmbeddedSession:
    """The plugin through which the caller watches. pytest's own output is kept back."""

    def __init__(self, embedding: Embedding) -> None:
        self.leader: Controller | DryRun | None = None
        self.interrupted = False
        self._embedding = embedding
        self._faulty = False
        """Whether pytest met a fault outside any trial, which only the transcript explains."""
        self._transcript = io.StringIO()

    @property
    def failed(self) -> bool:
        """Low rewards are no failure, unless there is a gate."""
        if not isinstance(self.leader, Controller) or not self.leader.run.selected:
            return False
        outcome, chosen = self.leader.outcome, self.leader.run.plan.options
        if chosen.fail_under is not None:
            return not outcome.gate(chosen.fail_under, chosen.max_invalid)[0]
        return bool(outcome.missing or outcome.broken or outcome.invalid or not outcome.trials)

    def endings(self) -> dict[int, Ending]:
        """Each cell's last try, or why it has none, by the cell's place in the grid."""
        if not self.leader:
            return {}
        run = self.leader.run
        found = {cell.number: [*run.trials_of(cell), run.untried.get(cell.nodeid)] for cell in run.selected}
        return {number: ending for number, each in found.items() for ending in each if ending}

    def require_a_whole_run(self) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        if self._faulty or not self.leader:
            raise LemansError(f"the run stopped early. pytest said:\n{tail(self._transcript.getvalue(), 4000)}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[EMBEDDING] = self._embedding

    def pytest_plugin_registered(self, plugin: object) -> None:
        if isinstance(plugin, pytest.TerminalReporter):
            # It stays registered, since xdist and other plugins count on it.
            plugin._tw = TerminalWriter(self._transcript)
        elif isinstance(plugin, Controller | DryRun):
            self.leader = plugin

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """After the controller has found what a resume reuses, and before xdist starts its workers."""
        assert self.leader
        for line in () if self._embedding.quiet else self.leader.pytest_report_header():
            is_warning = line.startswith(("lemans: warning: ", "lemans: and "))
            say([line if is_warning else line.removeprefix("lemans: ")], sys.stderr if is_warning else sys.stdout)
        plan = self.leader.run.plan
        del session.config.option.tx[max(1, len(plan.cells) - len(plan.reused)) :]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._faulty |= report.failed

    def pytest_internalerror(self) -> None:
        self._faulty = True

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest and xdist stop a session with subclasses of their own.
        if excinfo.type is KeyboardInterrupt:
            self.interrupted = True
        else:
            self._faulty = True


def say(lines: Iterable[str], stream: TextIO) -> None:
    for line in lines:
        print(unprefixed(line), file=stream, flush=True)
