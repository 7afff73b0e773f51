"""Assigns stored trials to the cells of a grid."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_lemans.bench.settings import settings_digest
from pytest_lemans.reports.rows import Row
from pytest_lemans.results.store import Store, StoredTrial, TrialDirectory, Unreadable
from pytest_lemans.session.grid import Cell

_Identity = tuple[str, str | None, str, str | None, str | None, str | None]


@dataclass
class Resumption:
    scored: dict[str, TrialDirectory] = field(default_factory=dict)
    """By node id."""
    invalid: dict[str, list[Row]] = field(default_factory=dict)
    """Each cell's earlier invalid tries, whose spend belongs to the grid."""
    unreadable: list[Unreadable] = field(default_factory=list)


def find_stored(store: Store, cells: Iterable[Cell]) -> Resumption:
    attempts: dict[_Identity, dict[int, Cell]] = defaultdict(dict)
    identity: _Identity
    for cell in cells:
        task = cell.task
        identity = (task.name, cell.model, task.agent.name, task.variant, task.profile_digest, task.task_digest)
        attempts[identity][cell.attempt] = cell

    resumption = Resumption()
    stored: dict[_Identity, list[StoredTrial]] = defaultdict(list)
    for found in store.scan():
        if isinstance(found, Unreadable):
            resumption.unreadable.append(found)
            continue
        result = found.result
        identity = (result.task, result.model, result.agent, result.variant, result.profile_digest, result.task_digest)
        if identity in attempts:
            stored[identity].append(found)

    for identity, trials in stored.items():
        _assign(trials, attempts[identity], resumption)
    return resumption


def _assign(trials: list[StoredTrial], attempts: dict[int, Cell], resumption: Resumption) -> None:
    """By index first, then the oldest into the gaps."""
    digest = settings_digest(attempts[1].task, attempts[1].model)
    gaps = dict(attempts)
    spare = []
    seen = set()
    for trial in sorted(trials, key=_start):
        result = trial.result
        # A trial that was copied within the store is still one trial.
        if result.settings_digest not in (None, digest) or result.trial in seen:
            continue
        seen.add(result.trial)
        if not result.scored:
            if cell := attempts.get(result.index or 1):
                resumption.invalid.setdefault(cell.nodeid, []).append(Row.from_result(result))
        elif result.index in gaps:
            resumption.scored[gaps.pop(result.index).nodeid] = trial.directory
        else:
            spare.append(trial)
    for cell, trial in zip(gaps.values(), spare, strict=False):
        resumption.scored[cell.nodeid] = trial.directory


def _start(trial: StoredTrial) -> float:
    return min((phase.started_at.timestamp() for phase in trial.result.phases if phase.started_at), default=0)
