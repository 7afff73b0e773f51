"""Many connections over one byte stream. Both ends use this file, and run as a program it is the sandbox's end.

It runs on an image's own Python, so it needs only the standard library of 3.8.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable

HEADER = struct.Struct("!BQI")
"""A frame's kind, its connection, and a number: the size of the data that follows, a credit or a port."""
PING, LISTEN, ANSWER, OPEN, DATA, CREDIT, END, STOP = range(8)

CHUNK = 64 * 1024
WINDOW = 4 * CHUNK
"""The bytes of one connection that may be on their way, so that a stalled one neither blocks nor grows."""
CONNECTIONS_PER_PORT = 128


class Link:
    """One end of the stream. `read(n)` gives n bytes unless the stream has ended, and `write` takes all it is given."""

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        self._read = read
        self._write = write
        self._writing = threading.Lock()
        self.channels: dict[int, Channel] = {}

    def send(self, kind: int, channel: int = 0, number: int = 0, data: bytes = b"") -> None:
        # A broken stream is for `run` to notice.
        with self._writing, contextlib.suppress(OSError):
            self._write(HEADER.pack(kind, channel, number) + data)

    def run(self, control: Callable[[int, int, int], None]) -> None:
        """Deliver frames until the stream ends. It never waits for a connection, and then cuts them all."""
        try:
            while len(header := self._read(HEADER.size)) == HEADER.size:
                kind, channel, number = HEADER.unpack(header)
                if kind > STOP or number > WINDOW:
                    raise ValueError("it sent something that is not a frame")
                data = self._read(number) if kind == DATA else b""
                if kind < DATA:
                    control(kind, channel, number)
                elif receiver := self.channels.get(channel):
                    receiver.receive(kind, number, data)
        finally:
            for receiver in list(self.channels.values()):
                receiver.cut()


class Channel:
    """One socket, tied to its twin at the other end. END says "no more data", and STOP "I take no more"."""

    def __init__(self, link: Link, name: int, connection: socket.socket) -> None:
        self._link = link
        self._name = name
        self._connection = connection
        self._changed = threading.Condition()
        self._arrived = bytearray()
        self._credit = WINDOW
        self._ended = False
        self._stopped = False
        link.channels[name] = self

    def receive(self, kind: int, number: int, data: bytes) -> None:
        with self._changed:
            if kind == DATA:
                if len(self._arrived) + len(data) > WINDOW:
                    raise ValueError("it sent more than it had credit for")
                self._arrived += data
            elif kind == CREDIT:
                self._credit += number
            elif kind == END:
                self._ended = True
            else:
                self._stopped = True
                self._shut(socket.SHUT_RD)
            self._changed.notify_all()

    def cut(self) -> None:
        with self._changed:
            self._ended = self._stopped = True
            self._shut(socket.SHUT_RDWR)
            self._changed.notify_all()

    def carry(self) -> None:
        """Move data until both ends are done with both directions, then close the socket."""
        delivering = threading.Thread(target=self._deliver, daemon=True)
        delivering.start()
        self._forward()
        delivering.join()
        with self._changed:
            self._changed.wait_for(lambda: self._stopped and self._ended)
            del self._link.channels[self._name]
            self._connection.close()

    def _forward(self) -> None:
        with contextlib.suppress(OSError):
            while (room := self._room()) and (data := self._connection.recv(room)):
                with self._changed:
                    self._credit -= len(data)
                self._link.send(DATA, self._name, len(data), data)
        self._link.send(END, self._name)

    def _room(self) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._credit or self._stopped)
            return 0 if self._stopped else min(self._credit, CHUNK)

    def _deliver(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._take():
                self._connection.sendall(data)
                self._link.send(CREDIT, self._name, len(data))
        self._shut(socket.SHUT_WR)
        self._link.send(STOP, self._name)

    def _take(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._arrived or self._ended)
            data = bytes(self._arrived)
            self._arrived.clear()
            return data

    def _shut(self, direction: int) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(direction)


def accept(link: Link, listener: socket.socket, names: itertools.count[int]) -> None:
    """Connections beyond the limit wait in the listener's queue."""
    places = threading.Semaphore(CONNECTIONS_PER_PORT)
    port = listener.getsockname()[1]

    def carry(connection: socket.socket, name: int) -> None:
        channel = Channel(link, name, connection)
        link.send(OPEN, name, port)
        channel.carry()
        places.release()

    while places.acquire():
        try:
            connection, _ = listener.accept()
        except ConnectionError:
            places.release()
            continue
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=carry, args=(connection, next(names)), daemon=True).start()


def die(failure: threading.ExceptHookArgs) -> None:
    """A relay that half works would go unnoticed. One that has ended is reported."""
    print(repr(failure.exc_value), file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    threading.excepthook = die
    names = itertools.count()

    def write(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    def answer(kind: int, channel: int, number: int) -> None:
        port = 0
        if kind == LISTEN:
            listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            port = listener.getsockname()[1]
            threading.Thread(target=accept, args=(link, listener, names), daemon=True).start()
        link.send(ANSWER, channel, port)

    link = Link(sys.stdin.buffer.read, write)
    link.run(answer)
    os._exit(0)


if __name__ == "__main__":
    main()
