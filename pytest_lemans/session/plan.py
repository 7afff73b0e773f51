"""What a run is to do."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from pytest_lemans.bench.digests import settings_digest, short_digest
from pytest_lemans.bench.task import Bench, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.gateway.client import SharedBudget
from pytest_lemans.reports.rows import Place
from pytest_lemans.results.model import REFERENCE_AGENTS, Result, Revision, short_model
from pytest_lemans.results.store import TrialDirectory
from pytest_lemans.results.unfinished import shard_folder
from pytest_lemans.session.options import Options, node_path
from pytest_lemans.text import listed
from pytest_lemans.trial.restart import Restart

# The trials of a run: one for each task, model and attempt.

LARGEST_GRID = 1_000_000


@dataclass(frozen=True)
class Cell:
    """One pytest item. A retry or a resume gives it a further try, which replaces the one before."""

    number: int
    file_id: str
    name: str
    task: Task
    model: str | None
    attempt: int
    restart: Restart | None = None
    stands_for: Task | None = None

    @property
    def task_to_prove(self) -> Task | None:
        return self.task if self.is_paid else self.stands_for

    @property
    def nodeid(self) -> str:
        return f"{self.file_id}::{self.name}"

    @property
    def is_paid(self) -> bool:
        """An agent that calls no model of ours may call one of its own, and stored work was paid for once."""
        return self.task.agent.name not in REFERENCE_AGENTS

    @property
    def place(self) -> Place:
        return self.task.name, self.task.agent.name, self.model, self.task.variant


@dataclass(frozen=True)
class CellSpec:
    """A cell that a command asks for by itself. `label` tells it from the task's others."""

    task: Task
    model: str | None
    attempt: int
    label: str
    restart: Restart | None = None
    stands_for: Task | None = None
    """Where `task` has other work for a solution: the real one, whose proof says how it is graded."""


def cells_from(specs: Iterable[CellSpec], root: Path) -> list[Cell]:
    cells: list[Cell] = []
    uses: Counter[str] = Counter()
    for spec in specs:
        name = f"{spec.task.name}[{spec.label}-{spec.attempt}]"
        uses[name] += 1
        if uses[name] > 1:
            name = f"{name}{uses[name]}"
        file_id = node_path(spec.task.instruction_file, root)
        cells.append(
            Cell(len(cells), file_id, name, spec.task, spec.model, spec.attempt, spec.restart, spec.stands_for)
        )
    return cells


def cells_of(bench: Bench, options: Options, root: Path) -> list[Cell]:
    labels = [
        (variant, model, label)
        for variant, models in chosen_variants(bench, options.variants).items()
        for model, label in (_labels(models) or {None: ""}).items()
    ]
    tasks = chosen_tasks(bench, options.tasks, options.tags)
    if len(tasks) * len(labels) * options.attempts > LARGEST_GRID:
        raise ConfigError(
            f"tasks x models x attempts is {len(tasks):,} x {len(labels):,} x {options.attempts:,}, and a run holds at "
            f"most {LARGEST_GRID:,} trials; lower --lemans-attempts, or choose fewer tasks or models"
        )
    cells: list[Cell] = []
    for task in tasks:
        file_id = node_path(task.instruction_file, root)
        for variant, model, label in labels:
            varied = task.as_variant(variant)
            entrant = "+".join(filter(None, [label or varied.agent.name, variant]))
            for attempt in range(1, options.attempts + 1):
                cells.append(Cell(len(cells), file_id, f"{task.name}[{entrant}-{attempt}]", varied, model, attempt))
    return cells


def _labels(models: Sequence[str]) -> dict[str | None, str]:
    uses = Counter(short_model(model) for model in set(models))
    return {model: short_model(model) if uses[short_model(model)] == 1 else model for model in models}


def chosen_tasks(bench: Bench, names: Sequence[str], tags: Sequence[str]) -> list[Task]:
    names = [unicodedata.normalize("NFC", name) for name in names]
    _refuse_unknown("task", names, {name for task in bench.tasks for name in _names_of(task)}, bench)
    tasks = [
        task
        for task in bench.tasks
        if (not names or not _names_of(task).isdisjoint(names))
        # A broken task's tags may be what could not be read.
        and (not tags or not set(tags).isdisjoint(task.tags) or (task.broken and not task.tags))
    ]
    if not tasks:
        _refuse_unknown("tag", tags, {tag for task in bench.tasks for tag in task.tags}, bench)
        raise ConfigError(f"none of the tasks {listed(names)} has one of the tags {listed(tags)}")
    return tasks


def chosen_variants(bench: Bench, names: Sequence[str]) -> dict[str | None, tuple[str, ...]]:
    """Each with its models. None stands for a bench without variants."""
    if not bench.variants and all(task.agent.name in REFERENCE_AGENTS for task in bench.tasks):
        names = ()
    _refuse_unknown("variant", names, set(bench.variants), bench)
    chosen: dict[str | None, tuple[str, ...]] = {
        name: models for name, models in bench.variants.items() if not names or name in names
    }
    return chosen or {None: bench.models}


def _names_of(task: Task) -> set[str]:
    """A name that tasks share stands for all of them."""
    return {task.name, task.name.rpartition("@")[0] or task.name}


def _refuse_unknown(kind: str, wanted: Sequence[str], known: set[str], bench: Bench) -> None:
    for name in wanted:
        if name not in known:
            nearest = get_close_matches(name, known, n=1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Its {kind}s: {listed(known) or 'none'}"
            raise ConfigError(f"{bench.directory} has no {kind} {name!r}. {advice}")


# Cuts a grid among machines.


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


# The whole plan. Each worker gets a copy, so that all agree.


@dataclass(frozen=True)
class Design:
    """Of an experiment, whose cells are A's and then B's, pair after pair."""

    a: str
    b: str
    tasks: int
    is_same: bool
    """The base commit has the very agent of the work tree."""
    own_variant: str | None
    """What a plain run at the base commit calls A's variant."""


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
    at_once: int = 1
    """The most trials in flight, in all processes together."""
    shard: Shard | None = None
    elsewhere: tuple[Cell, ...] = ()
    """The cells of the other shards."""
    only_proofs: bool = False
    """Whether the run ends with the proofs. A task that holds then counts as skipped."""
    hidden: tuple[Path, ...] = ()
    """What no sandbox may see, besides the bench and the runs directory."""
    design: Design | None = None

    @property
    def shared_budget(self) -> SharedBudget | None:
        return (
            None
            if self.options.max_cost is None
            else SharedBudget(self.scratch / "shared_budget.json", self.options.max_cost)
        )

    def is_of_the_base(self, cell: Cell) -> bool:
        """Whether its agent is that of `--lemans-base`, whose trials earlier changes may have paid for."""
        return bool(self.options.base) and cell.number % 2 == 0

    def wants_another_try(self, last: Result, tries: int) -> bool:
        return not last.scored and last.outcome.name != "cancelled" and tries <= self.options.retries
