"""Tells whether a disk is full. A write fails a little before the last byte is taken, so nearly full counts."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_lemans.errors import ConfigError

PATIENCE = 60.0
"""Seconds that a trial waits for room before it stops the run."""

_SPARE_BYTES = 32 * 2**20
_SPARE_FILES = 100


class Room(NamedTuple):
    free_bytes: float
    full: bool


def room_at(path: Path) -> Room:
    """A file system that states no size, or cannot be asked, is never full."""
    try:
        disk = os.statvfs(path)
    except OSError:
        return Room(float("inf"), full=False)
    free = disk.f_bavail * disk.f_frsize if disk.f_blocks else float("inf")
    no_bytes = free < min(_SPARE_BYTES, disk.f_blocks * disk.f_frsize / 20)
    return Room(free, no_bytes or disk.f_favail < min(_SPARE_FILES, disk.f_files / 20))


def await_room(folders: Sequence[Path]) -> None:
    """Without the wait, a disk that is full for a moment would void every trial that is left."""
    deadline = time.monotonic() + PATIENCE
    while full := [folder for folder in folders if room_at(folder).full]:
        if time.monotonic() >= deadline:
            raise ConfigError(f"the disk that holds {full[0]} is full. Make room, then go on with --lemans-resume")
        time.sleep(0.1)
