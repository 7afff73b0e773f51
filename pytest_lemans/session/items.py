"""A task's place in pytest's tree, and the item that runs one trial."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pluggy
import pytest

from pytest_lemans.errors import ConfigError, LemansError, UnsupportedError
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.session.budget import NotLaunched
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.guard import SealedFolder
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.runner import Runner
from pytest_lemans.session.status import PASSING, Status


class InvalidTrial(LemansError):
    """IDEs show an `AssertionError` as a failure, and anything else as an error."""


class TaskFolder(SealedFolder):
    def __init__(self, *, cells: list[Cell], plan: Plan, runner: Runner, **node: Any) -> None:
        super().__init__(**node)
        self.cells = cells
        self.plan = plan
        self.runner = runner

    def collect(self) -> Iterable[pytest.Collector]:
        first = self.cells[0]
        yield Instruction.from_parent(self, path=self.path / first.task.instruction_file.name, nodeid=first.file_id)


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

    def runtest(self) -> None:
        self.status = self._run()
        self.user_properties.extend(self.status.properties)
        if self.status.is_error:
            raise InvalidTrial(self.status.text)
        if self.status.word not in PASSING:
            raise AssertionError(self.status.text)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: object = None) -> str:
        return str(excinfo.value)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def _run(self) -> Status:
        folder = self.parent.parent
        if breakage := folder.plan.journal.breakage(self.cell):
            return Status.broken(*breakage)
        try:
            return Status.of(folder.runner.run(self.cell))
        except (NotLaunched, UnsupportedError) as reason:
            raise pytest.skip.Exception(str(reason), _use_item_location=True) from None
        except ConfigError as error:
            tries = folder.plan.tries(self.cell)
            return Status.stopped(StoredTrial(tries[-1], tries[-1].load()) if tries else None, str(error))
        except Exception as error:
            return Status.lost(error)
