"""The sandbox's end of a tunnel: it keeps the multiplexer's streams for a host that can only ask.

A request is one line to a loopback port, and so is its answer. Each names a position in a stream, so it may be
repeated, lost or late. This runs on an image's own Python, so it needs only the standard library of 3.8.
"""

from __future__ import annotations

import base64
import contextlib
import os
import socket
import threading
import time
from pathlib import Path

INLINE = 32 * 1024
"""The most bytes that travel in a command or its output. More go through a file."""
BATCH = 1024 * 1024
LONGEST_LINE = 2 * INLINE
POLL_SECONDS = 15
GATHER_SECONDS = 0.005
"""Frames come in bursts, and a request costs far more than this wait."""


class Inbox:
    """What the host sends."""

    def __init__(self, pipe: int, directory: Path) -> None:
        self._pipe = os.fdopen(pipe, "wb")
        self._directory = directory
        self._lock = threading.Lock()
        self._position = 0

    def take(self, position: int, data: bytes) -> str:
        with self._lock:
            if position <= self._position:
                self._position += self._pipe.write(data[self._position - position :])
                self._pipe.flush()
            return f"took {self._position}"

    def take_file(self, position: int) -> str:
        data = b""
        with contextlib.suppress(OSError):
            path = self._directory / f"in-{position}"
            data = path.read_bytes()
            path.unlink()
        return self.take(position, data)


class Outbox:
    """What the host has yet to confirm, which it does by asking for a later position."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._changed = threading.Condition()
        self._held = bytearray()
        self._position = 0

    def fill(self, pipe: int) -> None:
        while data := os.read(pipe, INLINE):
            with self._changed:
                self._changed.wait_for(lambda: len(self._held) + INLINE <= BATCH)
                self._held += data
                self._changed.notify_all()

    def give(self, position: int, by_file: bool) -> str:
        with self._changed:
            if position > self._position:
                with contextlib.suppress(OSError):
                    (self._directory / f"out-{self._position}").unlink()
                del self._held[: position - self._position]
                self._position = position
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._held, POLL_SECONDS)
        time.sleep(GATHER_SECONDS)
        with self._changed:
            if position != self._position:
                return "late"
            if by_file and len(self._held) > INLINE:
                with contextlib.suppress(OSError):
                    draft = self._directory / "draft"
                    draft.write_bytes(self._held)
                    draft.replace(self._directory / f"out-{position}")
                    return "file"
            return "data " + base64.b64encode(self._held[:INLINE]).decode()


def answer(connection: socket.socket, inbox: Inbox, outbox: Outbox) -> None:
    with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
        verb, position, data, _end = lines.readline(LONGEST_LINE).decode().split(" ")
        if verb == "take":
            reply = inbox.take(int(position), base64.b64decode(data))
        elif verb == "take-file":
            reply = inbox.take_file(int(position))
        elif verb in ("give", "give-file"):
            reply = outbox.give(int(position), verb == "give-file")
        else:
            return
        connection.sendall(f"{reply} .\n".encode())


def accept(listener: socket.socket, inbox: Inbox, outbox: Outbox) -> None:
    while True:
        with contextlib.suppress(ConnectionError):
            threading.Thread(target=answer, args=(listener.accept()[0], inbox, outbox), daemon=True).start()


def main(multiplexer: str, folder: str) -> None:
    """Print the port for requests, and go on in the background."""
    program = compile(multiplexer, "multiplexer", "exec")
    directory = Path(folder)
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True)
    listener = socket.create_server(("127.0.0.1", 0))
    ready, detached = os.pipe()
    if os.fork():
        os.close(detached)
        os.read(ready, 1)
        print("port", listener.getsockname()[1])
        return
    os.setsid()
    os.chdir("/")
    with contextlib.suppress(OSError):
        # Agents end their own servers with `pkill python`.
        Path("/proc/self/comm").write_text("lemans-relay")
    (stdin, incoming), (outgoing, stdout) = os.pipe(), os.pipe()
    for number, stream in enumerate((stdin, stdout, os.open(os.devnull, os.O_WRONLY))):
        os.dup2(stream, number)
    os.close(detached)
    outbox = Outbox(directory)
    threading.Thread(target=outbox.fill, args=(outgoing,), daemon=True).start()
    threading.Thread(target=accept, args=(listener, Inbox(incoming, directory), outbox), daemon=True).start()
    exec(program, {"__name__": "__main__"})
