"""Makes SIGTERM act as Ctrl-C does, so that trials are cancelled and reported instead of lost."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupts:
    """One request to stop can arrive twice, through the process group and from a parent. The echo is ignored."""

    def __init__(self, *, impatient: bool) -> None:
        """With `impatient`, a second Ctrl-C does interrupt the clean-up of the first."""
        self._impatient = impatient
        self._stopping = False
        self._held = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
        before = {number: signal.getsignal(number) for number in numbers}
        before = {number: handler for number, handler in before.items() if handler not in (signal.SIG_IGN, None)}
        for number in before:
            signal.signal(number, self._interrupt)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def hold(self) -> None:
        """Only the report is left to do, and nothing may cut that short."""
        self._held = True

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._held or (self._stopping and not (self._impatient and number == signal.SIGINT)):
            return
        self._stopping = True
        raise KeyboardInterrupt
