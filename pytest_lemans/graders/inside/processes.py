"""What Linux offers for finding and binding processes."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Iterator

SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVILEGES = 36, 38


def prctl(option: int, value: int) -> None:
    """Raises ImportError on a Python that was built without ctypes."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl failed")


def statuses() -> Iterator[tuple[int, dict[bytes, list[bytes]]]]:
    """Each process, with the fields of its /proc/PID/status."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/status", "rb") as file:
                lines = [line.split() for line in file]
        except OSError:
            continue
        if lines:
            yield int(name), {words[0].rstrip(b":"): words[1:] for words in lines if words}


def children(parent: int) -> list[int]:
    return [pid for pid, status in statuses() if int(status[b"PPid"][0]) == parent]


def end_descendants() -> None:
    """A subreaper inherits the children of each process that it kills, until there are none."""
    with contextlib.suppress(ChildProcessError, PermissionError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for pid in children(os.getpid()):
                os.kill(pid, signal.SIGKILL)
