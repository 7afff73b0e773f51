"""Copies bytes between the user's terminal and the sandbox's. The sandbox never holds the user's own."""

import os
import select
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from pytest_lemans.sandboxes.terminal import Terminal, WindowSize
from pytest_lemans.trial.background import in_background, wait_awake

HUNG_UP = 129
_STDIN, _STDOUT = 0, 1
_TICK = 0.05
_USUAL_SIZE = WindowSize(24, 80)
# What a program that was cut off leaves on: the second screen, mouse and focus reports, bracketed paste, cursor keys,
# the keypad, a hidden cursor and colours.
_PLAIN_MODES = (
    b"\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[?1l\x1b>\x1b[?25h\x1b[m"
)


def window_size() -> WindowSize | None:
    """None unless standard input is a terminal."""
    try:
        columns, rows = os.get_terminal_size(_STDIN)
    except OSError:
        return None
    return WindowSize(rows, columns) if rows and columns else _USUAL_SIZE


def converse(terminal: Terminal, size: WindowSize | None) -> int:
    """Returns the command's exit code."""
    over = threading.Event()
    with _raw_mode() if size else nullcontext():
        try:
            typing = in_background(lambda: _send_input(terminal, over, piped=size is None))
            showing = in_background(lambda: _show_output(terminal, over))
            while not showing.done():
                wait_awake(showing, _TICK)
                if size and typing.done():
                    return HUNG_UP
                if size and (now := window_size() or size) != size:
                    terminal.resize(size := now)
        finally:
            over.set()
    return showing.result()


def _send_input(terminal: Terminal, over: threading.Event, *, piped: bool) -> None:
    with suppress(OSError):
        while not over.is_set():
            if select.select([_STDIN], [], [], _TICK)[0] and not over.is_set():
                if not (data := os.read(_STDIN, 65536)):
                    break
                terminal.write(data)
    if piped and not over.is_set():
        terminal.end_input()


def _show_output(terminal: Terminal, over: threading.Event) -> int:
    while (data := terminal.read()) and not over.is_set():
        while data:
            select.select([], [_STDOUT], [])
            with suppress(BlockingIOError):
                data = data[os.write(_STDOUT, data) :]
    return terminal.wait()


@contextmanager
def _raw_mode() -> Iterator[None]:
    settings = termios.tcgetattr(_STDIN)
    try:
        tty.setraw(_STDIN, termios.TCSANOW)
        yield
    finally:
        with suppress(OSError, termios.error):
            termios.tcsetattr(_STDIN, termios.TCSANOW, settings)
            # Input that was meant for the sandbox must not run in the user's own shell.
            termios.tcflush(_STDIN, termios.TCIFLUSH)
            if os.isatty(_STDOUT) and select.select([], [_STDOUT], [], 1)[1]:
                os.write(_STDOUT, _PLAIN_MODES)
