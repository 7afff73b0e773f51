"""Carries the backends' progress lines to the board, since a worker's own write would land in the middle of it."""

import os
from contextlib import suppress

from pytest_lemans.session.journal import Journal

_FILE = "notices"


def post(journal: Journal, line: str) -> bool:
    """False if no board is up to take it."""
    try:
        with open(os.open(journal.folder / _FILE, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            file.write(f"{line}\n".encode())
    except OSError:
        return False
    return True


class Notices:
    def __init__(self, journal: Journal) -> None:
        self._path = journal.folder / _FILE
        self._path.touch()
        self._file = self._path.open("rb")
        self._unfinished = b""

    def take(self) -> list[str]:
        *lines, self._unfinished = (self._unfinished + self._file.read()).split(b"\n")
        return [line.decode(errors="replace") for line in lines]

    def close(self) -> list[str]:
        """Returns the last ones."""
        with suppress(OSError):
            self._path.unlink()
        with self._file:
            return self.take()
