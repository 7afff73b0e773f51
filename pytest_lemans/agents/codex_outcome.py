"""Tells the failures of the agent, which are scored, from those of everything around it."""

import re

from pytest_lemans.agents.codex_thread import table
from pytest_lemans.agents.installed import ProgramRun
from pytest_lemans.errors import GatewayError
from pytest_lemans.gateway.client import Grant
from pytest_lemans.results.model import OutcomeName
from pytest_lemans.text import one_line, tail

_GATEWAY_ENDINGS: dict[str, OutcomeName] = {
    "cost_limit": "cost_ceiling_reached",
    "accounting": "accounting_error",
    "context_overflow": "completed",
    "content_policy": "completed",
}
# The model's commands can provoke these too, so they count only if Codex itself stopped at one.
_BAD_REQUESTS = ("forbidden", "invalid_request")
# Codex reports a failure only in words.
_MODELS_OWN_FAULT = re.compile("context window|context_length_exceeded|max_output_tokens|content_filter")


def outcome_of(run: ProgramRun, grant: Grant | None, *, replies: int | None) -> tuple[OutcomeName, str | None]:
    """`replies` is Codex's own count of the model's replies. Where there is a gateway, its word counts instead."""
    last = table(next(reversed(run.events()), None))
    if run.exit_code == 0 and last.get("type") == "turn.completed":
        return "completed", None
    failed = last.get("type") == "turn.failed"
    if grant:
        try:
            ending, replies = grant.ending(), grant.turns()
        except GatewayError as error:
            return "agent_error", str(error)
        if ending and (failed or ending.reason not in _BAD_REQUESTS):
            return _GATEWAY_ENDINGS.get(ending.reason, "agent_error"), ending.message
    elif run.timed_out and (last.get("type") == "error" or not replies):
        said = one_line(str(last.get("message", "no reply came")))
        return "agent_error", f"codex ran out of time while it waited for its provider: {said}"
    if run.timed_out:
        return "agent_timeout", "codex ran out of time"
    if failed:
        said = one_line(str(table(last.get("error")).get("message")), 1000)
        return "completed" if _MODELS_OWN_FAULT.search(said) else "agent_error", f"codex stopped: {said}"
    # Once the model has a shell it can kill the program or spoil its output, and that must not spare it a 0.
    detail = f"codex ended with status {run.exit_code} and no result\n{run.lost or tail(run.stderr)}".strip()
    return "completed" if replies else "agent_error", detail
