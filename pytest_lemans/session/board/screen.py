"""Keeps a few changing lines below the cursor, which stays where ordinary output left it.

So no line is ever counted backwards, which a resize would spoil, and a run that is killed leaves no mode to undo.
"""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TextIO

_DOWN = "\x1bD"  # Keeps the column, and scrolls at the bottom.
_ENTER = "\x1b7\x1b[?25l\x1b[?7l"  # Remember the cursor, hide it, do not wrap.
_LEAVE = "\x1b[?7h\x1b8\x1b[?25h"
_CLEAR_LINE = "\x1b[K"
_CLEAR_BELOW = "\x1b[J"


def interactive(terminal: bool, environment: Mapping[str, str]) -> bool:
    """The gem's rule for the live board."""
    refused = any(
        environment.get(name) == value for name, value in (("NONINTERACTIVE", "1"), ("CI", "true"), ("TERM", "dumb"))
    )
    return terminal and (environment.get("FORCE_INTERACTIVE") == "1" or not refused)


class Screen:
    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._lock = threading.RLock()
        self._shown: Sequence[str] = ()
        self._open_line = ""

    def size(self) -> tuple[int, int]:
        """The columns and lines that the board may use."""
        columns = lines = 0
        with suppress(OSError, ValueError):
            columns, lines = os.get_terminal_size(self._terminal.fileno())
        return (columns or 80) - 1, (lines or 24) - 2

    def draw(self, lines: Sequence[str]) -> None:
        with self._lock:
            if not lines:
                self.clear()
            elif lines != self._shown:
                self._shown = lines
                room = f"{_DOWN * len(lines)}\x1b[{len(lines)}A"
                body = "".join(f"\r\n{_CLEAR_LINE}{line}" for line in lines)
                self._send(f"{room}{_ENTER}{_CLEAR_LINE}{body}{_CLEAR_BELOW}{_LEAVE}")

    def clear(self) -> None:
        with self._lock:
            if self._shown:
                self._send(_CLEAR_BELOW)
            self._shown = ()

    def say(self, lines: Sequence[str]) -> None:
        """Lines that stay. They go above a line that pytest has begun."""
        with self._lock:
            if lines:
                self._shown = ()
                self._send(f"\r{_CLEAR_BELOW}" + "".join(f"{line}\n" for line in lines) + self._open_line)

    def pass_on(self, text: str, file: TextIO) -> int:
        """Write to another file on this terminal."""
        with self._lock:
            self.clear()
            self._open_line = (self._open_line + text).rpartition("\n")[2].rpartition("\r")[2]
            written = file.write(text)
            file.flush()
            return written

    def _send(self, text: str) -> None:
        # A terminal that has gone must not end the run.
        with suppress(OSError, ValueError):
            self._terminal.write(text)
            self._terminal.flush()


class SharedFile:
    """Stands in for pytest's output, so that the board steps aside for each write."""

    def __init__(self, file: TextIO, screen: Screen) -> None:
        self._file = file
        self._screen = screen

    def write(self, text: str) -> int:
        return self._screen.pass_on(text, self._file)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
