"""The plugin that collects and runs trials, in a worker and in a run without workers alike."""

from collections import defaultdict
from collections.abc import Generator
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from pytest_lemans.bench.task import Bench
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.guard import SealedFolder
from pytest_lemans.session.items import TaskFolder, Trial
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.runner import Runner
from pytest_lemans.session.status import terminal_status


class TrialCollection:
    def __init__(self, plan: Plan, runner: Runner, *, only_trials: bool) -> None:
        self._runner = runner
        self._only_trials = only_trials
        self._cells: dict[Path, list[Cell]] = defaultdict(list)
        resolved = cache(Path.resolve)
        for cell in plan.cells.values():
            self._cells[resolved(cell.task.directory)].append(cell)
        written = {task.directory for task in plan.bench.tasks}
        tasks = set(map(resolved, written))
        self._on_the_way = tasks | _above(tasks) | set(map(resolved, _above(written)))
        hosts = self._on_the_way | {plan.bench.directory.resolve()}
        self._sealed = tasks | (_sandbox_folders(plan.bench) - hosts)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        if not collection_path.is_dir():
            return self._only_trials or None
        if self._only_trials and collection_path.resolve() not in self._on_the_way:
            return True
        # A task may be called `build` or `dist`.
        unvisited = any(fnmatch(collection_path.name, pattern) for pattern in config.getini("norecursedirs"))
        return False if unvisited and collection_path.resolve() in self._on_the_way else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        real = path.resolve()
        if real in self._cells:
            return TaskFolder.at(path, parent, cells=self._cells[real], runner=self._runner)
        return SealedFolder.at(path, parent) if real in self._sealed else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Two arguments can lead to one trial, which is paid for once."""
        items[:] = {
            item.nodeid if isinstance(item, Trial) else index: item for index, item in enumerate(items)
        }.values()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if isinstance(item, Trial):
                item.drop_tags()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """Reports are held back until the trial ends: a crash after the first would leave a nameless JUnit case."""
        if not isinstance(item, Trial):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in runtestprotocol(item, log=False, nextitem=nextitem):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, Trial) and item.status and call.when == "call" and not hasattr(report, "wasxfail"):
            item.status.stamp(report)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return terminal_status(report)


def _above(folders: set[Path]) -> set[Path]:
    parents = {folder.parent for folder in folders}
    return parents.union(*(parent.parents for parent in parents))


def _sandbox_folders(bench: Bench) -> set[Path]:
    """The guard knows these by their usual names. Only the bench can tell where it keeps them instead."""
    folders = set()
    for task in bench.tasks:
        folders |= {file.source.parent for step in task.steps for file in step.tests}
        if task.environment.image and task.environment.image.dockerfile:
            folders.add(task.environment.image.dockerfile.parent)
    return {folder.resolve() for folder in folders}
