"""Calling a model through a gateway."""

from __future__ import annotations

import http.client
import json
import socket
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from miniswen.protocols import ContextOverflow, CostLimit, Ending, Failure, Reply, Spend, StepLimit

# JSON over HTTP over a unix socket.


def post(
    path: str, route: str, body: Mapping[str, Any], *, timeout: float, token: str | None = None
) -> tuple[int, Any]:
    """The status and the parsed reply. Raises `OSError` when no whole reply arrives."""
    headers = {"Content-Type": "application/json"}
    if token is not None:
        headers["Authorization"] = f"Bearer {token}"
    payload = json.dumps(body).encode()
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(timeout)
        connection.sock.connect(path)
        try:
            connection.request("POST", route, payload, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())
        except (http.client.HTTPException, ValueError) as error:
            raise OSError(f"unreadable reply: {error!r}") from error


# The `Model` that calls a gateway, which holds the key, retries and meters.

# Only a guard against a gateway that hangs: a working one gives up on the provider sooner.
_TIMEOUT = 3600
ROUTE = "/miniswen/turn"
_ENDINGS: dict[str, type[Ending]] = {
    "context_overflow": ContextOverflow,
    "cost_limit": CostLimit,
    "step_limit": StepLimit,
}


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
