"""Keeps many trials in flight in one pytest process, each inside its own item, on a thread of its own.

pytest is not safe on threads. So one item at a time is inside pytest, and it steps out only while its trial runs.
"""

import io
import logging
import queue
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import pytest
from _pytest import runner
from _pytest.capture import CaptureIO, CaptureResult
from _pytest.logging import LogCaptureHandler, catching_logs

from pytest_lemans.waiting import Cancellation

_SECONDS_TO_STOP = 10
"""How long cancelled trials are waited for once none is ending any more. The run then removes their sandboxes."""
_NAP = 0.2
_SWITCH_SECONDS = 0.0005
"""A thread whose command has ended waits this long behind a busy one. Python's usual 5 ms leave the cores idle."""


# What an item prints, whichever of its threads does it.


class _Output:
    """Stands in for pytest's capture while one item is inside pytest."""

    def __init__(self, *, tee: bool) -> None:
        self.streams = {"stdout": CaptureIO(), "stderr": CaptureIO()}
        self.tee = tee
        self._is_on = False

    def is_started(self) -> bool:
        return self._is_on

    def resume_capturing(self) -> None:
        self._is_on = True

    def suspend_capturing(self, in_: bool = False) -> None:
        self._is_on = False

    def readouterr(self) -> CaptureResult[str]:
        taken, self.streams = self.streams, {name: CaptureIO() for name in self.streams}
        return CaptureResult(taken["stdout"].getvalue(), taken["stderr"].getvalue())


class _Stream:
    """Stands in for `sys.stdout` or `sys.stderr`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._real: io.TextIOWrapper = getattr(sys, name)

    def write(self, text: str) -> int:
        seat, target = _SEAT.get(), self._target()
        if target is not self._real and seat and seat.output.tee:
            self._real.write(text)
        return target.write(text)

    def fileno(self) -> int:
        return self._real.fileno()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)

    def _target(self) -> io.TextIOWrapper:
        seat = _SEAT.get()
        return seat.output.streams[self._name] if seat and seat.output.is_started() else self._real


class _Seat:
    """One item's share of what pytest keeps once for each process."""

    def __init__(self, session: pytest.Session, inside: threading.Lock) -> None:
        plugins, capture = session.config.pluginmanager, session.config.getoption("capture", "no")
        self.output = _Output(tee=capture == "tee-sys")
        self._inside = inside
        self._own: list[tuple[object, str, object]] = [(session, "_setupstate", runner.SetupState())]
        self._own += [(warnings, name, getattr(warnings, name)) for name in _WARNING_STATE]
        if capture != "no":
            self._own.append((plugins.get_plugin("capturemanager"), "_global_capturing", self.output))
        if logs := plugins.get_plugin("logging-plugin"):
            self._own += [(logs, name, self._handler(logs.formatter)) for name in ("caplog_handler", "report_handler")]

    def __enter__(self) -> None:
        self._inside.acquire()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        self._inside.release()

    @contextmanager
    def left(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def _swap(self) -> None:
        own, self._own = self._own, [(holder, name, getattr(holder, name)) for holder, name, _ in self._own]
        for holder, name, value in own:
            setattr(holder, name, value)

    def _handler(self, formatter: logging.Formatter) -> LogCaptureHandler:
        handler = LogCaptureHandler()
        handler.setFormatter(formatter)
        handler.addFilter(lambda record: _SEAT.get() is self)
        return handler


_WARNING_STATE = ("filters", "showwarning", "_showwarnmsg_impl")
_SEAT: ContextVar[_Seat | None] = ContextVar("seat", default=None)


def is_in_flight() -> bool:
    return _SEAT.get() is not None


def outside_pytest() -> AbstractContextManager[None]:
    """Lets other items go on while this one's trial runs."""
    seat = _SEAT.get()
    return seat.left() if seat else nullcontext()


# The items in flight.


class Landing(NamedTuple):
    item: pytest.Item
    seconds: float
    error: BaseException | None
    """What would have ended pytest's own loop."""


class Flight:
    """It is led from the main thread. Leaving it cancels the trials that are still in flight."""

    def __init__(self, session: pytest.Session, events: "queue.SimpleQueue[Any] | None" = None) -> None:
        """`events` may bring other things for `wait` to return."""
        self.items: dict[pytest.Item, Cancellation] = {}
        self._session = session
        self._events = events or queue.SimpleQueue()
        self._inside = threading.Lock()
        self._changes = ExitStack()

    def start(self, item: pytest.Item) -> None:
        cancellation = Cancellation()
        with self._inside:
            seat = _Seat(self._session, self._inside)
        self.items[item] = cancellation
        threading.Thread(target=self._run, args=(item, seat, cancellation), name=item.name, daemon=True).start()

    def wait(self) -> Any:
        """For the next `Landing`, or other event."""
        while True:
            # A signal that the kernel hands to another thread is acted on only when this one wakes.
            with suppress(queue.Empty):
                event = self._events.get(timeout=_NAP)
                break
        if isinstance(event, Landing):
            del self.items[event.item]
            if event.error:
                raise event.error
        return event

    def __enter__(self) -> Self:
        config, patch = self._session.config, self._changes.enter_context(pytest.MonkeyPatch.context())
        # It could name only one item, and a change to the environment trips up the threads that are reading it.
        patch.setattr(runner, "_update_current_test_var", lambda *_: None)
        self._changes.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        if config.getoption("capture", "no") != "no":
            for name in ("stdout", "stderr"):
                patch.setattr(sys, name, _Stream(name))
        if logs := config.pluginmanager.get_plugin("logging-plugin"):
            # Each item puts back the level that it found, and they end in any order.
            self._changes.enter_context(catching_logs(logging.NullHandler(), logs.log_level))
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for cancellation in self.items.values():
                cancellation.ask()
            with suppress(queue.Empty):
                while self.items:
                    if isinstance(event := self._events.get(timeout=_SECONDS_TO_STOP), Landing):
                        del self.items[event.item]
        finally:
            for cancellation in self.items.values():
                cancellation.is_abandoned = True
            # An item that is still out never gets back in.
            self._inside.acquire(timeout=_SECONDS_TO_STOP)
            self._changes.close()

    def _run(self, item: pytest.Item, seat: _Seat, cancellation: Cancellation) -> None:
        _SEAT.set(seat)
        began, error = time.perf_counter(), None
        try:
            with cancellation.heeded(), seat:
                if not cancellation.is_asked:
                    item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        except BaseException as raised:
            error = raised
        self._events.put(Landing(item, time.perf_counter() - began, error))
