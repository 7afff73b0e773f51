"""Runs pytest for a `lemans` command: with the user's extensions, and without their pytest settings."""

import os
import stat
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from _pytest.config import ConftestImportFailure

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.agents.registry import builtin_agents
from pytest_lemans.bench.locate import find_bench
from pytest_lemans.bench.task import Bench
from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.formats import print_report
from pytest_lemans.sandboxes.protocol import Backend
from pytest_lemans.sandboxes.registry import builtin_backends
from pytest_lemans.session.controller import Controller, Embedding
from pytest_lemans.session.display import notes
from pytest_lemans.session.extensions import load_extension, merged
from pytest_lemans.session.fronted import EmbeddedSession, say
from pytest_lemans.session.grid import CellSpec
from pytest_lemans.session.option_table import unprefixed
from pytest_lemans.session.options import absolute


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
    if isinstance(leader := session.leader, Controller):
        if not session.interrupted:
            print_report(leader.run.plan.options.runs_directory)
        say(notes(leader.outcome) + leader.closing_lines, sys.stderr)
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


def known_backends(required: Sequence[Path]) -> dict[str, type[Backend]]:
    """Those that a run in the current folder would know."""
    return known_parts(required)[1]


def known_parts(
    required: Sequence[Path], bench: Path | None = None
) -> tuple[dict[str, type[Agent]], dict[str, type[Backend]]]:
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
