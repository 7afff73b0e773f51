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
    """A trial that is not scored is invalid. It has no reward and is in no rate, but its spend counts.

    - `completed`: scored. The agent stopped by itself, whether or not it solved the task.
    - `agent_timeout`, `step_limit_reached`, `cost_ceiling_reached`: scored. The agent met a limit, and its work so far
      was graded.
    - `environment_error`: the sandbox or its setup failed.
    - `agent_error`: the provider, the gateway or the sandbox failed while the agent ran.
    - `accounting_error`: spend could not be priced.
    - `verifier_error`: the grader gave no verdict.
    - `harness_crash`: a fault in the harness, or its process died.
    - `cancelled`: the run was interrupted, or the trial was invalidated.
    - `pending`: still running, or killed outright. Its spend is in `spend.jsonl`.
    """

    name: OutcomeName = "pending"
    """How it ended."""
    detail: str | None = None
    """The cause in words, such as the provider's own."""

    @property
    def scored(self) -> bool:
        return self.name in _SCORED_OUTCOMES

    def stored(self) -> dict[str, Any]:
        stored = super().stored()
        return {"name": stored.pop("name"), "scored": stored.pop("scored"), **stored}

    def _derived(self) -> dict[str, Any]:
        """- `scored`: whether that ending gives a grade."""
        return {"scored": self.scored}


class CostSource(Record):
    stores_nulls = True

    name: str | None = None
    """The first that applies of `provider_reported` (the reply states it), `agent_prices`, `local_provider` (0, for
    `ollama/`, `ollama_chat/`, `lm_studio/` and `llamafile/`) and `model_registry` (litellm's list). With a subscription
    login, `claude_code` or `codex_estimate`.
    """
    model: str | None = None
    """The model that was called."""
    priced_as: str | None = None
    """The name under which its price was found."""
    registry: str | None = None
    """The price list that was used."""


class Usage(Record):
    """Tokens and dollars."""

    input_tokens: int | None = None
    """Tokens sent, cached ones included."""
    output_tokens: int | None = None
    """Tokens received, reasoning included."""
    cached_tokens: int | None = None
    """Those of the input that were read from the provider's cache."""
    steps: int | None = None
    """Model turns."""
    cost_usd: float | None = None
    """The whole cost. Without a value, some of it is unknown; that never means free."""
    known_cost_usd: float | None = None
    """Only without `cost_usd`: what the calls of known cost came to."""
    unknown_calls: int | None = None
    """Only without `cost_usd`: how many calls have no known cost, if they were counted."""
    cost_source: CostSource | None = None
    """Where the price came from."""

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
    """`environment_setup`, `agent` or `verifier`. In a multistep task also `agent.N` and `verifier.N`."""
    started_at: datetime | None = None
    """In UTC, with microseconds."""
    finished_at: datetime | None = None
    """Likewise."""


class RestartSource(Record):
    trial: str | None = None
    """The id of the trial that was continued."""
    step: int | None = None
    """The step at which this one took over."""
    mode: str | None = None
    """`recover` or `reverify`, unless it was a plain restart."""


class StepResult(Record):
    outcome: Outcome = Outcome()
    """How the step ended."""
    usage: Usage | None = None
    """What it spent."""
    duration: float | None = None
    """In seconds."""
    reward: float | None = None
    """Its own grade, only where the steps' grades make up the trial's."""
    rewards: dict[str, float] | None = None
    """Every number of its reward file."""


class Revision(Record):
    stores_nulls = True

    commit: str | None = None
    """The bench's git commit. The variable `COMMIT_SHA` (`SHA`, or `SHA~!` if dirty) replaces git."""
    dirty: bool | None = None
    """Whether anything was uncommitted."""


class PreviousGrade(Record):
    """A grade that a regrade or an invalidation replaced."""

    reward: float | None = None
    """As it was."""
    rewards: dict[str, float] | None = None
    """As it was."""
    credit: float | None = None
    """As it was."""
    features: dict[str, bool] | None = None
    """As it was."""
    grade_detail: str | None = None
    """As it was."""
    outcome: Outcome = Outcome()
    """As it was."""
    profile_digest: str | None = None
    """As it was."""
    task_digest: str | None = None
    """As it was."""
    settings_digest: str | None = None
    """As it was."""
    replaced_at: datetime | None = None
    """When it was replaced."""
    reason: str | None = None
    """Why."""
    invalidated: bool | None = None
    """True if `lemans invalidate` replaced it."""


