"""Stored trials as the statistics need them, and which of them count as attempts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.selection import Filters, select
from pytest_lemans.reports.spend import known_spend
from pytest_lemans.reports.tally import Entrant, grouped, in_order
from pytest_lemans.reports.versions import lineages, versioned
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.results.store import StoredTrial, Unreadable


@dataclass(frozen=True, slots=True)
class Trial:
    row: Row
    directory: str

    @classmethod
    def of(cls, stored: StoredTrial) -> Self:
        return cls(Row.from_result(stored.result), str(stored.directory.path))

    @property
    def entrant(self) -> Entrant:
        return Entrant.of(self.row)


def is_reference(entrant: Entrant) -> bool:
    """The oracle and nop measure the bench, not a model."""
    return entrant.agent in REFERENCE_AGENTS


def read_trials(
    directories: Iterable[Path], filters: Filters, *, all_versions: bool = False
) -> tuple[list[Trial], list[Unreadable]]:
    """Those that are `left_out` are among them."""
    trials, unreadable = select(directories, filters, Trial.of)
    return with_versions(trials, all_versions=all_versions), unreadable


def with_versions(trials: Sequence[Trial], *, all_versions: bool) -> list[Trial]:
    rows = versioned([trial.row for trial in trials], all_versions=all_versions)
    return [trial if trial.row is row else Trial(row, trial.directory) for trial, row in zip(trials, rows, strict=True)]


@dataclass(frozen=True)
class Attempts:
    """One entrant's trials. A trial and its restarts share their work, so they are one attempt."""

    counted: list[Trial]
    replaced: list[Trial]
    left_out: list[Trial]
    cost_usd: float
    """The known spend of the counted and the replaced, each dollar once."""
    unknown_calls: int

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Self:
        left_out = [trial for trial in trials if trial.row.left_out]
        ranked = [[trials[position] for position in each] for each in lineages([trial.row for trial in trials])]
        trials = [trial for trial in trials if not trial.row.left_out]
        return cls(
            counted=[lineage[0] for lineage in ranked],
            replaced=[trial for lineage in ranked for trial in lineage[1:]],
            left_out=left_out,
            cost_usd=known_spend([trial.row for trial in trials]),
            unknown_calls=sum(trial.row.unknown_calls for trial in trials),
        )

    @property
    def rows(self) -> list[Row]:
        return [trial.row for trial in self.counted]

    @property
    def paid(self) -> list[Row]:
        """Every trial, since the spend of each counts."""
        return [trial.row for trial in (*self.counted, *self.replaced, *self.left_out)]

    def scored_by_task(self) -> dict[str, list[Row]]:
        return dict(sorted(grouped((row for row in self.rows if row.scored), lambda row: row.task).items()))


def by_entrant(trials: Iterable[Trial]) -> dict[Entrant, list[Trial]]:
    groups: dict[Entrant, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.entrant, []).append(trial)
    return {entrant: groups[entrant] for entrant in in_order(groups)}


def solve_rate(rows: Sequence[Row]) -> float:
    return sum(row.solved for row in rows) / len(rows)


def mean_credit(rows: Sequence[Row]) -> float:
    return min(max(sum(row.credit or 0 for row in rows) / len(rows), 0.0), 1.0)
