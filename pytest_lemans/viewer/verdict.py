"""Says in plain words why a trial has its grade."""

from typing import NamedTuple

from pytest_lemans.reports.figures import number
from pytest_lemans.reports.rows import Row
from pytest_lemans.results.model import Result
from pytest_lemans.text import counted

_LIMITS = {"agent_timeout": "time", "step_limit_reached": "turn", "cost_ceiling_reached": "cost"}
_CAUSES = {
    "environment_error": "The sandbox or its setup failed.",
    "agent_error": "The provider, the gateway or the sandbox failed while the agent ran.",
    "accounting_error": "Its spend could not be priced.",
    "verifier_error": "The grader gave no verdict.",
    "harness_crash": "The harness had a fault, or its process died.",
    "cancelled": "The run was interrupted.",
}


class Verdict(NamedTuple):
    title: str
    tone: str
    reasons: list[str]
    """They hold nothing of the task."""


def verdict(row: Row, result: Result | None, failed: list[str]) -> Verdict:
    if row.outcome == "pending":
        return Verdict("Pending", "warn", ["It is still running, or it was killed outright."])
    if not row.scored:
        uncounted = "It has no reward and is in no rate, but its spend counts."
        if result and result.invalidated:
            return Verdict("Invalidated", "warn", ["Its grade was withdrawn with lemans invalidate.", uncounted])
        return Verdict("Invalid", "warn", [_CAUSES.get(row.outcome, "No reward was stored."), uncounted])
    reasons = []
    if row.solved:
        reasons.append("The grader gave the full reward.")
    elif gate := _failed_gate(row, result):
        total = f" of {row.total_steps}" if row.total_steps else ""
        reasons.append(f"It failed the gate after step {gate}{total}, so no later step ran.")
    else:
        reasons.append(f"It has a reward of {number(row.reward)}, and solving takes 1.")
    if row.credit != row.reward:
        reasons.append(f"Its credit is {number(row.credit)}.")
    if row.outcome in _LIMITS:
        reasons.append(f"The agent met its {_LIMITS[row.outcome]} limit, and its work so far was graded.")
    if result and result.previous_grades:
        reasons.append("It was regraded.")
    if failed:
        reasons.append(f"{counted(len(failed), 'check')} failed:")
    return Verdict("Solved", "good", reasons) if row.solved else Verdict("Not solved", "bad", reasons)


def _failed_gate(row: Row, result: Result | None) -> int | None:
    if row.reward or not row.completed_steps:
        return None
    if row.total_steps:
        return row.completed_steps if row.completed_steps < row.total_steps else None
    # Older results lack the total, but only a gate's phase has a number.
    phases = {phase.name for phase in result.phases} if result else set()
    return row.completed_steps if f"verifier.{row.completed_steps}" in phases and "verifier" not in phases else None
