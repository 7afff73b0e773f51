"""Turns the signals that end a program into one exception, so that the sandbox is removed first."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


@contextmanager
def ending_once() -> Iterator[Callable[[], None]]:
    """Only the first signal raises `Signalled`. Yields a function after which none does."""
    armed = True

    def disarm() -> None:
        nonlocal armed
        armed = False

    def end(number: int, _: object) -> None:
        if armed:
            disarm()
            raise Signalled(number)

    heeded = [number for number in _ENDING if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, end) for number in heeded}
    try:
        yield disarm
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
