"""Starts pytest so that only the task's tests and plugins can configure it."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import IO, Iterator

import pytest

from .imports import open_workdir
from .paths import within
from .plugins import plugin_options
from .recorder import Recorder

_CONFIG_FILES = ("pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


def run(test_file: str, arguments: list[str], journal: IO[str], confining: bool) -> None:
    tests = os.path.dirname(test_file)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    configs = [os.path.join(tests, name) for name in _CONFIG_FILES]
    config = next(filter(os.path.isfile, configs), os.devnull)
    options = ["-c", config, f"--rootdir={tests}", f"--confcutdir={tests}", "-p", "no:cacheprovider", "--tb=short"]
    options += plugin_options([config, os.path.join(tests, "conftest.py"), test_file], arguments)
    recorder = Recorder(journal)
    plugins: list[object] = [recorder, _fixtures(recorder, confining)]
    if confining:
        _forget_workdir()
    else:
        plugins.append(_ImportableWorkdir())
    recorder.record("ready")
    status = pytest.main([*options, *arguments, test_file], plugins=plugins)
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        recorder.record("broken")


class _ImportableWorkdir:
    """Opens the workdir to imports once pytest's own plugins are loaded, and before the task's conftest.py is."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        open_workdir(os.environ["WORKDIR"])


def _fixtures(recorder: Recorder, confining: bool) -> ModuleType:
    """A plugin that is a module, since pytest is dropping session fixtures that are methods."""
    search_path = os.environ.get("PATH", os.defpath)

    def give_up(message: str) -> None:
        recorder.record("fault", message=message)
        pytest.exit(message)

    @pytest.fixture(scope="session")
    def submission() -> Iterator[object]:
        """Runs the agent's code in a confined process."""
        if not confining:
            give_up("the submission fixture was not seen in time. Name it as an argument of a test or fixture.")
        from .submission import Submission

        confined = Submission(search_path, give_up)
        yield confined
        confined._close()

    plugin = ModuleType("lemans_fixtures")
    vars(plugin)["submission"] = submission
    return plugin


def _forget_workdir() -> None:
    """Keeps the grader, and the programs it starts, from finding anything there by name."""
    workdir = os.environ["WORKDIR"]
    sys.path[:] = [path for path in sys.path if not within(path, workdir)]
    for name in ("PATH", "PYTHONPATH"):
        if name in os.environ:
            folders = os.environ[name].split(os.pathsep)
            os.environ[name] = os.pathsep.join(f for f in folders if os.path.isabs(f) and not within(f, workdir))
    os.environ["PYTHONSAFEPATH"] = "1"
