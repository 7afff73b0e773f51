"""Cuts a grid among machines."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.bench.digests import short_digest
from pytest_lemans.bench.settings import settings_digest
from pytest_lemans.results.unfinished import shard_folder
from pytest_lemans.session.grid import Cell


@dataclass(frozen=True)
class Shard:
    number: int
    count: int
    grid: str
    """A digest of the whole grid, which all shards of one run share."""

    @classmethod
    def of(cls, number: int, count: int, grid: Sequence[Cell]) -> "Shard":
        cells = [
            [cell.name, cell.task.files_digest, settings_digest(cell.task, cell.model)]
            for cell in grid
            if cell.attempt == 1
        ]
        return cls(number, count, short_digest([json.dumps([len(grid), cells])]))

    def holds(self, cell: Cell) -> bool:
        """Dealt like cards, each round starting one further on, so that no shard gets just one model's trials."""
        return (cell.number + cell.number // self.count) % self.count == self.number - 1

    def folder(self, runs: Path) -> Path:
        return shard_folder(runs, self.number, self.count)
