"""Runs pytest for a `lemans` command: with the user's extensions, and without their pytest settings."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pytest
from _pytest.config import ConftestImportFailure

from pytest_lemans.bench.locate import find_bench
from pytest_lemans.errors import ConfigError
from pytest_lemans.session.option_table import unprefixed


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
        *("-p", "lemans", "-p", "xdist", "-p", "no:cacheprovider"),
    ]
    addopts = os.environ.pop("PYTEST_ADDOPTS", None)
    try:
        return int(pytest.main([*ours, *arguments], plugins=[plugin]))
    finally:
        if addopts is not None:
            os.environ["PYTEST_ADDOPTS"] = addopts


@contextmanager
def errors_as_ours() -> Iterator[None]:
    """pytest would print these in its own way, and exit 4."""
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
