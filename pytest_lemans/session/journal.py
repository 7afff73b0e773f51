"""Which trial directories each cell has used in this run. It is on disk, so that it outlives a worker."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pytest_lemans.results.files import append_line
from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.results.temporary import discard_folder, make_folder
from pytest_lemans.session.grid import Cell


@dataclass(frozen=True)
class Journal:
    folder: Path

    @classmethod
    def open(cls) -> Self:
        return cls(make_folder("run"))

    def record(self, cell: Cell, directory: TrialDirectory) -> None:
        append_line(self.folder / str(cell.number), json.dumps(str(directory.path)) + "\n")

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

    def mark_broken(self, cell: Cell, reason: str, evidence: str) -> None:
        (self.folder / f"{cell.number}.broken").write_text(json.dumps([reason, evidence]))

    def breakage(self, cell: Cell) -> tuple[str, str] | None:
        """Why the cell's task failed its proof, and the evidence."""
        try:
            reason, evidence = json.loads((self.folder / f"{cell.number}.broken").read_text())
        except FileNotFoundError:
            return None
        return reason, evidence

    def discard(self) -> None:
        discard_folder(self.folder)
