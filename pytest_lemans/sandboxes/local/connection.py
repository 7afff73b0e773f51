"""The harness's side of the command server. It trusts no reply to come, or to make sense."""

import fcntl
import marshal
import os
import select
import socket
import struct
import tempfile
import termios
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO

from miniswen.output import OutputBuffer
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.local.server import KILL, KILLED, LISTEN, OUT_OF_MEMORY, READY
from pytest_lemans.sandboxes.protocol import TIMEOUT_EXIT_CODE, ExecResult

_PATIENCE = 60.0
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

    def limit(self, cores: Sequence[int], megabytes: int | None) -> None:
        """For the commands that follow. Without cores they get all, and without megabytes any amount."""
        with self._sending:
            self._control.send(marshal.dumps((list(cores), 1024 * (megabytes or 0))))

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
        channel, server_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with channel:
            with server_channel, self._sending:
                socket.send_fds(self._control, [LISTEN], [server_channel.fileno()])
            channel.settimeout(_PATIENCE)
            _, descriptors, _, _ = socket.recv_fds(channel, len(LISTEN), 1)
        if not descriptors:
            raise ConnectionError("its command server opened no port")
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])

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
