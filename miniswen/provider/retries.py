"""Tries a call again while its provider is in trouble, and counts the time that this takes."""

from __future__ import annotations

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from miniswen.provider.faults import ProviderError

_RETRIES = 9
_BILLED_RETRIES = 5
_WINDOW = 600
_SHORTEST_PAUSE = 0.1

T = TypeVar("T")


class Backoff:
    """The pause that a provider has asked for. All who call one model share it."""

    def __init__(self) -> None:
        self._until = 0.0

    @property
    def remaining(self) -> float:
        return max(self._until - time.monotonic(), 0)

    def extend(self, seconds: float) -> None:
        self._until = max(self._until, time.monotonic() + seconds)


class Retrier:
    """Serves one call at a time. Build it inside the event loop."""

    def __init__(self, backoff: Backoff | None = None) -> None:
        self._backoff = backoff or Backoff()
        self._lost = 0.0
        self._losing_since: float | None = None
        self._stopped = asyncio.Event()

    @property
    def waited(self) -> float:
        """Seconds spent on failed attempts and on pauses, a pause in progress included."""
        return self._lost + (0 if self._losing_since is None else time.monotonic() - self._losing_since)

    def excuse(self, seconds: float) -> None:
        """Count time that the provider wasted on a call that then worked."""
        self._lost += seconds

    def stop(self) -> None:
        """End a pause at once and retry no more. An attempt in flight goes on."""
        self._stopped.set()

    async def call(self, attempt: Callable[[], Awaitable[T]], wanted: Callable[[], bool]) -> T:
        """`wanted` says whether anyone still waits for the reply."""
        deadline = time.monotonic() + _WINDOW
        retries = billed = number = 0
        while True:
            number += 1
            await self._sit_out_backoff(deadline, wanted)
            started = time.monotonic()
            try:
                return await attempt()
            except ProviderError as error:
                if error.kind != "passing":
                    raise
                pause = 2**retries * random.uniform(1, 1.1) if error.retry_after is None else error.retry_after
                pause = pause and max(pause, _SHORTEST_PAUSE)
                # A longer pause would fail every other call unasked, though it may apply to this request alone.
                if error.retry_after and error.retry_after < _WINDOW:
                    self._backoff.extend(error.retry_after)
                # A provider that says when to come back is believed for the whole window, as long as that is free.
                retries += not error.retry_after or error.spend is not None
                billed += error.spend is not None
                hopeless = retries > _RETRIES or billed > _BILLED_RETRIES or time.monotonic() + pause > deadline
                await self._pause(0 if hopeless else pause, since=started)
                if hopeless or self._stopped.is_set() or not wanted():
                    raise ProviderError(f"gave up at attempt {number}: {error}", "passing") from error

    async def _sit_out_backoff(self, deadline: float, wanted: Callable[[], bool]) -> None:
        while pause := self._backoff.remaining:
            hopeless = time.monotonic() + pause > deadline
            await self._pause(0 if hopeless else pause, since=time.monotonic())
            if hopeless or self._stopped.is_set() or not wanted():
                raise ProviderError("gave up waiting for the provider's rate limit to end", "passing")

    async def _pause(self, seconds: float, since: float) -> None:
        self._losing_since = since
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), seconds)
        finally:
            self._lost, self._losing_since = self.waited, None
