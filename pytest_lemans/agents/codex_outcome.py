"""Tells the failures of the agent, which are scored, from those of everything around it."""

import re
from dataclasses import replace

from pytest_lemans.agents.codex_thread import table
from pytest_lemans.agents.installed import ProgramRun, stopped_by
from pytest_lemans.agents.protocol import AgentResponse
from pytest_lemans.errors import GatewayError
from pytest_lemans.gateway.client import Grant
from pytest_lemans.text import one_line, tail

# The model's commands can provoke these too, so they count only if Codex itself stopped at one.
_BAD_REQUESTS = ("forbidden", "invalid_request")
# How Codex words a reply that the output cap or a filter cut short.
_CUT_SHORT = re.compile("reason: (max_output_tokens|content_filter)")


def ending_of(run: ProgramRun, grant: Grant | None, model: str, *, replies: int | None) -> AgentResponse:
    """`replies` is Codex's own count of the model's replies. Where there is a gateway, its word counts instead."""
    last = table(next(reversed(run.events()), None))
    if run.exit_code == 0 and last.get("type") == "turn.completed":
        return AgentResponse()
    failed = last.get("type") == "turn.failed"
    if grant:
        try:
            ending, replies = grant.ending(), grant.turns()
        except GatewayError as error:
            return AgentResponse("agent_error", str(error))
        if ending and (failed or ending.reason not in _BAD_REQUESTS):
            return AgentResponse(ending.outcome, ending.message)
    elif run.timed_out and (last.get("type") == "error" or not replies):
        said = one_line(str(last.get("message", "no reply came")))
        return AgentResponse("agent_error", f"codex ran out of time while it waited for its provider: {said}")
    if run.timed_out:
        return AgentResponse("agent_timeout", "codex ran out of time")
    if failed:
        said = "codex stopped: " + one_line(str(table(last.get("error")).get("message")), 1000)
        if _CUT_SHORT.search(said):
            return AgentResponse("completed", said)
        response = stopped_by(said, model, replied=bool(replies))
        return replace(response, stops_run=False) if grant else response
    # Once the model has a shell it can kill the program or spoil its output, and that must not spare it a 0.
    detail = f"codex ended with status {run.exit_code} and no result\n{run.lost or tail(run.stderr)}".strip()
    return AgentResponse("completed" if replies else "agent_error", detail)
