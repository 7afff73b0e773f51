"""Keeps this process's secrets from the commands that it runs."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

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
