"""Work that a trial may have to walk away from, and cancelling a trial.

A signal interrupts only the main thread. A trial on another gets its `KeyboardInterrupt` from its next wait here.
"""

import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

# A signal that the kernel hands to another thread is acted on only when the main one wakes.
_MAIN_THREAD_NAP = 0.2
_NAP = 3600


class Cancellation:
    """It interrupts once, so that the trial can still store its work and stop its sandboxes."""

    def __init__(self) -> None:
        self._asked: Future[None] = Future()
        self.is_abandoned = False
        """Nobody waits for the trial any more, and its sandboxes may be removed under it."""

    @property
    def is_asked(self) -> bool:
        return self._asked.done()

    def ask(self) -> None:
        if not self.is_asked:
            self._asked.set_result(None)

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """By this thread."""
        token, own = _CANCELLED.set(self._asked), _OWN.set(self)
        try:
            yield
        finally:
            _CANCELLED.reset(token)
            _OWN.reset(own)


_CANCELLED: contextvars.ContextVar[Future[None] | None] = contextvars.ContextVar("cancelled", default=None)
_OWN: contextvars.ContextVar[Cancellation | None] = contextvars.ContextVar("own", default=None)


def is_abandoned() -> bool:
    return bool((own := _OWN.get()) and own.is_abandoned)


def heed_cancellation() -> None:
    if (asked := _CANCELLED.get()) and asked.done():
        _CANCELLED.set(None)
        raise KeyboardInterrupt


def in_background(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's threads, this one cannot keep the process from exiting. What it prints is the trial's."""
    future: Future[T] = Future()

    def run() -> None:
        _CANCELLED.set(None)
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def wait_awake(future: Future[Any], seconds: float = math.inf) -> bool:
    """Returns whether it is done."""
    deadline = time.monotonic() + seconds
    nap = _MAIN_THREAD_NAP if threading.current_thread() is threading.main_thread() else _NAP
    while not future.done() and (left := deadline - time.monotonic()) > 0:
        heed_cancellation()
        wait([future, *filter(None, [_CANCELLED.get()])], min(left, nap), FIRST_COMPLETED)
    return future.done()


def pause(seconds: float) -> None:
    wait_awake(Future(), seconds)


def interruptibly(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """The work's own waits are interrupted too. `undo` is given what it comes to if it ends all the same."""
    if not (asked := _CANCELLED.get()):
        return work()

    def heeding() -> T:
        _CANCELLED.set(asked)
        return work()

    heed_cancellation()
    working = in_background(heeding)
    try:
        wait_awake(working)
    except KeyboardInterrupt:
        if undo:
            working.add_done_callback(lambda done: done.exception() or undo(done.result()))
            # Most work is brief, and the run is about to look for what is left of it.
            wait([working], 5)
        raise
    if isinstance(working.exception(), KeyboardInterrupt):
        heed_cancellation()
    return working.result()
