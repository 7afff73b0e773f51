"""The pytest entry point. It loads in every pytest run, so it imports only the standard library until asked."""

import gc
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from pytest_lemans import hookspecs
from pytest_lemans.errors import ConfigError
from pytest_lemans.session import arguments, guard, options


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    namespace = early_config.known_args_namespace
    given = namespace.file_or_dir
    namespace.file_or_dir = arguments.conftest_anchors(early_config)
    try:
        return (yield)
    finally:
        namespace.file_or_dir = given


def pytest_configure(config: pytest.Config) -> None:
    if config.option.help:
        return
    try:
        arguments.keep_out_of_sealed_folders(config)
        if request := arguments.requested_bench(config):
            with _quick_imports():
                from pytest_lemans.session.start import start

            start(config, request)
    except ConfigError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return guard.SealedFolder.at(path, parent) if guard.is_sealed(path) else None


@contextmanager
def _quick_imports() -> Iterator[None]:
    """Spares the harness's start-up two costs.

    pytest rewrites the asserts of a plugin's modules, and so compiles them anew wherever it cannot cache that.
    The garbage collector would scan all that was imported again and again, though none of it is ever freed.
    """
    rewriters = [finder for finder in sys.meta_path if type(finder).__name__ == "AssertionRewritingHook"]
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in rewriters]
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        sys.meta_path[:0] = rewriters
        gc.freeze()
        if collecting:
            gc.enable()
