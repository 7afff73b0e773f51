"""A result, cut down to what reports show. Rows are small, so a report can hold every trial of a large store."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple, Self

from pytest_lemans.results.identity import Identity
from pytest_lemans.results.model import Result, Usage
from pytest_lemans.results.reference import REFERENCE_AGENTS

_NO_USAGE = Usage()

Place = tuple[str, str, str | None, str | None]
"""A task, an agent, a model and a variant."""


class Inheritance(NamedTuple):
    """The part of a restart's cost that its source paid."""

    source: str
    cost_usd: float
    all_of_source: bool = False
    """It also took over an unfinished step, whose cost only the source states."""


@dataclass(slots=True, kw_only=True)
class Row:
    trial: str
    task: str
    agent: str
    model: str | None
    variant: str | None = None
    outcome: str
    detail: str | None
    reward: float | None
    """None exactly when the trial is invalid, as is `credit`."""
    credit: float | None
    features: Mapping[str, bool] | None
    completed_steps: int | None
    """None for a task of one step."""
    total_steps: int | None
    cost_usd: float | None
    """None unless all of it is known."""
    known_cost_usd: float
    unknown_calls: int
    """Tells spend that nobody priced from a trial that ended before it could spend."""
    inheritance: Inheritance | None = None
    steps: int | None
    """Model turns."""
    tokens: int | None
    duration: float | None
    started_at: datetime | None
    tags: tuple[str, ...]
    attempt: int | None
    identity: Identity
    regraded: float | None
    """When today's tests were last run on its stored work, as a timestamp."""
    renewed: float | None
    """When a resume last took it in place of a newer version, likewise."""
    restarted: bool = False
    """It is scored, and so is a restart of it, which counts in its place."""
    differs: tuple[str, ...] = ()
    """What differs in the newest trials of its task and entrant."""
    older: int = 0
    """Where all versions are shown: how many are newer than this one."""

    @classmethod
    def from_result(cls, result: Result) -> Self:
        usage = result.usage or _NO_USAGE
        scored = result.scored
        counted_tokens = usage.input_tokens is not None or usage.output_tokens is not None
        credit = result.reward if result.credit is None else result.credit
        return cls(
            trial=result.trial,
            task=result.task,
            agent=result.agent,
            model=result.model,
            variant=result.variant,
            outcome=sys.intern(result.outcome.name),
            detail=result.outcome.detail,
            reward=result.reward if scored else None,
            credit=credit if scored else None,
            features=result.features if scored else None,
            completed_steps=len(result.steps or ()) if result.steps is not None or result.total_steps else None,
            total_steps=result.total_steps,
            cost_usd=usage.cost_usd,
            known_cost_usd=usage.known_cost,
            unknown_calls=usage.calls_of_unknown_cost if usage.cost_usd is None and _may_have_spent(result) else 0,
            inheritance=_inheritance(result),
            steps=usage.steps,
            tokens=(usage.input_tokens or 0) + (usage.output_tokens or 0) if counted_tokens else None,
            duration=result.elapsed,
            started_at=result.started_at,
            tags=tuple(result.tags),
            attempt=result.index,
            identity=Identity.of(result),
            regraded=_regraded(result) if result.previous_grades else None,
            renewed=result.renewed_at.timestamp() if result.renewed_at else None,
        )

    @property
    def place(self) -> Place:
        return self.task, self.agent, self.model, self.variant

    @property
    def left_out(self) -> bool:
        """Of every figure but the spend, for a newer version."""
        return bool(self.differs) and not self.older

    @property
    def start(self) -> float:
        return self.started_at.timestamp() if self.started_at else 0

    @property
    def scored(self) -> bool:
        return self.reward is not None

    @property
    def grade(self) -> str:
        if self.scored:
            return "solved" if self.solved else "unsolved"
        return "pending" if self.outcome == "pending" else "invalid"

    @property
    def solved(self) -> bool:
        return self.reward is not None and self.reward >= 1


def _regraded(result: Result) -> float | None:
    digests = result.task_digest, result.settings_digest
    others = (old for old in result.previous_grades or () if (old.task_digest, old.settings_digest) != digests)
    return max((old.replaced_at.timestamp() for old in others if old.replaced_at), default=None)


def _may_have_spent(result: Result) -> bool:
    if result.agent in REFERENCE_AGENTS:
        return False
    if result.usage is not None or result.outcome.scored or result.outcome.name == "accounting_error":
        return True
    # The gem, whose results have no format, drops the usage of a trial that fails.
    return result.format is None and any(phase.name.startswith("agent") for phase in result.phases)


def _inheritance(result: Result) -> Inheritance | None:
    origin = result.restarted_from
    if origin is None or origin.trial is None:
        return None
    if result.inherited_usage is not None:
        return Inheritance(origin.trial, result.inherited_usage.known_cost)
    # The gem does not state it. It copies the steps before the one it starts at, and that one too to reverify it.
    copied: list[Usage | None]
    if result.steps:
        count = (origin.step or 1) - (origin.mode != "reverify")
        copied = [step.usage for step in result.steps[:count]]
    else:
        copied = [result.usage] if origin.mode == "reverify" else []
    cost = math.fsum(usage.known_cost for usage in copied if usage)
    return Inheritance(origin.trial, cost, all_of_source=origin.mode == "recover")


def in_default_order(rows: Iterable[Row]) -> list[Row]:
    """By task, start time and id. A trial without a start time comes last in its task."""
    return sorted(rows, key=lambda row: (row.task, row.started_at is None, row.started_at, row.trial))


def with_total_steps(rows: Iterable[Row]) -> list[Row]:
    """Older multistep results lack their total. Another trial of the task gives it, by stating it or by solving."""
    rows = list(rows)
    totals = {row.task: row.completed_steps for row in rows if row.solved and row.completed_steps}
    totals |= {row.task: row.total_steps for row in rows if row.total_steps}
    return [
        replace(row, total_steps=totals.get(row.task))
        if row.completed_steps is not None and not row.total_steps
        else row
        for row in rows
    ]


def common_features(rows: Iterable[Row]) -> list[str]:
    """The names that every task with features has, sorted."""
    by_task: dict[str, set[str]] = {}
    for row in rows:
        if row.features:
            by_task.setdefault(row.task, set()).update(row.features)
    return sorted(set.intersection(*by_task.values())) if by_task else []


def has_partial_credit(rows: Iterable[Row]) -> bool:
    """Credit is worth showing only where it says more than the reward."""
    return any(row.credit != row.reward for row in rows)
