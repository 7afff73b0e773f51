"""The sockets of one proxied connection, and bounded reading from them."""

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

_CHUNK = 65536
_LINGER = 2.0


class Link:
    """Any thread may cut it. Only the thread that serves it closes it."""

    def __init__(self, client: socket.socket, idle_limit: float) -> None:
        self.client = client
        self._sockets = [client]
        self._idle_limit = idle_limit
        self._last_traffic = time.monotonic()
        self._lock = threading.Lock()
        self._is_cut = False

    def new_socket(self, family: int) -> socket.socket:
        with self._lock:
            if self._is_cut:
                raise ConnectionAbortedError("the connection was cut")
            self._sockets.append(socket.socket(family))
            return self._sockets[-1]

    def receive(self, source: socket.socket, deadline: float | None) -> bytes:
        """One direction may be silent for as long as the other is busy."""
        while (left := (deadline or self._last_traffic + self._idle_limit) - time.monotonic()) > 0:
            source.settimeout(left if deadline else self._idle_limit)
            with suppress(TimeoutError):
                data = source.recv(_CHUNK)
                self._last_traffic = time.monotonic()
                return data
        raise TimeoutError("the connection was idle for too long")

    def send(self, target: socket.socket, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            if self._is_cut:
                raise ConnectionAbortedError("the connection was cut")
            target.settimeout(self._idle_limit)
            target.sendall(chunk)

    def linger(self) -> None:
        """Closing with unread input resets the connection, and the client would lose its answer."""
        self.client.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _LINGER
        while self.receive(self.client, deadline):
            pass

    def cut(self) -> None:
        with self._lock:
            self._is_cut = True
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()


class Reader:
    """Raises ValueError for input that is too long, and OSError for input that ends early."""

    def __init__(self, link: Link, source: socket.socket) -> None:
        self.source = source
        self.deadline: float | None = None
        self._link = link
        self._buffer = b""

    def peek(self) -> bytes:
        """What comes next, which is empty only at the end."""
        self._buffer = self._buffer or self._link.receive(self.source, self.deadline)
        return self._buffer

    def line(self, limit: int) -> bytes:
        parts = []
        while True:
            parts.append(self._take(self.peek().find(b"\n") + 1 or _CHUNK))
            limit -= len(parts[-1])
            if limit < 0:
                raise ValueError("the headers are too long")
            if parts[-1].endswith(b"\n"):
                return b"".join(parts)

    def exactly(self, size: int) -> Iterator[bytes]:
        while size:
            chunk = self._take(size)
            size -= len(chunk)
            yield chunk

    def rest(self) -> Iterator[bytes]:
        while self.peek():
            yield self._take(_CHUNK)

    def _take(self, most: int) -> bytes:
        if not self.peek():
            raise ConnectionAbortedError("the connection ended early")
        taken, self._buffer = self._buffer[:most], self._buffer[most:]
        return taken
