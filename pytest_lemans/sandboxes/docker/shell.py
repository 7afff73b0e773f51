"""Runs commands in a container, and ends those that time out.

The engine takes far longer to start a shell than most commands take, so root's shell may stay for the next command. It
stays only while nothing else runs in the container, obeys only a secret that it never prints, and starts bash anew from
the container's files. So an earlier command has no more say over a later one than it has by changing those files.
"""

import itertools
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from docker import APIClient
from docker.errors import APIError

from miniswen.output import OutputBuffer
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.common import (
    FIRST_MARK,
    bash_script,
    functions,
    invocation,
    unknown_user,
)
from pytest_lemans.sandboxes.docker.container import ROOT
from pytest_lemans.sandboxes.docker.engine import FRAME_HEADER, STDOUT, engine_errors, socket_of
from pytest_lemans.sandboxes.protocol import TIMEOUT_EXIT_CODE, ExecResult
from pytest_lemans.text import printable, tail

CHUNK = 65536
_REPORT_WIDTH, _KILLS_WIDTH = 4, 5
_SEND_TIMEOUT = 120.0

# The script comes through standard input, which has no size limit and is hidden from `ps` and `pkill -f`.
# With -p, this shell skips the image's BASH_ENV.
_SHELL = ["bash", "-pc", 'LC_ALL=C read -rN "$1" && eval "$REPLY"', "bash"]


class Channel:
    """Sends a script, then separates its reports (see scripts/command.sh) from its output."""

    def __init__(self, api: APIClient, container: str, script: str, user: str) -> None:
        sent = self._begin(script)
        self._frames = bytearray()
        self.memory_kills = 0
        """The container's, as of the latest report."""
        # The engine starts nothing in a folder that has been removed, as the image's own may have been.
        command = [*_SHELL, str(len(sent))]
        self.exec_id = api.exec_create(container, command, stdin=True, user=user, workdir="/")["Id"]
        self._stream: Any = api.exec_start(self.exec_id, socket=True)
        self._socket = socket_of(self._stream)
        self.send(sent)

    def resume(self, script: str) -> None:
        """For a shell that has reported that it stays."""
        secret, sent = self._secret, self._begin(script)
        self.send(b"%s %d\n%s" % (secret, len(sent), sent))

    def close(self) -> None:
        self.interrupt()
        with suppress(OSError):
            self._stream._response.close()
            self._socket.close()

    def send(self, data: bytes) -> None:
        """A failure shows in the next `report`."""
        with suppress(OSError):
            self._socket.settimeout(_SEND_TIMEOUT)
            self._socket.sendall(data)

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def report(self, deadline: float) -> str | None:
        """The next report, or None if the connection has ended. Raises `TimeoutError` at the deadline."""
        length = len(self._token) + _REPORT_WIDTH + _KILLS_WIDTH
        while True:
            start = self._unsorted.find(self._token)
            self._keep(start if start >= 0 else max(0, len(self._unsorted) - length))
            if start >= 0 and len(self._unsorted) >= length:
                report = self._unsorted[len(self._token) : length - _KILLS_WIDTH]
                if (kills := self._unsorted[length - _KILLS_WIDTH : length].strip()).isdigit():
                    self.memory_kills = int(kills)
                del self._unsorted[:length]
                return report.decode(errors="replace").strip()
            if not self._receive(deadline):
                self._keep(len(self._unsorted))
                return None

    def output(self) -> str:
        """All that came before the latest report."""
        return self._output.text()

    def flush(self) -> None:
        """Count what was held back as output, once no further report is expected."""
        self._keep(len(self._unsorted))

    def _begin(self, script: str) -> bytes:
        self._token, self._secret = secrets.token_hex(16).encode(), secrets.token_hex(16).encode()
        self._output = OutputBuffer()
        self._unsorted = bytearray()
        return b"lemans_token=%s lemans_secret=%s\n%s" % (self._token, self._secret, script.encode(errors="replace"))

    def _keep(self, size: int) -> None:
        self._output.write(bytes(self._unsorted[:size]))
        del self._unsorted[:size]

    def _receive(self, deadline: float) -> bool:
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError
        try:
            self._socket.settimeout(remaining)
            chunk = self._socket.recv(CHUNK)
        except TimeoutError:
            raise
        except OSError:
            return False
        self._frames += chunk
        while len(self._frames) >= FRAME_HEADER.size:
            stream, size = FRAME_HEADER.unpack_from(self._frames)
            end = FRAME_HEADER.size + size
            if len(self._frames) < end:
                break
            # The command's two streams are merged; the other one holds the wrapper's remarks, such as "Killed".
            if stream == STDOUT:
                self._unsorted += self._frames[FRAME_HEADER.size : end]
            del self._frames[:end]
        return bool(chunk)


_ENGINE_PATIENCE = 120.0
_WATCHER_PATIENCE = 10.0
KILLED = 137
_STAYS = "+"
_NO_SUCH_USER = re.compile("unable to find (user|group)")


