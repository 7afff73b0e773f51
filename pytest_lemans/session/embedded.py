"""A pytest session that a `lemans` command or the API starts."""

import io
import os
import stat
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import pytest
from _pytest._io import TerminalWriter
from _pytest.config import ConftestImportFailure

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.bench.locate import find_bench
from pytest_lemans.bench.task import Bench
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.reports.tables import print_report
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.sandboxes.protocol import Backend
from pytest_lemans.session.controller import EMBEDDING, Controller, Embedding
from pytest_lemans.session.experiment import EXIT_CODES
from pytest_lemans.session.extensions import builtin_agents, load_extension, merged
from pytest_lemans.session.options import absolute, unprefixed
from pytest_lemans.session.plan import CellSpec
from pytest_lemans.session.runner import Ending
from pytest_lemans.session.summary import DryRun, notes, report
from pytest_lemans.text import tail

# A session whose caller speaks for it.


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
    def status(self) -> int:
        if isinstance(self.leader, Controller) and self.leader.run.plan.design:
            finding = self.leader.outcome.finding
            return EXIT_CODES[finding.verdict if finding else "undecided"]
        return int(self.failed)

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


# Runs pytest for a `lemans` command: with the user's extensions, and without their pytest settings.


def run_and_report(
    bench: Path, arguments: Sequence[str], cells: Callable[[Bench], list[CellSpec]] | None = None
) -> EmbeddedSession:
    """Shows the header, the progress and the report. With `cells`, the grid is exactly those."""
    session = EmbeddedSession(Embedding(cells))
    try:
        run_pytest(bench, arguments, session)
    except ConfigError:
        # It may have come after trials that spent money, or left a sandbox.
        say(session.leader.closing_lines if isinstance(session.leader, Controller) else (), sys.stderr)
        raise
    if isinstance(leader := session.leader, Controller) and leader.outcome.finding:
        with suppress(BrokenPipeError):
            say(["", *report(leader.outcome), *leader.closing_lines], sys.stdout)
    elif isinstance(leader, Controller):
        outcome, runs, own = leader.outcome, leader.run.plan.options.runs_directory, []
        if not session.interrupted and print_report(runs) > len(outcome.rows) > 0:
            own = ["That is all of the runs directory. This run alone:"]
            own += [f"  {line}" for line in summary_lines(outcome.rows, outcome.unreadable, outcome.superseded)]
        say(own + notes(outcome) + leader.closing_lines, sys.stderr)
    elif leader:
        say(leader.lines, sys.stdout)
    session.require_a_whole_run()
    return session


def run_pytest(bench: Path, arguments: Sequence[str], plugin: object) -> int:
    root = find_bench(bench) or Path.cwd()
    ours = [
        # Given no path, pytest would load the conftest.py files of the current folder and its tests.
        os.devnull,
        f"--config-file={os.devnull}",
        f"--rootdir={root}",
        f"--confcutdir={_highest_own_folder(root)}",
        f"--lemans-bench={bench}",
        "--assert=plain",
        *("-p", "lemans", "-p", "xdist", "-p", "no:cacheprovider", "-p", "no:anyio"),
    ]
    addopts = os.environ.pop("PYTEST_ADDOPTS", None)
    try:
        return int(pytest.main([*ours, *arguments], plugins=[plugin, _OurErrors()]))
    finally:
        if addopts is not None:
            os.environ["PYTEST_ADDOPTS"] = addopts


def known_backends(required: Sequence[Path]) -> Mapping[str, type[Backend]]:
    """Those that a run in the current folder would know."""
    return known_parts(required)[1]


def known_parts(
    required: Sequence[Path], bench: Path | None = None
) -> tuple[Mapping[str, type[Agent]], Mapping[str, type[Backend]]]:
    """The agents and the backends, from one loading of the extensions."""
    agents: list[Mapping[str, Any]] = []
    backends: list[Mapping[str, Any]] = []

    class Asking:
        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config: pytest.Config) -> int:
            for file in required:
                load_extension(config.pluginmanager, absolute(Path.cwd(), str(file)))
            agents.extend(config.hook.pytest_lemans_agents())
            backends.extend(config.hook.pytest_lemans_backends())
            return 0

    run_pytest(bench or Path.cwd(), [], Asking())
    return merged(builtin_agents(), agents), merged(builtin_backends(), backends)


class _OurErrors:
    """pytest would print a usage error in its own way, and exit 4."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_parse(self) -> Generator[None, object, object]:
        with _as_config_error():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        with _as_config_error():
            return (yield)


@contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except pytest.UsageError as error:
        raise ConfigError(unprefixed("\n".join(map(str, error.args)))) from None
    except ConftestImportFailure as error:
        raise ConfigError(f"{error.path} failed to load: {type(error.cause).__name__}: {error.cause}") from None


def _highest_own_folder(folder: Path) -> Path:
    """A conftest.py is code, so none is taken from a folder where somebody else could have put it, such as /tmp."""
    for parent in folder.parents:
        status = parent.stat()
        if status.st_uid != os.getuid() or status.st_mode & stat.S_IWOTH:
            break
        folder = parent
    return folder
