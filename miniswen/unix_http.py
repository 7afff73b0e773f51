"""JSON over HTTP over a unix socket."""

from __future__ import annotations

import http.client
import json
import socket
from collections.abc import Mapping
from contextlib import closing
from typing import Any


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
