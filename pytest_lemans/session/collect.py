"""Collects a bench as pytest items."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

import pluggy
import pytest
from _pytest.runner import runtestprotocol

from pytest_lemans.bench.locate import fetched_home
from pytest_lemans.bench.task import Bench
from pytest_lemans.errors import LemansError
from pytest_lemans.graders.grader import grader_for, is_graded
from pytest_lemans.session import options
from pytest_lemans.session.arguments import BenchRequest, SealedFolder, aim_at
from pytest_lemans.session.extensions import load_extension
from pytest_lemans.session.flight import is_in_flight, outside_pytest
from pytest_lemans.session.plan import Cell, Plan
from pytest_lemans.session.runner import PASSING, Runner, Skip, Status, terminal_status
from pytest_lemans.session.workers import Interrupts, from_controller
from pytest_lemans.text import one_line

# A task's place in pytest's tree, and the item that runs one trial.


class InvalidTrial(LemansError):
    """IDEs show an `AssertionError` as a failure, and anything else as an error."""


class TaskFolder(SealedFolder):
    def __init__(self, *, cells: list[Cell], runner: Runner, **node: Any) -> None:
        super().__init__(**node)
        self.cells = cells
        self.runner = runner

    def collect(self) -> Iterable[pytest.Collector]:
        first = self.cells[0]
        yield Instruction.from_parent(self, path=self.path / first.task.instruction_file.name, nodeid=first.file_id)


class FetchedFolder(SealedFolder):
    """Leads to the tasks below it. pytest would import its conftest.py and its `__init__.py`."""

    def collect(self) -> Iterable[pytest.Collector]:
        hook = self.session.ihook
        for path in sorted(self.path.iterdir()):
            if path.is_dir() and not hook.pytest_ignore_collect(collection_path=path, config=self.config):
                yield hook.pytest_collect_directory(path=path, parent=self)


class Instruction(pytest.File):
    parent: TaskFolder

    def collect(self) -> Iterable[pytest.Item]:
        for cell in self.parent.cells:
            yield Trial.from_parent(self, name=cell.name, nodeid=cell.nodeid, cell=cell)


class Trial(pytest.Item):
    parent: Instruction

    def __init__(self, *, cell: Cell, **node: Any) -> None:
        super().__init__(**node)
        self.cell = cell
        self.status: Status | None = None
        # `pytest.mark` refuses some names that a tag may have.
        self._tags = [pytest.Mark(tag, (), {}, _ispytest=True) for tag in cell.task.tags]
        self.own_markers.extend(self._tags)

    @property
    def ihook(self) -> pluggy.HookRelay:
        """That of the folder above the task: pytest knows no conftest.py for a path it was kept out of."""
        above = self.parent.parent.parent
        assert above
        return above.ihook

    def drop_tags(self) -> None:
        """Tags are for selection. One called `skip` or `timeout` must not act as the marker of that name."""
        self.own_markers[:] = [mark for mark in self.own_markers if all(mark is not tag for tag in self._tags)]

    def setup(self) -> None:
        # Scanning a task's tests changes the warning filters, which is safe only inside pytest. The scan is kept.
        for step in self.cell.task.steps if is_in_flight() else ():
            with suppress(LemansError, OSError):
                if is_graded(self.cell.task, step):
                    grader_for(self.cell.task.during(step), step)

    def runtest(self) -> None:
        try:
            with outside_pytest():
                self.status = self.parent.parent.runner.run(self.cell)
        except Skip as reason:
            raise pytest.skip.Exception(str(reason), _use_item_location=True) from None
        self.user_properties.extend(self.status.properties)
        if self.status.is_error:
            raise InvalidTrial(self.status.text)
        if self.status.word not in PASSING:
            raise AssertionError(self.status.text)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: object = None) -> str:
        return str(excinfo.value)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


# The plugin that collects and runs trials, in a worker and in a run without workers alike.


class TrialCollection:
    def __init__(self, plan: Plan, runner: Runner, *, only_trials: bool) -> None:
        self._runner = runner
        self._only_trials = only_trials
        self._is_experiment = bool(plan.design)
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
        if fetched_home(path) and real in self._on_the_way:
            return FetchedFolder.at(path, parent)
        return SealedFolder.at(path, parent) if real in self._sealed else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Two arguments can lead to one trial, which is paid for once."""
        items[:] = {
            item.nodeid if isinstance(item, Trial) else index: item for index, item in enumerate(items)
        }.values()
        if self._is_experiment:
            items.sort(key=lambda item: item.cell.number if isinstance(item, Trial) else -1)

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

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool | None:
        """Off the main thread, pytest-timeout ends the process, and every other trial with it."""
        return is_in_flight() or None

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


# Sets a pytest session up to run a bench.


def start(config: pytest.Config, request: BenchRequest) -> None:
    resources = ExitStack()
    config.add_cleanup(resources.close)
    for file in options.required_files(config):
        load_extension(config.pluginmanager, file)
    handed_down = from_controller(config)
    interrupts = Interrupts(impatient=not handed_down)
    if handed_down:
        plan, link = handed_down
        runner = Runner(plan, config.hook, link)
    else:
        # Workers never load this, nor all that reads a bench or writes a summary.
        from pytest_lemans.session.controller import lead, make_plan

        if not (made := make_plan(config, request, resources)):
            return
        plan, runner = made, lead(config, made, interrupts, resources).runner

    aim_at(config, request, plan.bench.directory, [task.directory for task in plan.bench.tasks])
    for tag in sorted({tag for task in plan.bench.tasks for tag in task.tags}):
        config.addinivalue_line("markers", f"{one_line(tag)}: a tag of the bench's tasks")
    resources.enter_context(interrupts.handled())
    config.pluginmanager.register(TrialCollection(plan, runner, only_trials=request.by_flag))
