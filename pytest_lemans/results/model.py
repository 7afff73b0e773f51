"""The record of one trial: `result.json`."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT = 1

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
SCORED_OUTCOMES = frozenset({"completed", "agent_timeout", "step_limit_reached", "cost_ceiling_reached"})


class Record(BaseModel):
    """Keeps the keys it does not know, so that rewriting a result loses nothing."""

    model_config = ConfigDict(extra="allow")


class Outcome(Record):
    name: OutcomeName = "pending"
    detail: str | None = None

    @property
    def scored(self) -> bool:
        return self.name in SCORED_OUTCOMES


class CostSource(Record):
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
    """None means unknown, never free."""
    cost_source: CostSource | None = None


class Phase(Record):
    name: str
    started_at: datetime | None = None
    finished_at: datetime | None = None


class StepResult(Record):
    outcome: Outcome = Outcome()
    usage: Usage | None = None
    duration: float | None = None


class Revision(Record):
    commit: str | None = None
    dirty: bool | None = None


class Result(Record):
    format: int | None = None
    """Absent in the gem's results."""
    trial: str
    task: str
    agent: str
    model: str | None = None
    index: int | None = None
    profile_digest: str | None = None
    task_digest: str | None = None
    settings_digest: str | None = None
    revision: Revision | None = None
    lemans_version: str | None = None
    run_id: str | None = None
    backend: str | None = None
    isolation: str | None = None
    image_id: str | None = None
    settings: dict[str, Any] | None = None
    tags: list[str] = []
    metadata: dict[str, Any] = {}
    phases: list[Phase] = []
    steps: list[StepResult] | None = None
    total_steps: int | None = None
    reward: float | None = None
    credit: float | None = None
    features: dict[str, bool] | None = None
    grade_detail: str | None = None
    """Why the grade is what it is, where the checks do not say."""
    outcome: Outcome = Outcome()
    usage: Usage | None = None
    warnings: list[str] | None = None
    duration: float | None = None

    @property
    def scored(self) -> bool:
        return self.outcome.scored and self.reward is not None

    @property
    def solved(self) -> bool:
        return self.scored and (self.reward or 0) >= 1
