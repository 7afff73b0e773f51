"""A command in a local sandbox that the user talks to."""

import fcntl
import os
import select
import shlex
import socket
import struct
import termios
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import IO

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.local.system import RUNTIME
from pytest_lemans.sandboxes.protocol import ExecResult
from pytest_lemans.sandboxes.terminal import TerminalSpec, WindowSize
from pytest_lemans.text import printable, tail

# The streams are made inside, where a pseudo-terminal then has a name. Their other ends leave through standard input.
_LAUNCHER = """
import fcntl, os, signal, socket, struct, sys, termios
bash, command, *size = sys.argv[1:]
if size:
    shown, stdout = typed, stdin = os.openpty()
    fcntl.ioctl(stdin, termios.TIOCSWINSZ, struct.pack("4H", *map(int, size), 0, 0))
    fcntl.ioctl(stdin, termios.TIOCSCTTY, 0)
else:
    (stdin, typed), (shown, stdout) = os.pipe(), os.pipe()
socket.send_fds(socket.socket(fileno=os.dup(0)), [b"."], [shown, typed])
for stream, descriptor in enumerate((stdin, stdout, stdout)):
    os.dup2(descriptor, stream)
for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored_by_python, signal.SIG_DFL)
os.execv(bash, ["bash", "-c", command])
"""
_CHUNK = 65536
_LAST_OUTPUT = 1024 * 1024
"""More than a pipe or a terminal holds. A background process may write for ever."""


class LocalTerminal:
    def __init__(self, spec: TerminalSpec, run: Callable[[str, IO[bytes]], ExecResult]) -> None:
        """`run` runs a command to its end, with the given standard input."""
        arguments = shlex.join([spec.command, *map(str, spec.size or ())])
        command = f'exec {RUNTIME}/bin/python -I -S -c {shlex.quote(_LAUNCHER)} "$BASH" {arguments}'
        self._result: Future[ExecResult] = Future()
        self._left_to_drain = _LAST_OUTPUT
        self._ended, ending = os.pipe()
        ours, theirs = socket.socketpair()

        def run_to_the_end() -> None:
            try:
                with theirs, theirs.makefile("rb") as stdin:
                    self._result.set_result(run(command, stdin))
            except BaseException as error:
                self._result.set_exception(error)
            finally:
                os.close(ending)

        threading.Thread(target=run_to_the_end, daemon=True).start()
        with ours:
            descriptors = socket.recv_fds(ours, 1, 2)[1]
        if not descriptors:
            os.close(self._ended)
            raise SandboxError(f"The sandbox opened no terminal: {printable(tail(self._result.result().output, 500))}")
        self._output, self._input = descriptors
        self._open = {self._output, self._input, self._ended}
        for descriptor in self._open:
            os.set_inheritable(descriptor, False)
            os.set_blocking(descriptor, False)

    def read(self) -> bytes:
        while self._left_to_drain > 0:
            ended = self._ended in select.select([self._output, self._ended], [], [])[0]
            try:
                data = os.read(self._output, _CHUNK)
            except BlockingIOError:
                if ended:
                    break
            except OSError:
                break
            else:
                self._left_to_drain -= len(data) if ended else 0
                return data
        return b""

    def write(self, data: bytes) -> None:
        with suppress(OSError):
            while data and not select.select([self._ended], [self._input], [])[0]:
                with suppress(BlockingIOError):
                    data = data[os.write(self._input, data) :]

    def end_input(self) -> None:
        self._open.remove(self._input)
        os.close(self._input)

    def resize(self, size: WindowSize) -> None:
        with suppress(OSError):
            fcntl.ioctl(self._output, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def wait(self) -> int:
        return self._result.result().exit_code

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())
