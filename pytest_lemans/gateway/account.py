"""The gateway's side of a grant: its limit, its calls and their spend."""

import asyncio
import errno
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from miniswen.protocols import Reply, Spend
from miniswen.provider.endpoint import Endpoint
from miniswen.provider.errors import ProviderError
from miniswen.provider.retries import Backoff, Retrier
from pytest_lemans.gateway.purse import Purse
from pytest_lemans.gateway.refusal import Refusal
from pytest_lemans.results import ledger
from pytest_lemans.results.model import CostSource

T = TypeVar("T")


class Recorder(Protocol):
    def __call__(self, spend: Spend, turns: int = 1) -> None:
        """`turns` is 0 for a reply that was billed but never reached the agent."""


class Account:
    def __init__(
        self,
        endpoint: Endpoint,
        *,
        cost_limit: float | None,
        ledger_file: Path,
        step: int,
        backoff: Backoff | None = None,
        purse: Purse | None = None,
    ) -> None:
        self.model = endpoint.model
        self.fatal: str | None = None
        self.over_budget = False
        # What came of the Messages and Responses calls.
        self.turns = 0
        self.ending: dict[str, str] | None = None
        self.given_up: Refusal | None = None
        self.endpoint = endpoint
        self._purse = purse
        self._cost_limit = cost_limit
        self._ledger_file = ledger_file
        self._step = step
        self._costs: list[float] = []
        self._uncounted = False
        self._storing: list[asyncio.Task[None]] = []
        self._closed = False
        self._retrier = Retrier(backoff)
        # Calls take turns, so that no more than one can pass the cost limit.
        self._turn = asyncio.Lock()
        self._attempt_in_flight = False

    @property
    def waited(self) -> float:
        return self._retrier.waited

    async def complete(self, request: dict[str, Any], wanted: Callable[[], bool]) -> Reply:
        async def attempt(record: Recorder) -> Reply:
            reply = await self.endpoint.complete(request)
            record(reply.spend)
            return reply

        return await self.metered(attempt, wanted)

    async def metered(self, attempt: Callable[[Recorder], Awaitable[T]], wanted: Callable[[], bool]) -> T:
        """Run any kind of call: admit it, sit out the model's back-off, and retry a transient `ProviderError`.

        `attempt` gives its argument whatever the provider may bill, before it returns or raises. Raises `Refusal`.
        """
        async with self._turn:
            self.admit()
            try:
                return await self._retrier.call(lambda: self._attempt(attempt), wanted)
            except ProviderError as error:
                raise self._refusal(error) from error

    async def close(self) -> None:
        """Admit no more calls, and wait for the one in flight."""
        self._closed = True
        self._retrier.stop()
        async with self._turn:
            pass

    async def settle(self) -> None:
        """Close, and wait until the ledger has taken every call."""
        await self.close()
        await asyncio.gather(*self._storing)

    def write_off(self) -> None:
        """Record that a call in flight will never be heard from. It may well be billed."""
        if self._attempt_in_flight:
            self._record(Spend())

    def admit(self) -> None:
        if self._closed:
            raise Refusal("invalid_token", "this token has been revoked")
        if self._uncounted:
            raise Refusal("accounting", "the cost of an earlier call could not be counted")
        if self._cost_limit is not None and math.fsum(self._costs) >= self._cost_limit:
            raise Refusal("cost_limit", f"the cost limit of ${self._cost_limit:g} is spent")
        if self._purse and self._purse.left() <= 0:
            self.over_budget = True
            raise Refusal("cost_limit", f"the run's budget of ${self._purse.cap:g} is spent")

    async def _attempt(self, attempt: Callable[[Recorder], Awaitable[T]]) -> T:
        # A failed attempt can be billed, and other trials spend while this one waits.
        self.admit()
        self._attempt_in_flight = True
        try:
            return await attempt(self._record)
        finally:
            self._attempt_in_flight = False

    def _record(self, spend: Spend, turns: int = 1) -> None:
        entry = ledger.Spend(
            step=self._step,
            turns=turns,
            input_tokens=spend.input_tokens or 0,
            output_tokens=spend.output_tokens or 0,
            cached_tokens=spend.cached_tokens or 0,
            cost_usd=spend.cost_usd,
            cost_source=CostSource(**spend.cost_source) if spend.cost_source else None,
        )
        try:
            try:
                if self._purse and spend.cost_usd:
                    self._store(partial(self._purse.add, spend.cost_usd))
            finally:
                self._store(partial(ledger.append_spend, self._ledger_file, entry))
        except OSError as error:
            self._uncounted = True
            raise Refusal("accounting", f"cannot record a call that cost ${spend.cost_usd}: {error}") from error
        if spend.cost_usd is None:
            self._uncounted = True
        else:
            self._costs.append(spend.cost_usd)

    def _store(self, write: Callable[[], None]) -> None:
        """A full disk fails the call, but its spend is stored as soon as there is room."""
        try:
            write()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._storing.append(asyncio.create_task(_until_it_works(write)))
            raise

    def _refusal(self, error: ProviderError) -> Refusal:
        if error.kind == "context_overflow":
            return Refusal("context_overflow", f"the conversation outgrew the model's context window: {error}")
        if error.kind == "fatal":
            self.fatal = f"model {self.model} cannot be used; check its name, its key and the account: {error}"
            return Refusal("provider", self.fatal)
        return Refusal("provider", f"the call to {self.model} failed: {error}")


async def _until_it_works(write: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(0.1)
        with suppress(OSError):
            return write()
