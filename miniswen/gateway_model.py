"""The `Model` that calls a gateway, which holds the key, retries and meters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from miniswen.protocols import ContextOverflow, CostLimit, Ending, Failure, Reply, Spend
from miniswen.unix_http import post

# Only a guard against a gateway that hangs: a working one gives up on the provider sooner.
_TIMEOUT = 3600
ROUTE = "/v1/chat/completions"
_ENDINGS: dict[str, type[Ending]] = {"context_overflow": ContextOverflow, "cost_limit": CostLimit}


class GatewayModel:
    def __init__(self, socket: str, token: str) -> None:
        self._socket = socket
        self._token = token

    def complete(self, messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], cache_id: str) -> Reply:
        request = request_of(messages, tools, cache_id)
        try:
            status, body = post(self._socket, ROUTE, request, timeout=_TIMEOUT, token=self._token)
        except OSError as error:
            failure = Failure(f"the model gateway does not answer ({error})")
            # A gateway that took the request may have passed it on.
            failure.lost = [] if isinstance(error, (ConnectionRefusedError, FileNotFoundError)) else [Spend()]
            raise failure from error
        return reply_of(status, body)


def request_of(messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], cache_id: str) -> dict[str, Any]:
    return {"messages": messages, "tools": tools, "prompt_cache_key": cache_id}


def reply_of(status: int, body: dict[str, Any]) -> Reply:
    """Raises the `Ending` that a refusal stands for."""
    lost = [Spend(**spend) for spend in body.pop("lost", ())]
    if status != 200:
        ending = _ENDINGS.get(body["error"]["type"], Failure)(body["error"]["message"])
        ending.lost = lost
        raise ending
    return Reply(body, Spend(**body.pop("spend")), lost)
