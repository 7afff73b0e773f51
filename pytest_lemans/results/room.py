"""Tells whether a disk is full. A write fails a little before the last byte is taken, so nearly full counts."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from pytest_lemans.errors import ConfigError

PATIENCE = 60.0
"""Seconds that a trial waits for room before it stops the run."""

COMPLAINT = "No space left on device"
"""Anyone can print it, so it is believed only where room is low."""

_SPARE_BYTES = 32 * 2**20
_SPARE_FILES = 100
_ONE_LARGE_WRITE = 256 * 2**20


class Room(NamedTuple):
    free_bytes: float
    full: bool

    @classmethod
    def of(cls, block_size: int, blocks: int, free_blocks: int, files: int, free_files: int) -> Self:
        """A file system that states no size is never full."""
        free = free_blocks * block_size if blocks else float("inf")
        return cls(
            free, free < min(_SPARE_BYTES, blocks * block_size / 20) or free_files < min(_SPARE_FILES, files / 20)
        )

    @property
    def low(self) -> bool:
        """A program may have run out of room here, and removed what it had written."""
        return self.free_bytes < _ONE_LARGE_WRITE


def room_at(path: Path) -> Room:
    try:
        disk = os.statvfs(path)
    except OSError:
        return Room(float("inf"), full=False)
    return Room.of(disk.f_frsize, disk.f_blocks, disk.f_bavail, disk.f_files, disk.f_favail)


def await_room(folders: Sequence[Path]) -> None:
    """Without the wait, a disk that is full for a moment would void every trial that is left."""
    deadline = time.monotonic() + PATIENCE
    while full := [folder for folder in folders if room_at(folder).full]:
        if time.monotonic() >= deadline:
            raise ConfigError(f"the disk that holds {full[0]} is full. Make room, then go on with --lemans-resume")
        time.sleep(0.1)
