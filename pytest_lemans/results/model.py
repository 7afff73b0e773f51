"""The record of one trial: `result.json`."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from pytest_lemans.results.files import as_utf8, half_up, in_utc, json_text, plain, timestamp, utf8_text

REFERENCE_AGENTS = ("oracle", "nop")
"""They prove a task and compete with nobody. They call no model, so they cost nothing and suit every variant."""


FORMAT = 2

OutcomeName = Literal[
    "completed",
    "agent_timeout",
    "step_limit_reached",
    "cost_ceiling_reached",
    "environment_error",
    "agent_error",
    "accounting_error",
    "verifier_error",
    "harness_crash",
    "pending",
    "cancelled",
]
_SCORED_OUTCOMES = frozenset({"completed", "agent_timeout", "step_limit_reached", "cost_ceiling_reached"})

_OLDER_NAMES = {"trial": "run", "revision": "bench", "duration": "duration_sec"}


def short_model(model: str | None) -> str:
    """`openrouter/z-ai/glm-5.2#max` gives `glm-5.2#max`."""
    return model.rstrip("/").rpartition("/")[2] if model else "(default)"


class Record(BaseModel):
    """Keeps the keys it does not know, so that rewriting a result loses nothing."""

    model_config = ConfigDict(defer_build=True, extra="allow", allow_inf_nan=False)
    stores_nulls: ClassVar[bool] = False

    def stored(self) -> dict[str, Any]:
        """The record as its file holds it: the fields in their order, then the unknown keys."""
        values = {name: getattr(self, name) for name in type(self).model_fields} | self._derived()
        known = {name: _stored(value) for name, value in values.items() if value is not None or self.stores_nulls}
        return known | {name: plain(value) for name, value in (self.model_extra or {}).items() if name not in known}

    def _derived(self) -> dict[str, Any]:
        """Keys that are worked out for other readers, and replace any stored value."""
        return {}


def _stored(value: Any) -> Any:
    if isinstance(value, Record):
        return value.stored()
    return [_stored(item) for item in value] if isinstance(value, list) else plain(value)


class Outcome(Record):
    name: OutcomeName = "pending"
    detail: str | None = None

    @property
    def scored(self) -> bool:
        return self.name in _SCORED_OUTCOMES

    def stored(self) -> dict[str, Any]:
        stored = super().stored()
        return {"name": stored.pop("name"), "scored": stored.pop("scored"), **stored}

    def _derived(self) -> dict[str, Any]:
        return {"scored": self.scored}


class CostSource(Record):
    stores_nulls = True

    name: str | None = None
    model: str | None = None
    priced_as: str | None = None
    registry: str | None = None


class Usage(Record):
    input_tokens: int | None = None
    """Cached tokens included."""
    output_tokens: int | None = None
    cached_tokens: int | None = None
    steps: int | None = None
    """Model turns."""
    cost_usd: float | None = None
    """The whole cost. None means that some of it is unknown, never that it was free."""
    known_cost_usd: float | None = None
    """Only where `cost_usd` is None: what the calls of known cost came to."""
    unknown_calls: int | None = None
    """Only where `cost_usd` is None: how many calls have no known cost, if they were counted."""
    cost_source: CostSource | None = None

    @property
    def known_cost(self) -> float:
        return self.cost_usd or self.known_cost_usd or 0.0

    @property
    def calls_of_unknown_cost(self) -> int:
        """Where nobody counted them, there was at least one."""
        return 0 if self.cost_usd is not None else self.unknown_calls or 1

    @classmethod
    def zero(cls) -> Self:
        return cls(input_tokens=0, output_tokens=0, cached_tokens=0, steps=0, cost_usd=0.0)

    @classmethod
    def total(cls, usages: Iterable["Usage | None"]) -> Self | None:
        """The sum, with the latest cost source. A part of unknown cost never erases what is known."""
        parts = [usage for usage in usages if usage is not None]
        if not parts:
            return None
        known = math.fsum(part.known_cost for part in parts)
        unknown = sum(part.calls_of_unknown_cost for part in parts)
        return cls(
            input_tokens=_sum_known(part.input_tokens for part in parts),
            output_tokens=_sum_known(part.output_tokens for part in parts),
            cached_tokens=_sum_known(part.cached_tokens for part in parts),
            steps=_sum_known(part.steps for part in parts),
            cost_usd=None if unknown else known,
            known_cost_usd=known if unknown else None,
            unknown_calls=unknown or None,
            cost_source=next((part.cost_source for part in reversed(parts) if part.cost_source), None),
        )


def _sum_known(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


class Phase(Record):
    name: str
    started_at: datetime | None = None
    finished_at: datetime | None = None


class RestartSource(Record):
    trial: str | None = None
    step: int | None = None
    mode: str | None = None


class StepResult(Record):
    outcome: Outcome = Outcome()
    usage: Usage | None = None
    duration: float | None = None
    reward: float | None = None
    """Only where the steps' grades make up the trial's."""
    rewards: dict[str, float] | None = None


class Revision(Record):
    stores_nulls = True

    commit: str | None = None
    dirty: bool | None = None


class PreviousGrade(Record):
    """A grade that a regrade or an invalidation replaced."""

    reward: float | None = None
    rewards: dict[str, float] | None = None
    credit: float | None = None
    features: dict[str, bool] | None = None
    grade_detail: str | None = None
    outcome: Outcome = Outcome()
    profile_digest: str | None = None
    task_digest: str | None = None
    settings_digest: str | None = None
    replaced_at: datetime | None = None
    reason: str | None = None
    invalidated: bool | None = None


class Result(Record):
    format: int | None = None
    """Absent in the gem's results."""
    trial: str
    task: str
    agent: str
    model: str | None = None
    variant: str | None = None
    index: int | None = None
    profile_digest: str | None = None
    task_digest: str | None = None
    files_digest: str | None = None
    """As `task_digest`, without the task's own bench file, whose meaning is in `settings`."""
    settings_digest: str | None = None
    instruction_digest: str | None = None
    revision: Revision | None = None
    restarted_from: RestartSource | None = None
    lemans_version: str | None = None
    run_id: str | None = None
    backend: str | None = None
    isolation: str | None = None
    in_place: str | None = None
    """Why a task that is `sealed` by its settings was graded in the agent's own sandbox."""
    held_back: list[str] | None = None
    """The first of the paths that the agent changed and a sealed grader did not get."""
    left_running: bool | None = None
    """Only for a sealed task's own solution: whether it, or the setup, left a process running."""
    image_id: str | None = None
    endpoint: str | None = None
    """The host that served the model, without its port."""
    granted: dict[str, float | Literal["not enforced"]] | None = None
    """The `cpus`, `memory` and `storage` that the sandbox really had, where `settings` say what was asked for."""
    memory_kills: int | None = None
    """How many processes were killed for want of memory."""
    refused_hosts: list[str] | None = None
    """The first of the hosts that the agent itself could not reach under its network policy."""
    incomplete_work: str | None = None
    """Why the stored patches are not all that the agent left, or not exact. Such a trial is never graded again."""
    settings: dict[str, Any] | None = None
    agent_notes: dict[str, str] | None = None
    """What the agent says of itself, such as its program's version."""
    provider_wait: float | None = None
    """Seconds lost to the provider's rate limits and failures, which `agent.timeout` does not count."""
    queue_wait: float | None = None
    """Seconds queued for the machine, which no limit counts, and `duration` leaves out."""
    tags: list[str] = []
    metadata: dict[str, Any] = {}
    phases: list[Phase] = []
    steps: list[StepResult] | None = None
    total_steps: int | None = None
    reward: float | None = Field(default=None, ge=0, le=1)
    rewards: dict[str, float] | None = None
    """Every number of a reward file that is the whole verdict."""
    credit: float | None = None
    features: dict[str, bool] | None = None
    grade_detail: str | None = None
    """Why the grade is what it is, where the checks do not say."""
    previous_grades: list[PreviousGrade] | None = None
    """Oldest first."""
    renewed_at: datetime | None = None
    """When a resume reused it though trials of another version had run since. Reports then show its version again."""
    outcome: Outcome = Outcome()
    usage: Usage | None = None
    inherited_usage: Usage | None = None
    """The part of a restart's `usage` that its source paid for."""
    warnings: list[str] | None = None
    audit_excuses: list[str] | None = None
    """Digests of what the task's own solution does that the audit would flag."""
    audit_rules: list[str] | None = None
    """For a solved trial: the rules that had a finding when it ended."""
    duration: float | None = None
    """Leave it unset, and the phases decide it."""

    @classmethod
    def from_json(cls, text: bytes | str) -> Self:
        """Read a result of any age. Raises ValueError for anything else."""
        data = text.encode(errors="replace") if isinstance(text, str) else text
        return cls._of_today(data) or cls._of_any_age(data)

    @classmethod
    def _of_today(cls, data: bytes) -> Self | None:
        """In one pass, which takes a third less. None for a file that needs more, be it only a good error message."""
        try:
            result = cls.model_validate_json(data)
        except ValidationError:
            return None
        if result.credit is None:
            result.credit = result.reward
        return result if (result.model_extra or {}).keys().isdisjoint(_OLDER_NAMES.values()) else None

    @classmethod
    def _of_any_age(cls, data: bytes) -> Self:
        decoded = utf8_text(as_utf8(data))
        try:
            stored = from_json(decoded)
        except ValueError as error:
            raise ValueError(f"it is not valid JSON ({error})") from error
        if not isinstance(stored, dict):
            raise ValueError("it is not a JSON object")
        return cls.model_validate(_modernised(stored))

    def as_row(self) -> dict[str, Any]:
        """Flat, for a data frame. An invalid trial has no `reward` and no `solved`, so means leave it out."""
        usage, scored = self.usage or Usage(), self.scored
        return {
            **{name: getattr(self, name) for name in ("trial", "task", "agent", "model", "variant")},
            "attempt": self.index,
            "outcome": self.outcome.name,
            "scored": scored,
            "solved": float(self.solved) if scored else None,
            "reward": self.reward if scored else None,
            "credit": self.credit if scored else None,
            "cost_usd": usage.cost_usd,
            "known_cost_usd": usage.known_cost,
            **{name: getattr(usage, name) for name in ("steps", "input_tokens", "output_tokens")},
            "duration": self.elapsed,
            "started_at": self.started_at,
        }

    def to_json(self) -> str:
        return json_text(self.stored())

    @property
    def scored(self) -> bool:
        return self.outcome.scored and self.reward is not None

    @property
    def invalidated(self) -> bool:
        return self.outcome.name == "cancelled" and bool(self.previous_grades and self.previous_grades[-1].invalidated)

    @property
    def solved(self) -> bool:
        return self.scored and (self.reward or 0) >= 1

    @property
    def started_at(self) -> datetime | None:
        time = self.phases[0].started_at if self.phases else None
        return time and in_utc(time)

    @property
    def finished_at(self) -> datetime | None:
        time = self.phases[-1].finished_at if self.phases else None
        return time and in_utc(time)

    @property
    def elapsed(self) -> float | None:
        """Seconds: the stored duration, else the span of the phases, less the time queued for the machine."""
        if self.duration is not None:
            return self.duration
        start, finish = self.started_at, self.finished_at
        if not start or not finish:
            return None
        return half_up(max((finish - start).total_seconds() - (self.queue_wait or 0), 0), 1)

    def _derived(self) -> dict[str, Any]:
        start, finish = self.started_at, self.finished_at
        started = {"started_at": start and timestamp(start, "seconds")}
        if self.outcome.name == "pending":
            # A duration stored between two phases would outlive the phases that follow.
            return started
        return {"duration": self.elapsed, **started, "finished_at": finish and timestamp(finish, "seconds")}


def _modernised(stored: dict[str, Any]) -> dict[str, Any]:
    """Today's keys for an older result. An older name stays only where it says something else."""
    for name, older_name in _OLDER_NAMES.items():
        if older_name in stored and stored.get(name) in (None, stored[older_name]):
            stored[name] = stored.pop(older_name)
    for name in ("tags", "metadata", "phases", "outcome"):
        if stored.get(name) is None:
            stored.pop(name, None)
    if stored.get("credit") is None:
        stored["credit"] = stored.get("reward")
    phases = stored.get("phases")
    if isinstance(phases, dict):
        stored["phases"] = [
            {"name": name, **times} if isinstance(times, dict) else times for name, times in phases.items()
        ]
    return stored
