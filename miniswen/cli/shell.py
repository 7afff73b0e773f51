"""Shells that run the model's commands, as children of this process or in a container."""

from __future__ import annotations

import fcntl
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from miniswen.output import OutputBuffer
from miniswen.protocols import Failure, Output

# Keeps this process's secrets from the commands that it runs.

_SECRET_NAME = re.compile(r"(?:^|_)(?:API)?KEYS?(?:_|$)|TOKEN(?!IZER)|SECRET|PASSWORD|CREDENTIAL|JWT", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/@\s]*:[^/@\s]+@")
_PR_SET_DUMPABLE = 4
_ENVIRONMENT_BOUNDS = slice(47, 49)


def environment_without_keys() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if not _SECRET_NAME.search(name) and not _URL_WITH_PASSWORD.search(value)
    }


def conceal_own_environment() -> None:
    """Blank what /proc shows of it, which root could read even from a process that cannot be traced."""
    with suppress(OSError, ImportError):
        import ctypes

        start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ENVIRONMENT_BOUNDS])
        # Setting a variable again moves it out of that block.
        for name, value in os.environ.items():
            with suppress(OSError, ValueError):
                os.putenv(name, value)
        ctypes.memset(start, 0, end - start)
    forbid_tracing()


def forbid_tracing() -> None:
    """Keep processes of the same user out of this one's memory and descriptors, where the system can."""
    with suppress(OSError, ImportError):
        import ctypes

        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))


# The `Shell` that runs commands as children of this process.

# An argument holds at most 128 KiB, and `pkill -f` would find the command's own text there.
_READ_AND_RUN = """IFS= read -rd '' BASH_EXECUTION_STRING; exec </dev/null; eval -- "$BASH_EXECUTION_STRING\""""
_TIMED_OUT = 124
_CANNOT_START = 126
_CHUNK = 65536


class LocalShell:
    def __init__(self, workdir: str, environment: Mapping[str, str]) -> None:
        self._workdir = workdir
        self._environment = environment

    def run(self, command: str, timeout: float, environment: dict[str, str]) -> Output:
        try:
            with _anonymous_file() as script:
                script.write(command.encode(errors="replace"))
                script.seek(0)
                process = subprocess.Popen(
                    ["bash", "-c", _READ_AND_RUN],
                    stdin=script,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    cwd=self._workdir,
                    env={**self._environment, **environment},
                    start_new_session=True,
                )
        except OSError as error:
            # An earlier command can cause this, by removing the workdir for one.
            return Output(_CANNOT_START, f"cannot start the command: {error}\n")
        return collect(process, timeout, lambda: _kill_group(process))


def collect(process: subprocess.Popen[bytes], timeout: float, kill: Callable[[], None]) -> Output:
    """Wait for `process` itself, not for what it leaves in the background. `kill` ends it when time is up."""
    assert process.stdout
    pipe, buffer = process.stdout.fileno(), OutputBuffer()
    deadline = time.monotonic() + timeout
    watched = [pipe]
    try:
        while not _has_ended(process) and time.monotonic() < deadline:
            if select.select(watched, [], [], 0.05 if watched else 0.002)[0]:
                chunk = os.read(pipe, _CHUNK)
                buffer.write(chunk)
                watched = watched if chunk else []
    finally:
        cut_off = process.returncode is None
        if cut_off:
            kill()
    code = process.wait()
    if pending := int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder):
        buffer.write(os.read(pipe, pending))
    threading.Thread(target=_discard, args=(process.stdout,), daemon=True).start()
    return Output(_TIMED_OUT if cut_off else code if code >= 0 else 128 - code, buffer.text(), cut_off)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _anonymous_file() -> IO[bytes]:
    """In memory where possible, so that a command which fills or removes /tmp does not stop the next."""
    return open(os.memfd_create("command"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    if os.getpid() != 1:
        return process.poll() is not None
    # The first process of a jail or a container must also bury every orphan.
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == process.pid:
                process.returncode = os.waitstatus_to_exitcode(child[1])
    return process.returncode is not None


def _discard(pipe: IO[bytes]) -> None:
    """Background processes may write on, and must neither block nor get SIGPIPE."""
    with pipe:
        while os.read(pipe.fileno(), _CHUNK):
            pass


# The `Shell` that runs commands in a Docker container that is already up.

_PATIENCE = 60
# Killing `docker exec` leaves its command running, so the command is killed from inside once its input closes.
# The second `cat` takes what background processes write after Docker has stopped listening.
_SUPERVISE = """
IFS= read -rd '' command
exec 3<&0 2>/dev/null > >(cat; exec cat >/dev/null)
set -m
bash -c "$0" < <(printf %s "$command") 2>&1 3<&- &
job=$!
{ read -r <&3; kill -KILL -- "-$job"; } >/dev/null &
watcher=$!
set +m
wait "$job"
code=$?
kill -KILL "$watcher"
exit "$code"
"""


class ContainerShell:
    def __init__(self, container: str, workdir: str | None) -> None:
        self._container = container
        self._options = ["--workdir", workdir] if workdir else []
        if (probe := self._exec("true", _PATIENCE, {})).exit_code:
            raise Failure(f"cannot run bash in container {container}: {probe.text.strip()[:500]}")

    def run(self, command: str, timeout: float, environment: dict[str, str]) -> Output:
        output = self._exec(command, timeout, environment)
        if output.exit_code and not self._is_running():
            raise Failure(f"container {self._container} is no longer running")
        return output

    def _exec(self, command: str, timeout: float, environment: dict[str, str]) -> Output:
        options = [*self._options, *(f"--env={name}={value}" for name, value in environment.items())]
        process = _docker("exec", "-i", *options, "--", self._container, "bash", "-c", _SUPERVISE, _READ_AND_RUN)
        feed = process.stdin
        assert feed

        def kill() -> None:
            with suppress(BrokenPipeError):
                feed.close()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                _kill_group(process)

        with suppress(BrokenPipeError):
            feed.write(command.encode(errors="replace") + b"\0")
            feed.flush()
        output = collect(process, timeout, kill)
        with suppress(BrokenPipeError):
            feed.close()
        return output

    def _is_running(self) -> bool:
        process = _docker("container", "inspect", "--format={{.State.Running}}", "--", self._container)
        return "true" in process.communicate()[0].decode(errors="replace").split()


def _docker(*arguments: str) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(
            ["docker", *arguments], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        raise Failure(f"--docker needs the docker command: {error}") from None
