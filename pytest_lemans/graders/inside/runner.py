"""Starts pytest so that only the task's tests can configure it."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import IO

import pytest

from .recorder import Recorder

_CONFIG_FILES = ("pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
# pytest imports these late, when a file of the same name in the workdir would be found first.
_LATE_IMPORTS = ("iniconfig", "packaging", "pygments")


def run(test_file: str, arguments: list[str], journal: IO[str]) -> None:
    tests = os.path.dirname(test_file)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    for name in _LATE_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    configs = [os.path.join(tests, name) for name in _CONFIG_FILES]
    config = next(filter(os.path.isfile, configs), os.devnull)
    options = ["-c", config, f"--rootdir={tests}", f"--confcutdir={tests}", "-p", "no:cacheprovider", "--tb=short"]
    recorder = Recorder(journal)
    recorder.record("ready")
    status = pytest.main([*options, *arguments, test_file], plugins=[recorder, _ImportableWorkdir()])
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        recorder.record("broken")


class _ImportableWorkdir:
    """Opens the workdir to imports once pytest's own plugins are loaded, and before the task's conftest.py is."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        # Isolated mode ignores PYTHONPATH, which an image may need to find the project.
        project = [os.environ["WORKDIR"], *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        installed = (index for index, path in enumerate(sys.path) if path.endswith(("site-packages", "dist-packages")))
        after_standard_library = next(installed, len(sys.path))
        sys.path[after_standard_library:after_standard_library] = project
