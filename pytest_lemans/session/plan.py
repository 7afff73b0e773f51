"""What a run is to do. The controller makes it and hands each worker a copy, so that all agree."""

from dataclasses import dataclass, field
from pathlib import Path

from pytest_lemans.bench.task import Bench
from pytest_lemans.results.model import Result, Revision
from pytest_lemans.results.store import Store, TrialDirectory
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.journal import Journal
from pytest_lemans.session.options import Options
from pytest_lemans.session.resume import Resumption, find_stored
from pytest_lemans.session.shards import Shard


@dataclass
class Plan:
    run_id: str
    bench: Bench
    options: Options
    cells: dict[str, Cell]
    """By node id. pytest's own selection, such as -k, narrows them further."""
    journal: Journal
    revision: Revision | None = None
    reused: dict[str, TrialDirectory] = field(default_factory=dict)
    """The scored trials that a resume found, by node id."""
    gateway_address: str | None = None
    shuffled: bool = False
    """Whether the scheduler hands trials out in a random order."""
    shard: Shard | None = None
    elsewhere: tuple[Cell, ...] = ()
    """The cells of the other shards."""
    hidden: tuple[Path, ...] = ()

    def resume(self) -> Resumption:
        """Stored trials are assigned over the whole grid, so that no two shards count the same one."""
        if not self.options.resume:
            return Resumption()
        grid = sorted([*self.cells.values(), *self.elsewhere], key=lambda cell: cell.number)
        found = find_stored(Store(self.options.runs_directory), grid)
        self.reused = {nodeid: directory for nodeid, directory in found.scored.items() if nodeid in self.cells}
        return found

    def tries(self, cell: Cell) -> list[TrialDirectory]:
        """The last one is the cell's result."""
        return [self.reused[cell.nodeid]] if cell.nodeid in self.reused else self.journal.tries(cell)

    def unsupported(self, cell: Cell) -> str | None:
        """Why the cell is skipped, if it is."""
        return None if cell.nodeid in self.reused else self.journal.ruled_out(cell)

    def wants_another_try(self, cell: Cell, last: Result) -> bool:
        return not last.scored and last.outcome.name != "cancelled" and len(self.tries(cell)) <= self.options.retries
