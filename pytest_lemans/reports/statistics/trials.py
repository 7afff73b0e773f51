"""Stored trials as the statistics need them, and which of them count as attempts."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.selection import Filters, select
from pytest_lemans.reports.spend import known_spend
from pytest_lemans.reports.tally import Entrant, grouped
from pytest_lemans.results.model import Result
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.results.store import StoredTrial, Unreadable

# These are what makes one entrant another, so they differ by design.
_ENTRANT_SETTINGS = frozenset({"name", "model", "prices", "options", "files", "variant", "variants"})


@dataclass(frozen=True, slots=True)
class Trial:
    row: Row
    directory: str
    conditions: Mapping[str, str]
    """The digests and settings that should be the same for everyone who takes this task."""

    @property
    def source(self) -> str | None:
        """The trial that this one restarted."""
        return self.row.inheritance.source if self.row.inheritance else None

    @property
    def entrant(self) -> Entrant:
        return Entrant.of(self.row)


def is_reference(entrant: Entrant) -> bool:
    """The oracle and nop measure the bench, not a model."""
    return entrant.agent in REFERENCE_AGENTS


def read_trials(directories: Iterable[Path], filters: Filters) -> tuple[list[Trial], list[Unreadable]]:
    return select(directories, filters, TrialMaker().make)


class TrialMaker:
    """Many trials have the same conditions, which are worked out and held once."""

    def __init__(self) -> None:
        self._conditions: dict[object, dict[str, str]] = {}

    def make(self, stored: StoredTrial) -> Trial:
        result = stored.result
        key = result.task_digest, result.profile_digest, result.agent, repr(result.settings)
        if key not in self._conditions:
            self._conditions[key] = _conditions(result)
        return Trial(Row.from_result(result), str(stored.directory.path), self._conditions[key])


def _conditions(result: Result) -> dict[str, str]:
    named = {"task_digest": result.task_digest, "profile_digest": result.profile_digest}
    conditions = {name: digest for name, digest in named.items() if digest}
    for section, settings in (result.settings or {}).items():
        for key, value in settings.items() if isinstance(settings, dict) else ():
            if section != "agent" or not (key in _ENTRANT_SETTINGS or result.agent in REFERENCE_AGENTS):
                text = repr(value) if isinstance(value, str) else json.dumps(value, sort_keys=True)
                conditions[sys.intern(f"{section}.{key}")] = text
    return conditions


@dataclass(frozen=True)
class Attempts:
    """One entrant's trials. A trial and its restarts share their work, so they are one attempt."""

    counted: list[Trial]
    replaced: list[Trial]
    cost_usd: float
    """The priced spend of both, each dollar once."""
    unknown_costs: int

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Self:
        by_id = {trial.row.trial: trial for trial in trials}
        lineages: dict[str, list[tuple[tuple[bool, int, float, str], Trial]]] = {}
        for trial in trials:
            ancestry = _ancestry(trial, by_id)
            started = trial.row.started_at.timestamp() if trial.row.started_at else 0
            rank = trial.row.scored, len(ancestry), started, trial.row.trial
            lineages.setdefault(ancestry[-1], []).append((rank, trial))
        ranked = [sorted(lineage, key=lambda pair: pair[0], reverse=True) for lineage in lineages.values()]
        return cls(
            counted=[lineage[0][1] for lineage in ranked],
            replaced=[trial for lineage in ranked for _, trial in lineage[1:]],
            cost_usd=known_spend([trial.row for trial in trials]),
            unknown_costs=sum(trial.row.cost_unknown for trial in trials),
        )

    @property
    def rows(self) -> list[Row]:
        return [trial.row for trial in self.counted]

    def scored_by_task(self) -> dict[str, list[Row]]:
        return dict(sorted(grouped((row for row in self.rows if row.scored), lambda row: row.task).items()))


def _ancestry(trial: Trial, by_id: Mapping[str, Trial]) -> list[str]:
    ids, source = [trial.row.trial], trial.source
    while source and source not in ids:
        ids.append(source)
        source = by_id[source].source if source in by_id else None
    return ids


def by_entrant(trials: Iterable[Trial]) -> dict[Entrant, list[Trial]]:
    groups: dict[Entrant, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.entrant, []).append(trial)
    return dict(sorted(groups.items(), key=lambda group: [part or "" for part in group[0]]))


def solve_rate(rows: Sequence[Row]) -> float:
    return sum(row.solved for row in rows) / len(rows)


def mean_credit(rows: Sequence[Row]) -> float:
    return min(max(sum(row.credit or 0 for row in rows) / len(rows), 0.0), 1.0)
