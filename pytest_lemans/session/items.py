"""A task's place in pytest's tree, and the item that runs one trial."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pluggy
import pytest

from pytest_lemans.errors import LemansError
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.guard import SealedFolder
from pytest_lemans.session.runner import Runner, Skip
from pytest_lemans.session.status import PASSING, Status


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
        try:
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
