"""The `Shell` that runs commands as children of this process."""

from __future__ import annotations

import fcntl
import os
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
from typing import IO

from miniswen.output import OutputBuffer
from miniswen.protocols import Output

# An argument holds at most 128 KiB, and `pkill -f` would find the command's own text there.
READ_AND_RUN = """IFS= read -rd '' BASH_EXECUTION_STRING; exec </dev/null; eval -- "$BASH_EXECUTION_STRING\""""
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
                    ["bash", "-c", READ_AND_RUN],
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
        return collect(process, timeout, lambda: kill_group(process))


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


def kill_group(process: subprocess.Popen[bytes]) -> None:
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
