"""Runs commands in a container, and ends those that time out."""

import itertools
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from docker import APIClient
from docker.errors import APIError

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.base import unknown_user
from pytest_lemans.sandboxes.docker.channel import Channel
from pytest_lemans.sandboxes.docker.container import ROOT, script
from pytest_lemans.sandboxes.docker.engine import engine_errors
from pytest_lemans.sandboxes.marking import FIRST_MARK, functions, invocation
from pytest_lemans.sandboxes.protocol import TIMEOUT_EXIT_CODE, ExecResult
from pytest_lemans.text import printable, tail

_ENGINE_PATIENCE = 120.0
_WATCHER_PATIENCE = 10.0
_KILLED = 137
_NO_SUCH_USER = re.compile("unable to find (user|group)")


class ContainerShell:
    def __init__(self, api: APIClient, container: str) -> None:
        self._api = api
        self._container = container
        self.memory_kills = 0
        self._marks = itertools.count(FIRST_MARK)
        self._channels: set[Channel] = set()
        # Two killers at once would freeze each other.
        self._killing = threading.Lock()

    def run(self, command: str, timeout: float, env: Mapping[str, str], enter: str, user: str) -> ExecResult:
        began, mark = time.monotonic(), next(self._marks)
        with self._open(f"{invocation(command, mark, env, enter)}\nlemans_run", user) as channel:
            try:
                # The clock starts here, so that a busy engine does not use up the command's time.
                report = channel.report(time.monotonic() + timeout)
            except TimeoutError:
                self._kill(channel, mark, user)
                return ExecResult(TIMEOUT_EXIT_CODE, channel.output(), time.monotonic() - began, timed_out=True)
            channel.send(b"\n")
        duration = time.monotonic() - began
        exit_code = int(report) if report and report.isdecimal() else None
        if exit_code is None or exit_code == _KILLED:
            self._prove_alive()
        if exit_code is None:
            exit_code = self._status_of_killed_wrapper(channel)
        return ExecResult(exit_code, channel.output(), duration)

    def interrupt(self) -> None:
        for channel in self._channels.copy():
            channel.interrupt()

    @contextmanager
    def _open(self, lines: str, user: str = ROOT) -> Iterator[Channel]:
        """A shell that runs `lines`, once they have made their first report."""
        with engine_errors("running a command"):
            try:
                channel = Channel(self._api, self._container, f"{functions()}{script('command')}\n{lines}\n", user)
            except APIError as error:
                # Newer engines look the user up before they start anything.
                if _NO_SUCH_USER.search(str(error)):
                    raise unknown_user(user) from error
                raise
        self._channels.add(channel)
        try:
            with channel:
                try:
                    report = channel.report(time.monotonic() + _ENGINE_PATIENCE)
                except TimeoutError:
                    raise SandboxError(f"The container did not answer in {_ENGINE_PATIENCE:.0f} seconds.") from None
                if report is None:
                    reason = printable(tail(channel.output(), 500)) or "the engine closed the connection."
                    if _NO_SUCH_USER.search(reason):
                        raise unknown_user(user)
                    raise SandboxError(f"The container could not start bash: {reason}")
                yield channel
        finally:
            self._channels.discard(channel)
            self.memory_kills = max(self.memory_kills, channel.memory_kills)

    def _kill(self, channel: Channel, mark: int, user: str) -> None:
        with self._killing:
            channel.send(b"kill\n")
            if not _watcher_has_killed(channel):
                # The command has killed or frozen its watcher.
                channel.flush()
            elif user == ROOT:
                return
            # Another user's watcher cannot kill what sudo or a setuid program started.
            with self._open(f"lemans_kill_marked {mark}; lemans_report dead"):
                pass

    def _prove_alive(self) -> None:
        """A dying container looks like a killed command, and the engine lists it as running a little longer."""
        with self._open("lemans_report go"):
            pass

    def _status_of_killed_wrapper(self, channel: Channel) -> int:
        with engine_errors("reading a command's exit code"):
            state = self._api.exec_inspect(channel.exec_id)
        if state["Running"] or not state["ExitCode"]:
            raise SandboxError("The connection to the Docker engine broke during a command.")
        return int(state["ExitCode"])


def _watcher_has_killed(channel: Channel) -> bool:
    deadline = time.monotonic() + _WATCHER_PATIENCE
    with suppress(TimeoutError):
        while report := channel.report(deadline):
            if report == "dead":
                return True
    return False
