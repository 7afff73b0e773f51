"""The gem's plain lines, one for each event."""

from pytest_lemans.results.model import Result
from pytest_lemans.session.board.watch import Event
from pytest_lemans.text import one_line

_VERBS = {"agent_timeout": "timeout", "step_limit_reached": "step_limit", "cost_ceiling_reached": "cost_limit"}


def event_lines(event: Event, attempts: int) -> list[str]:
    task, result = event.cell.task.name, event.result
    if result is None:
        attempt = event.cell.attempt
        return [_line("run", task, f"attempt {attempt}/{max(attempt, attempts)}", event.trial)]
    seconds = "" if result.elapsed is None else f"{result.elapsed}s"
    if result.scored:
        credit = "" if result.credit in (None, result.reward) else f" credit={result.credit}"
        return [_line(_VERBS.get(result.outcome.name, "completed"), task, f"reward={result.reward}{credit}", seconds)]
    if result.outcome.name == "cancelled":
        return [_line("interrupt", task, "cancelled", seconds)]
    return [_line("invalid", task, result.outcome.name, seconds), *error_lines(event)]


def error_lines(event: Event) -> list[str]:
    """Why a trial is invalid, which the board has no room for."""
    detail = _detail(event.result)
    return [_line("error", event.cell.task.name, detail)] if detail else []


def _detail(result: Result | None) -> str:
    if result is None or result.scored or result.outcome.name == "cancelled":
        return ""
    return (result.outcome.detail or "").strip()


def _line(verb: str, *parts: str) -> str:
    return "  ".join([verb.rjust(12), *(one_line(part) for part in parts if part)])