class Result(Record):
    """The record of one trial. In its file, a key without a value is left out, and a rewrite keeps unknown keys."""

    format: int | None = None
    """2. Format 1 has fewer keys, and the gem's results have no format. All are read."""
    trial: str
    """The trial's id, which is also its folder's name."""
    task: str
    """The task's full name."""
    agent: str
    """The agent's name."""
    model: str | None = None
    """The model's full name."""
    variant: str | None = None
    """The variant of the agent, if any."""
    index: int | None = None
    """The attempt, from 1."""
    profile_digest: str | None = None
    """Of the bench file's bytes, its `verification/`, the folders of its Dockerfiles, and its parent's digest."""
    task_digest: str | None = None
    """Of every file in the task's folder."""
    files_digest: str | None = None
    """As `task_digest`, without the task's own bench file, whose meaning is in `settings`."""
    settings_digest: str | None = None
    """Of `settings`."""
    instruction_digest: str | None = None
    """Of what the agent was told."""
    revision: Revision | None = None
    """The state of the bench's repository."""
    restarted_from: RestartSource | None = None
    """The source of a restart."""
    lemans_version: str | None = None
    """The version of the harness."""
    run_id: str | None = None
    """The run that made it."""
    backend: str | None = None
    """Where its sandboxes ran."""
    isolation: str | None = None
    """Where the grader really ran: `sealed`, `fresh` or `shared`."""
    in_place: str | None = None
    """Why a task that is `sealed` by its settings was graded in the agent's own sandbox."""
    held_back: list[str] | None = None
    """The first 100 paths that the agent changed and a sealed grader did not get."""
    left_running: bool | None = None
    """Only for a sealed task's own solution: whether it, or the setup, left a process running."""
    image_id: str | None = None
    """The exact image that ran."""
    endpoint: str | None = None
    """The host that served the model, without its port."""
    granted: dict[str, float | Literal["not enforced"]] | None = None
    """The `cpus`, `memory` and `storage` that the sandbox really had, or `not enforced`."""
    memory_kills: int | None = None
    """How many processes were killed for want of memory."""
    refused_hosts: list[str] | None = None
    """The first 20 hosts that the agent could not reach under its network policy. They come from the proxy and from the
    output of its commands, so a silent failure can be missed.
    """
    incomplete_work: str | None = None
    """Why the stored patches are not all that the agent left, or not exact. Such a trial is never graded again."""
    settings: dict[str, Any] | None = None
    """What was in effect, flags included: backend, image, isolation, limits, networks, commands, model, prices, and
    hashes of setup files and shared tests. No host paths, attempts, concurrency or `sandbox_ttl`.
    """
    agent_notes: dict[str, str] | None = None
    """What the agent says of itself, such as its program's version. `agent_notes.asked_for_model` names any other model
    that it asked for, and `agent_notes.ignored_fields` the settings that the gateway left out.
    """
    provider_wait: float | None = None
    """Seconds lost to the provider's rate limits and failures, which `agent.timeout` does not count."""
    queue_wait: float | None = None
    """Seconds queued for the machine, which no limit counts, and `duration` leaves out."""
    tags: list[str] = []
    """From the task."""
    metadata: dict[str, Any] = {}
    """From the task."""
    phases: list[Phase] = []
    """The parts of the trial, in order."""
    steps: list[StepResult] | None = None
    """For a multistep task: each step that ran."""
    total_steps: int | None = None
    """How many steps that task has."""
    reward: float | None = Field(default=None, ge=0, le=1)
    """The grade, from 0 to 1, for a scored trial only. Solved means 1."""
    rewards: dict[str, float] | None = None
    """Every number of a reward file that is the whole verdict."""
    credit: float | None = None
    """The reward, or for a reward above 0, what the task's base credit and its optional checks' points come to."""
    features: dict[str, bool] | None = None
    """Whether each feature that the grader names has passed."""
    grade_detail: str | None = None
    """Why the grade is what it is, where the checks do not say."""
    previous_grades: list[PreviousGrade] | None = None
    """What regrades and invalidations replaced, oldest first. The Nth's files are in `previous_grades/N/`."""
    renewed_at: datetime | None = None
    """When a resume reused it though trials of another version had run since. Reports then show its version again."""
    outcome: Outcome = Outcome()
    """How the trial ended."""
    usage: Usage | None = None
    """What it spent, over all its steps."""
    inherited_usage: Usage | None = None
    """The part of a restart's `usage` that its source paid for."""
    warnings: list[str] | None = None
    """Trouble that did not change the grade."""
    audit_excuses: list[str] | None = None
    """Digests of what the task's own solution does that the audit would flag."""
    audit_rules: list[str] | None = None
    """For a solved trial: the audit's rules that had a finding when it ended."""
    duration: float | None = None
    """Seconds from the first phase's start to the last one's end, less `queue_wait`."""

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
        """Flat, for a data frame. An invalid trial has no `reward` and no `solved`, so means leave it out.

        `cost_usd` is empty where part of it is unknown: add up `known_cost_usd`.
        """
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
        """Whether it has a grade. A trial that has none is invalid."""
        return self.outcome.scored and self.reward is not None

    @property
    def invalidated(self) -> bool:
        return self.outcome.name == "cancelled" and bool(self.previous_grades and self.previous_grades[-1].invalidated)

    @property
    def solved(self) -> bool:
        """Whether it is scored, with a reward of 1."""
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
        """- `started_at`, `finished_at`: the first phase's start, and the last one's end."""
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
