"""Tells a trial that is running from one that was killed. Both are `pending`, but only one's directory is locked."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

_held: dict[Path, int] = {}


def claim(directory: Path) -> None:
    """Until `release`, or the end of this process. A file system without locks must not fail the trial."""
    if directory not in _held:
        with suppress(OSError):
            _held[directory] = os.open(directory, os.O_RDONLY)
            fcntl.flock(_held[directory], fcntl.LOCK_SH)


def release(directory: Path) -> None:
    if (descriptor := _held.pop(directory, None)) is not None:
        os.close(descriptor)


def is_claimed(directory: Path) -> bool:
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