class ContainerShell:
    def __init__(self, api: APIClient, container: str) -> None:
        self._api = api
        self._container = container
        self.memory_kills = 0
        self._marks = itertools.count(FIRST_MARK)
        self._channels: set[Channel] = set()
        self._may_keep = True
        self._kept: Channel | None = None
        self._calls = 0
        self._keeping = threading.Lock()
        # Two killers at once would freeze each other.
        self._killing = threading.Lock()

    def run(self, command: str, timeout: float, env: Mapping[str, str], enter: str, user: str) -> ExecResult:
        began, mark = time.monotonic(), next(self._marks)
        may_stay = user == ROOT and self._may_keep
        script = _script(f"{invocation(command, mark, env, enter)}\nlemans_run {'stay' if may_stay else ''}")
        with self._counted(), ExitStack() as ending:
            channel = (may_stay and self._resume(script)) or self._open(script, user)
            ending.callback(self._close, channel)
            try:
                # The clock starts here, so that a busy engine does not use up the command's time.
                report = channel.report(time.monotonic() + timeout) or ""
            except TimeoutError:
                self._kill(channel, mark, user)
                return ExecResult(TIMEOUT_EXIT_CODE, channel.output(), time.monotonic() - began, timed_out=True)
            output, status = channel.output(), report.removeprefix(_STAYS)
            self.memory_kills = max(self.memory_kills, channel.memory_kills)
            if may_stay and status != report and status.isdecimal() and self._keep(channel):
                ending.pop_all()
            else:
                channel.send(b"\n")
        duration = time.monotonic() - began
        exit_code = int(status) if status.isdecimal() else None
        if exit_code is None or exit_code == KILLED:
            self._prove_alive()
        if exit_code is None:
            exit_code = self._status_of_killed_wrapper(channel)
        return ExecResult(exit_code, output, duration)

    def keep_none(self) -> None:
        """From now on, each command has a shell from the engine, and none waits between two commands."""
        with self._keeping:
            self._may_keep, kept, self._kept = False, self._kept, None
        if kept:
            kept.send(b"\n")
            self._close(kept)

    def interrupt(self) -> None:
        self.keep_none()
        for channel in self._channels.copy():
            channel.interrupt()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        with self._keeping:
            self._calls += 1
        try:
            yield
        finally:
            with self._keeping:
                self._calls -= 1

    def _keep(self, channel: Channel) -> bool:
        """Not beside another call, whose command the shell may not have seen yet."""
        with self._keeping:
            if self._may_keep and self._calls == 1 and not self._kept:
                self._kept = channel
            return self._kept is channel

    def _resume(self, script: str) -> Channel | None:
        """None if no shell was kept, or it has ended. The command has not begun then."""
        with self._keeping:
            channel, self._kept = self._kept, None
        if not channel:
            return None
        channel.resume(script)
        return channel if self._has_begun(channel) else None

    def _open(self, script: str, user: str = ROOT) -> Channel:
        """A new shell that runs `script`, once that has made its first report."""
        with engine_errors("running a command"):
            try:
                channel = Channel(self._api, self._container, script, user)
            except APIError as error:
                # Newer engines look the user up before they start anything.
                if _NO_SUCH_USER.search(str(error)):
                    raise unknown_user(user) from error
                raise
        self._channels.add(channel)
        if self._has_begun(channel):
            return channel
        reason = printable(tail(channel.output(), 500)) or "the engine closed the connection."
        if _NO_SUCH_USER.search(reason) or self._lacks(user):
            raise unknown_user(user)
        raise SandboxError(f"The container could not start bash: {reason}")

    def _has_begun(self, channel: Channel) -> bool:
        """Closes one that has not."""
        report = None
        try:
            report = channel.report(time.monotonic() + _ENGINE_PATIENCE)
        except TimeoutError:
            raise SandboxError(f"The container did not answer in {_ENGINE_PATIENCE:.0f} seconds.") from None
        finally:
            if report is None:
                self._close(channel)
        return report is not None

    def _close(self, channel: Channel) -> None:
        channel.close()
        self._channels.discard(channel)
        self.memory_kills = max(self.memory_kills, channel.memory_kills)

    def _lacks(self, user: str) -> bool:
        """The engine may close the connection before it has said so."""
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", user.partition(":")[0]):
            return False
        return self.run(f"id -u {user.partition(':')[0]}", _ENGINE_PATIENCE, {}, ":", ROOT).exit_code == 1

    def _kill(self, channel: Channel, mark: int, user: str) -> None:
        with self._killing:
            channel.send(b"kill\n")
            if not _watcher_has_killed(channel, user):
                # The command has killed or frozen its watcher.
                channel.flush()
            elif user == ROOT:
                return
            # Another user's watcher cannot kill what sudo or a setuid program started.
            self._close(self._open(_script(f"lemans_kill_marked {mark}; lemans_report dead")))

    def _prove_alive(self) -> None:
        """A dying container looks like a killed command, and the engine lists it as running a little longer."""
        self._close(self._open(_script("lemans_report go")))

    def _status_of_killed_wrapper(self, channel: Channel) -> int:
        with engine_errors("reading a command's exit code"):
            state = self._api.exec_inspect(channel.exec_id)
        if state["Running"] or not state["ExitCode"]:
            raise SandboxError("The connection to the Docker engine broke during a command.")
        return int(state["ExitCode"])


def _script(lines: str) -> str:
    return f"{functions()}{bash_script(__file__, 'command')}\n{lines}\n"


def _watcher_has_killed(channel: Channel, user: str) -> bool:
    deadline = time.monotonic() + _WATCHER_PATIENCE
    with suppress(TimeoutError):
        while report := channel.report(deadline):
            # A shell that would stay has found nothing left to kill.
            if report == "dead" or (user == ROOT and report.startswith(_STAYS)):
                return True
    return False
