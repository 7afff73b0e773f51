"""Sends one request to a confined worker, and gathers what comes back, within limits."""

from __future__ import annotations

import contextlib
import os
import selectors
import subprocess
import tempfile
import time
from typing import IO, NamedTuple

from .confinement import Bubblewrap, OtherUser, Unavailable
from .plain import MAX_BYTES

_CHUNK = 65536


class Outcome(NamedTuple):
    status: int | None
    """None after a timeout."""
    stdout: str
    stderr: str
    reply: bytes


def exchange(
    confinement: Bubblewrap | OtherUser, worker: list[str], request: bytes, feed: bytes, timeout: float | None
) -> Outcome:
    with contextlib.ExitStack() as stack:

        def holding(content: bytes) -> int:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(content)
            file.seek(0)
            return file.fileno()

        def pipe() -> tuple[IO[bytes], IO[bytes]]:
            reading, writing = os.pipe()
            os.set_blocking(reading, False)
            return stack.enter_context(open(reading, "rb", 0)), stack.enter_context(open(writing, "wb", 0))

        pipes = [pipe() for _ in range(4)]
        stdout, stderr, ready, reply = (writing.fileno() for _, writing in pipes)
        passed = (holding(request), ready, reply)
        process = confinement.start(
            [*worker, *map(str, passed)],
            stdin=holding(feed),
            stdout=stdout,
            stderr=stderr,
            pass_fds=passed,
            cwd="/",
            env={name: os.environ[name] for name in ("LANG", "LC_ALL", "LD_LIBRARY_PATH") if name in os.environ},
            start_new_session=True,
        )
        received = {reading.fileno(): bytearray() for reading, _ in pipes}
        try:
            for _, writing in pipes:
                writing.close()
            status = _gather(process, received, timeout)
        finally:
            confinement.end(process)
        for descriptor, data in received.items():
            with contextlib.suppress(BlockingIOError):
                while len(data) < MAX_BYTES and _receive(descriptor, data):
                    pass

    output, errors, started, answer = map(bytes, received.values())
    outcome = Outcome(status, output.decode(errors="replace"), errors.decode(errors="replace"), answer)
    if status is not None and not started:
        raise Unavailable(f"a confined process did not start: {outcome.stderr.strip()[-1000:]}")
    return outcome


def _gather(process: subprocess.Popen[bytes], received: dict[int, bytearray], timeout: float | None) -> int | None:
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        for descriptor in received:
            selector.register(descriptor, selectors.EVENT_READ)
        # A process left in the background holds the pipes open, so their end is not waited for.
        while process.poll() is None and time.monotonic() < deadline:
            for key, _ in selector.select(0.02 if selector.get_map() else 0.001):
                with contextlib.suppress(BlockingIOError):
                    if not _receive(key.fd, received[key.fd]):
                        selector.unregister(key.fd)
    return process.returncode


def _receive(descriptor: int, data: bytearray) -> bool:
    chunk = os.read(descriptor, _CHUNK)
    data += chunk[: MAX_BYTES - len(data)]
    return bool(chunk)
