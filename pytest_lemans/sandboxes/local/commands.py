"""Commands in a local sandbox."""

import fcntl
import marshal
import os
import re
import select
import shlex
import socket
import struct
import tempfile
import termios
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from miniswen.output import OutputBuffer
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.common import PROCESS_LIMIT
from pytest_lemans.sandboxes.local.mounts import RUNTIME
from pytest_lemans.sandboxes.local.server import CORES, KILL, KILLED, LISTEN, OUT_OF_MEMORY, READY, USAGE
from pytest_lemans.sandboxes.protocol import TIMEOUT_EXIT_CODE, ExecResult
from pytest_lemans.sandboxes.terminal import TerminalSpec, WindowSize
from pytest_lemans.text import printable, tail

# The harness's side of the command server. It trusts no reply to come, or to make sense.

_PATIENCE = 60.0
_USAGE_PATIENCE = 0.5
_CREDENTIALS = struct.Struct("iII")


class Connection:
    def __init__(self) -> None:
        self._control, self.server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._control.settimeout(_PATIENCE)
        self._sending = threading.Lock()
        self._memory_kills = 0

    def await_server(self) -> int:
        """Wait until the server is ready, and return its pid on the host."""
        self.server_end.close()
        message, ancillary, _, _ = self._control.recvmsg(len(READY), socket.CMSG_SPACE(_CREDENTIALS.size))
        if message != READY:
            raise ConnectionError("its command server exited")
        return int(_CREDENTIALS.unpack(ancillary[0][2])[0])

    def limit(self, megabytes: int | None) -> None:
        """Before the first command. Without megabytes, commands get any amount."""
        # An older kernel would count the user's processes outside the sandbox too.
        counts_apart = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14)
        with self._sending:
            self._control.send(marshal.dumps((1024 * (megabytes or 0), PROCESS_LIMIT * counts_apart)))

    def pin(self, cores: Sequence[int]) -> None:
        """For what runs, and for the commands that follow."""
        with self._sending:
            self._control.send(CORES + marshal.dumps(list(cores)))

    def cpu_seconds(self) -> float:
        """Raises OSError or ValueError if the server is gone, or slow to answer."""
        with self._asking(USAGE, _USAGE_PATIENCE) as channel:
            return int(channel.recv(32)) / os.sysconf("SC_CLK_TCK")

    def memory_kills(self) -> int:
        with self._sending, suppress(OSError, ValueError):
            waiting = select.poll()
            waiting.register(self._control, select.POLLIN)
            while waiting.poll(0) and self._control.recv(len(OUT_OF_MEMORY)):
                self._memory_kills += 1
        return self._memory_kills

    def run(
        self,
        command: str,
        *,
        timeout: float,
        environment: Mapping[str, str],
        directory: str,
        directory_required: bool,
        is_workdir: bool,
        stdin: IO[bytes] | None,
    ) -> ExecResult:
        """Raises OSError if the server is gone. A directory that is not required gives way to `/`."""
        started = time.monotonic()
        variables = {_encode(name): _encode(value) for name, value in environment.items()}
        header = marshal.dumps((variables, _encode(directory), directory_required, is_workdir))
        with ExitStack() as kept:
            with ExitStack() as handed_over:
                channel, server_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
                kept.enter_context(channel)
                handed_over.enter_context(server_channel)
                output, stdout = os.pipe()
                kept.callback(os.close, output)
                handed_over.callback(os.close, stdout)
                os.set_blocking(output, False)
                # Opening /dev/stdout checks the pipe's mode, and the sandbox may run under another uid.
                os.fchmod(stdout, 0o622)
                request = handed_over.enter_context(tempfile.TemporaryFile())
                request.write(header + _encode(command))
                request.seek(0)
                stdin = stdin or handed_over.enter_context(open(os.devnull, "rb"))
                descriptors = [server_channel.fileno(), output, stdout, stdin.fileno(), request.fileno()]
                with self._sending:
                    socket.send_fds(self._control, [b"%d" % len(header)], descriptors)
            reply, text = _collect(channel, output, started + timeout)
        duration = time.monotonic() - started
        # The socket holds only so many unread messages.
        self.memory_kills()
        if reply == KILLED:
            return ExecResult(TIMEOUT_EXIT_CODE, text, duration, timed_out=True)
        if not reply.isdigit() or int(reply) > 255:
            raise SandboxError(f"The sandbox's command server sent {reply!r} in place of an exit code.")
        return ExecResult(int(reply), text, duration)

    def open_port(self) -> socket.socket:
        """A socket that listens on the sandbox's loopback. Raises OSError if the server is gone."""
        with self._asking(LISTEN, _PATIENCE) as channel:
            _, descriptors, _, _ = socket.recv_fds(channel, len(LISTEN), 1)
        if not descriptors:
            raise ConnectionError("its command server opened no port")
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])

    @contextmanager
    def _asking(self, question: bytes, patience: float) -> Iterator[socket.socket]:
        """The channel on which the answer comes."""
        channel, server_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with channel:
            with server_channel, self._sending:
                socket.send_fds(self._control, [question], [server_channel.fileno()])
            channel.settimeout(patience)
            yield channel

    def close(self) -> None:
        """Makes the server exit, and with it the sandbox."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self.memory_kills()
        with self._sending:
            self._control.close()
        self.server_end.close()


def _collect(channel: socket.socket, output: int, deadline: float) -> tuple[bytes, str]:
    buffer = OutputBuffer()
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    poll.register(output, select.POLLIN)
    killing = False
    while True:
        ready = dict(poll.poll(1000 * min(max(deadline - time.monotonic(), 0), _PATIENCE)))
        if channel.fileno() in ready:
            break
        if output in ready:
            with suppress(BlockingIOError):
                if chunk := os.read(output, 65536):
                    buffer.write(chunk)
                else:
                    poll.unregister(output)
        if time.monotonic() >= deadline:
            if killing:
                raise TimeoutError("its command server does not answer")
            channel.send(KILL)
            killing, deadline = True, time.monotonic() + _PATIENCE
    reply = channel.recv(16)
    if not reply:
        raise ConnectionError("its command server exited")
    # Only what is in the pipe now: a background process may write for ever.
    (waiting,) = struct.unpack("i", fcntl.ioctl(output, termios.FIONREAD, bytes(4)))
    with suppress(BlockingIOError):
        buffer.write(os.read(output, waiting))
    return reply, buffer.text()


def _encode(text: str) -> bytes:
    """File names get their original bytes back. JSON can carry other lone surrogates, which stand for nothing."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


# A command in a local sandbox that the user talks to.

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


def _await_any(events: Mapping[int, int]) -> list[int]:
    """The descriptors that are ready. `select` takes none above 1023."""
    poll = select.poll()
    for descriptor, event in events.items():
        poll.register(descriptor, event)
    return [descriptor for descriptor, _ in poll.poll()]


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
            ended = self._ended in _await_any({self._output: select.POLLIN, self._ended: select.POLLIN})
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
            while data and self._ended not in _await_any({self._input: select.POLLOUT, self._ended: select.POLLIN}):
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
