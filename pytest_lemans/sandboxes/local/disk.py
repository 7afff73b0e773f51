"""Watches the disk that sandboxes share with the host.

A write that fails for want of room looks like the agent's mistake or a failed test, and may leave no trace.
"""

import threading
from pathlib import Path

from pytest_lemans.errors import SandboxError
from pytest_lemans.results.room import COMPLAINT, room_at

_FASTEST_WRITER = 2 * 2**30
"""Bytes a second. The disk is looked at again before such a writer could have filled it."""


class DiskWatch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._was_full = False
        self._was_low = False
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def require_room(self, output: str) -> None:
        """Raise if the disk has ever been full. `output` is that of the command which has just ended."""
        self._look()
        if self._was_low and COMPLAINT in output:
            self._was_full = True
        if self._was_full:
            raise SandboxError(
                f"The disk that holds {self._folder} was full while the sandbox ran. Make room, or set TMPDIR."
            )

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(max(self._look() / _FASTEST_WRITER, 0.01), 1)):
            pass

    def _look(self) -> float:
        room = room_at(self._folder)
        if room.full:
            self._was_full = True
        if room.low:
            self._was_low = True
        return room.free_bytes
