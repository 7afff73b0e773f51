"""What a run is to do: one trial for each task, model and attempt. Each worker gets a copy, so that all agree."""

from dataclasses import dataclass, field
from pathlib import Path

from pytest_lemans.bench.task import Bench
from pytest_lemans.gateway.purse import Purse
from pytest_lemans.results.model import Result, Revision
from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.options import Options
from pytest_lemans.session.shards import Shard


@dataclass
class Plan:
    run_id: str
    bench: Bench
    options: Options
    cells: dict[str, Cell]
    """By node id. pytest's own selection, such as -k, narrows them further."""
    scratch: Path
    """A temporary folder that lasts as long as the run."""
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
    """What no sandbox may see, besides the bench and the runs directory."""

    @property
    def purse(self) -> Purse | None:
        return None if self.options.max_cost is None else Purse(self.scratch / "purse.json", self.options.max_cost)

    def wants_another_try(self, last: Result, tries: int) -> bool:
        return not last.scored and last.outcome.name != "cancelled" and tries <= self.options.retries
