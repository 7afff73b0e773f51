"""The two sides of an experiment, and the order in which their pairs are drawn."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from pytest_lemans.bench.git import run_git
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Bench, Overrides, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.statistics.compare import named, spelling
from pytest_lemans.reports.summary import Entrant
from pytest_lemans.results.model import REFERENCE_AGENTS
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.session.options import Options
from pytest_lemans.session.plan import LARGEST_GRID, CellSpec, Design, chosen_tasks, chosen_variants
from pytest_lemans.text import listed, one_line
from pytest_lemans.trial.record import identity_of


class _Side(NamedTuple):
    name: str
    model: str | None
    tasks: dict[str, Task]


def draw_pairs(bench: Bench, overrides: Overrides, options: Options, scratch: Path) -> tuple[Design, list[CellSpec]]:
    """A's cell and then B's, pair after pair. Each round takes every task once, in an order that only names decide."""
    if not 2 <= options.max_trials <= LARGEST_GRID:
        raise ConfigError(f"--lemans-max-trials must be from 2 to {LARGEST_GRID:,}, not {options.max_trials}")
    if options.base:
        b = _only("the work tree", _sides(bench, options))
        a, own_variant = _at_base(bench, overrides, options, b, scratch / "base")
    else:
        a, b = (_side(name, bench, overrides, options) for name in options.ab)
        own_variant = None
        if (a.model, _entrant(a)) == (b.model, _entrant(b)):
            raise ConfigError(f"{a.name} and {b.name} are the same side; name two variants, models or agents")
    redactor = Redactor.from_environment()
    is_same = bool(options.base) and (a.model, _entrant(a).agent) == (b.model, _entrant(b).agent)
    is_same = is_same and not any(
        task.broken or identity_of(a.tasks[name], a.model, redactor).differences(identity_of(task, b.model, redactor))
        for name, task in b.tasks.items()
    )
    rounds = (
        (name, attempt)
        for attempt in count(1)
        for name in sorted(b.tasks, key=lambda name: hashlib.sha256(ascii((attempt, name)).encode()).digest())
    )
    cells = [
        CellSpec(side.tasks[name], side.model, attempt, label)
        for name, attempt in islice(rounds, 1 if is_same else options.max_trials // 2)
        for label, side in (("A", a), ("B", b))
    ]
    return Design(a.name, b.name, len(b.tasks), is_same, own_variant), cells


def _sides(bench: Bench, options: Options, names: Sequence[str] | None = None) -> list[_Side]:
    tasks = chosen_tasks(bench, options.tasks, options.tags) if names is None else bench.tasks
    return [
        _Side("", model, {task.name: task.as_variant(variant) for task in tasks if names is None or task.name in names})
        for variant, models in chosen_variants(bench, options.variants).items()
        for model in models or [None]
    ]


def _entrant(side: _Side) -> Entrant:
    task = next(iter(side.tasks.values()))
    return Entrant(task.agent.name, side.model, task.variant)


def _only(name: str, sides: list[_Side]) -> _Side:
    if len(sides) > 1:
        entrants = [_entrant(side) for side in sides]
        choices = listed(spelling(each, entrants) for each in entrants)
        raise ConfigError(
            f"{name} could be any of {choices}; choose one, if need be with --lemans-model or --lemans-variant"
        )
    return sides[0]._replace(name=name)


def _side(name: str, bench: Bench, overrides: Overrides, options: Options) -> _Side:
    """One of the bench's own, or else the bench with that model or agent."""
    sides = _sides(bench, options)
    if found := named(name, [_entrant(side) for side in sides]):
        return _only(name, [side for side in sides if _entrant(side) in found])
    for part in name.split("+"):
        if part in bench.variants:
            options = options._replace(variants=(part,))
        elif "/" in part:
            overrides = replace(overrides, models=(part,))
        elif part not in REFERENCE_AGENTS and bench.variants and not options.variants:
            raise ConfigError(
                f"{part!r} is no variant of {bench.directory}, which has {listed(bench.variants)}. "
                "A model is PROVIDER/NAME, and an agent beside variants is VARIANT+AGENT"
            )
        else:
            overrides = replace(overrides, agent=part)
    return _only(name, _sides(load_bench(bench.directory, overrides), options))


def _at_base(
    bench: Bench, overrides: Overrides, options: Options, head: _Side, folder: Path
) -> tuple[_Side, str | None]:
    """The work tree's tasks with the agent of that commit, and the variant that a plain run there would store.

    It gets a variant's name of its own, so that no report takes the two sides for one row.
    """
    revision = str(options.base)

    def git(*arguments: str) -> str:
        # An index of its own leaves the user's alone.
        ran = run_git(top, *arguments, variables={"GIT_INDEX_FILE": f"{folder}.index"})
        if ran.returncode:
            raise ConfigError(
                f"--lemans-base {revision}: {one_line(ran.stderr.decode(errors='replace'))}. "
                "Name a commit or a branch of the bench's repository (see `git branch -a`); "
                "a shallow clone must `git fetch` it first"
            )
        return os.fsdecode(ran.stdout).removesuffix("\n")

    top = bench.directory
    top = Path(git("rev-parse", "--show-toplevel"))
    git("read-tree", git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}"))
    git("checkout-index", "--all", f"--prefix={folder}/")
    there = folder / bench.directory.resolve().relative_to(top)
    if not there.is_dir():
        raise ConfigError(f"{revision} has no {there.relative_to(folder)}; commit the bench there first")
    for task in head.tasks.values():
        if task.directory.is_relative_to(bench.directory):
            place = there / task.directory.relative_to(bench.directory)
            if not os.path.lexists(place) and place.resolve().is_relative_to(folder.resolve()):
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(task.directory)
    try:
        old = _sides(load_bench(there, overrides), options, list(head.tasks))
        if lost := [name for name in head.tasks if name not in old[0].tasks or old[0].tasks[name].broken]:
            lost = [name for name in lost if not head.tasks[name].broken]
        if lost or not old[0].tasks:
            raise ConfigError(f"it has no agent for {listed(lost)}; leave those tasks out with --lemans-task")
        side = _only("its agent", old)
    except ConfigError as error:
        raise ConfigError(f"at {revision}: {str(error).replace(f'{folder}/', '')}") from error
    variant = _entrant(side).variant
    label = f"{variant}@base" if variant else "base"
    tasks = {
        name: replace(task, agent=side.tasks.get(name, task).agent, variant=label) for name, task in head.tasks.items()
    }
    return _Side(revision, side.model, tasks), variant
