"""The harness's end of the connection to a loop inside a sandbox. All that arrives is hostile."""

import json
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from miniswen.protocols import Message
from pytest_lemans.agents.protocol import AgentContext
from pytest_lemans.sandboxes.transfer import MEGABYTE

_LIMIT = 64 * MEGABYTE
_MOST_MESSAGES = 100_000


class LoopLink:
    """Takes only the first connection, which the loop makes before the model has run anything."""

    def __init__(self, context: AgentContext, job: Mapping[str, Any]) -> None:
        self.messages: list[Message] = []
        self.result: str | None = None
        self._context = context
        self._job = job
        self._lock = threading.Lock()
        self._open = True
        self._served: tuple[socket.socket, threading.Thread] | None = None
        self.port = context.sandbox.listen(self._accept)

    def close(self) -> None:
        with self._lock:
            self._open = False
        if self._served:
            connection, thread = self._served
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self, connection: socket.socket) -> None:
        with self._lock:
            if not self._open:
                connection.close()
                return
            self._open = False
            thread = threading.Thread(target=self._serve, args=(connection,), daemon=True)
            self._served = connection, thread
            thread.start()

    def _serve(self, connection: socket.socket) -> None:
        """Anything amiss closes the connection, which ends the loop."""
        room = _LIMIT
        with connection, connection.makefile("rb") as lines, suppress(OSError, ValueError, RecursionError):
            connection.settimeout(None)
            connection.sendall(json.dumps(self._job).encode() + b"\n")
            while (line := lines.readline(room)) and len(self.messages) < _MOST_MESSAGES:
                room -= len(line)
                self._note(json.loads(line))
                connection.sendall(b"%f\n" % self._context.elapsed())

    def _note(self, news: Any) -> None:
        if not isinstance(news, dict):
            raise ValueError("not an object")
        if isinstance(message := news.get("message"), dict):
            _check_storable(message)
            self._context.journal(message)
            self.messages.append(message)
        elif isinstance(result := news.get("result"), str):
            _check_storable(json.loads(result))
            self.result = result


def _check_storable(value: Any) -> None:
    """Python's parser lets in infinity and half a character, which a JSON file cannot take."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
