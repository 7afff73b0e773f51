"""The pytest entry point. It loads in every pytest run, so it imports only the standard library until asked."""

import gc
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from pytest_lemans import hookspecs
from pytest_lemans.bench.locate import fetched_home
from pytest_lemans.errors import ConfigError
from pytest_lemans.session import arguments, options


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest would rewrite the asserts of all our modules, and compile them in every run where it cannot cache that.
    marked: set[str] = getattr(pluginmanager.rewrite_hook, "_must_rewrite", set())
    marked -= {name for name in marked if name.partition(".")[0] in ("pytest_lemans", "miniswen")}
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    namespace = early_config.known_args_namespace
    if namespace.lemans_bench is not None or namespace.lemans_shard is not None:
        options.announce(early_config, namespace)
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
            with _loading():
                from pytest_lemans.session.collect import start

            start(config, request)
    except ConfigError as error:
        raise pytest.UsageError(str(error)) from None


@contextmanager
def _loading() -> Iterator[None]:
    """Modules last as long as the process. Searching them for garbage would slow its start, its trials and its exit."""
    if "pytest_lemans.session.collect" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return arguments.SealedFolder.at(path, parent) if fetched_home(path) or arguments.is_sealed(path) else None
