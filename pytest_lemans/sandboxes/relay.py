"""The host's end of a relay."""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes import multiplexer
from pytest_lemans.sandboxes.multiplexer import ANSWER, CONNECTIONS_PER_PORT, LISTEN, OPEN, PING, Channel, Link
from pytest_lemans.text import one_line

Serve = Callable[[socket.socket], None]
_ANSWER_TIMEOUT = 60


class Stream(Protocol):
    """The standard streams of a running `relay_command()`."""

    def read(self, size: int) -> bytes:
        """Exactly `size` bytes of its output, and fewer only at the end."""

    def write(self, data: bytes) -> None: ...

    def complaints(self) -> str:
        """The end of its standard error."""

    def close(self) -> None:
        """End its input, and with that a `read` in progress."""


def receive_exactly(source: socket.socket, size: int) -> bytes:
    """Fewer bytes only at the end of the stream."""
    data = b""
    while len(data) < size and (more := source.recv(size - len(data))):
        data += more
    return data


def relay_command() -> list[str]:
    return ["python3", "-I", "-S", "-c", Path(multiplexer.__file__).read_text(encoding="utf-8")]


class Relay:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._link = Link(stream.read, stream.write)
        self._servers: dict[int, Serve] = {}
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._questions: dict[int, tuple[Future[int], Serve | None]] = {}
        self._failure: str | None = None
        threading.Thread(target=self._run, name="lemans-relay", daemon=True).start()

    def listen(self, serve: Serve) -> int:
        return self._ask(LISTEN, serve)

    def check(self) -> None:
        """Raise `SandboxError` unless the other end answers."""
        self._ask(PING)

    def close(self) -> None:
        self._stream.close()

    def _ask(self, kind: int, serve: Serve | None = None) -> int:
        answer: Future[int] = Future()
        with self._lock:
            if self._failure:
                raise SandboxError(self._failure)
            number = next(self._numbers)
            self._questions[number] = answer, serve
        self._link.send(kind, number)
        try:
            return answer.result(_ANSWER_TIMEOUT)
        except TimeoutError:
            raise SandboxError(f"the sandbox's network relay gave no answer in {_ANSWER_TIMEOUT} s") from None

    def _run(self) -> None:
        cause = ""
        try:
            self._link.run(self._control)
        except Exception as error:
            cause = str(error) or repr(error)
        cause = self._stream.complaints().strip().rpartition("\n")[2] or cause or "its stream ended"
        with self._lock:
            self._failure = f"the sandbox's network relay has stopped: {one_line(cause)}"
            for answer, _ in self._questions.values():
                answer.set_exception(SandboxError(self._failure))
        with contextlib.suppress(OSError):
            self._stream.close()

    def _control(self, kind: int, name: int, port: int) -> None:
        if kind == ANSWER and name in self._questions:
            with self._lock:
                answer, serve = self._questions.pop(name)
            if serve:
                self._servers[port] = serve
            answer.set_result(port)
        elif kind == OPEN and name not in self._link.channels:
            self._open(name, port)
        else:
            raise ValueError("it sent a frame out of turn")

    def _open(self, name: int, port: int) -> None:
        # The other end keeps the limit. This end forgets a connection a moment later, so it allows twice as many.
        if len(self._link.channels) >= 2 * CONNECTIONS_PER_PORT * (len(self._servers) + 1):
            raise ValueError("it opened too many connections")
        ours, theirs = socket.socketpair()
        threading.Thread(target=Channel(self._link, name, ours).carry, daemon=True).start()
        if serve := self._servers.get(port):
            serve(theirs)
        else:
            # A program that scans ports can connect before the answer that names the port is here.
            theirs.close()
