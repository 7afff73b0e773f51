"""Which trial directories each cell has used in this run. It is on disk, so that it outlives a worker."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.session.grid import Cell


@dataclass(frozen=True)
class Journal:
    folder: Path

    @classmethod
    def open(cls) -> Self:
        return cls(Path(tempfile.mkdtemp(prefix="lemans-run-")))

    def record(self, cell: Cell, directory: TrialDirectory) -> None:
        with open(self.folder / str(cell.number), "a") as file:
            file.write(json.dumps(str(directory.path)) + "\n")

    def tries(self, cell: Cell) -> list[TrialDirectory]:
        """Oldest first."""
        try:
            lines = (self.folder / str(cell.number)).read_text().splitlines()
        except FileNotFoundError:
            return []
        return [TrialDirectory(Path(json.loads(line))) for line in lines]

    def rule_out(self, cell: Cell, reason: str) -> None:
        """Workers have their plan before the controller has checked the tasks, so they learn of it here."""
        (self.folder / f"{cell.number}.unsupported").write_text(json.dumps(reason))

    def ruled_out(self, cell: Cell) -> str | None:
        try:
            return str(json.loads((self.folder / f"{cell.number}.unsupported").read_text()))
        except FileNotFoundError:
            return None

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
