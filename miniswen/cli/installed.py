"""The loop inside a harness's sandbox, on the standard library alone.

It holds one connection to the harness, made before any command runs. The harness sends the job, and then answers
each line, be it a message, the result or just a question, with the seconds used so far. A line that calls
one of the harness's tools gets that tool's output instead.
"""

from __future__ import annotations

import http.client
import json
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from miniswen.cli.shell import LocalShell, forbid_tracing
from miniswen.gateway_model import ROUTE, reply_of, request_of
from miniswen.history import read_result
from miniswen.loop import Limits, Loop
from miniswen.prompts import Prompts
from miniswen.protocols import Output, Reply


def main() -> None:
    forbid_tracing()
    harness = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
    answers = harness.makefile("rb")
    job = json.loads(answers.readline())

    def tell(**news: Any) -> Any:
        harness.sendall(json.dumps(news).encode() + b"\n")
        return json.loads(answers.readline())

    def journal(message: dict[str, Any]) -> None:
        tell(message=message)

    loop = Loop(
        _PortModel(job["gateway"], job["token"]),
        LocalShell(job["workdir"], os.environ),
        Limits(**job["limits"]),
        elapsed=tell,
        journal=journal,
        prompts=Prompts(**job["prompts"]),
        tools=_HarnessTools(job["tools"], tell),
    )
    tell(result=loop.resume(read_result(job["saved"]), job["instruction"]).to_json())


@dataclass(frozen=True)
class _HarnessTools:
    definitions: Sequence[dict[str, Any]]
    tell: Callable[..., Any]

    def call(self, name: str, arguments: dict[str, Any], timeout: float) -> Output:
        return Output(**self.tell(tool=name, arguments=arguments))


class _PortModel:
    """A broken connection ends the program, since only the harness can tell whose fault that is."""

    def __init__(self, url: str, token: str) -> None:
        self._address = url.removeprefix("http://")
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}

    def complete(self, messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], cache_id: str) -> Reply:
        request = json.dumps(request_of(messages, tools, cache_id)).encode()
        with closing(http.client.HTTPConnection(self._address)) as connection:
            connection.request("POST", ROUTE, request, self._headers)
            response = connection.getresponse()
            return reply_of(response.status, json.loads(response.read()))
