"""Shares a machine's cores among sandboxes, across all the workers and runs of one user."""

import fcntl
import itertools
import os
import random
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pytest_lemans.sandboxes.base import cache_folder


class CoreLease:
    """The `count` cores that the fewest sandboxes have. `cores` is empty if that would be all of them.

    A core has a row of seats, each a lock file, so the kernel frees those of a process that dies.
    """

    def __init__(self, available: Collection[int], count: int) -> None:
        self.cores: list[int] = []
        self._seats: list[int] = []
        if not 0 < count < len(available):
            return
        # Other users and machines cannot see the seats. Chance keeps them from all starting on the same core.
        order = random.SystemRandom().sample(sorted(available), len(available))
        with suppress(OSError):
            self._take_seats(cache_folder("cores"), order, count)
        self.cores = sorted([*self.cores, *(core for core in order if core not in self.cores)][:count])

    def release(self) -> None:
        while self._seats:
            os.close(self._seats.pop())

    def _take_seats(self, folder: Path, order: list[int], count: int) -> None:
        for row in itertools.count():
            for core in order:
                if core not in self.cores and self._take(folder / f"{core}.{row}"):
                    self.cores.append(core)
                    if len(self.cores) == count:
                        return

    def _take(self, seat: Path) -> bool:
        self._seats.append(os.open(seat, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            fcntl.flock(self._seats[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._seats.pop())
            return False
        return True
