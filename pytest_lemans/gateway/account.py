"""The gateway's side of a grant: its limit, its calls and their spend."""

import asyncio
import errno
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from miniswen.protocols import Spend
from miniswen.provider.endpoint import Endpoint
from miniswen.provider.faults import Backoff, Kind, ProviderError, Retrier, explained, is_first_call
from pytest_lemans.gateway.client import SharedBudget
from pytest_lemans.gateway.requests import Reason, Refusal
from pytest_lemans.results import ledger
from pytest_lemans.results.model import CostSource

_REASONS: dict[Kind, Reason] = {
    "overflow": "context_overflow",
    "refusal": "refusal",
    "malformed": "malformed",
    "unanswered": "accounting",
}
# No model that is at work needs more than this, and a second for each token that it writes.
_STALL_SECONDS = 60


class Billed(Protocol):
    @property
    def spend(self) -> Spend: ...


T = TypeVar("T", bound=Billed)


class Account:
    def __init__(
        self,
        endpoint: Endpoint,
        *,
        cost_limit: float | None,
        ledger_file: Path,
        step: int,
        backoff: Backoff | None = None,
        shared_budget: SharedBudget | None = None,
    ) -> None:
        self.model = endpoint.model
        self.endpoint = endpoint
        self.fatal: str | None = None
        self.uncounted: str | None = None
        self.over_budget = False
        self.turns = 0
        self.first_turn_after: float | None = None
        self.stalled = False
        # What came of the Messages and Responses calls.
        self.ending: dict[str, str] | None = None
        self.given_up: Refusal | None = None
        self._shared_budget = shared_budget
        self._cost_limit = cost_limit
        self._ledger_file = ledger_file
        self._step = step
        self._opened = time.monotonic()
        self._spends: list[ledger.Spend] = []
        self._storing: list[asyncio.Task[None]] = []
        self._closed = False
        self._retrier = Retrier(backoff)
        # Calls take turns, so that no more than one can pass the cost limit.
        self._turn = asyncio.Lock()

    @property
    def waited(self) -> float:
        return self._retrier.waited

    async def metered(
        self,
        call: Callable[[dict[str, Any]], Awaitable[T]],
        request: dict[str, Any],
        *,
        size: int,
        wanted: Callable[[], bool],
        lost: list[Spend],
    ) -> T:
        """Run any kind of call: admit it, sit out the model's back-off, record it, and retry a passing fault.

        `size` is the request's, in bytes. `lost` gets the failed attempts that may be billed. Raises `Refusal`.
        """
        async with self._turn:
            self.admit()
            try:
                return await self._retrier.call(lambda: self._attempt(partial(call, request), size, lost), wanted)
            except ProviderError as error:
                kind, message = explained(error, self.model, first_call=not self.turns and is_first_call(request))
                if kind == "account":
                    self.fatal = message
                elif kind == "unanswered":
                    self.uncounted = message
                raise Refusal(_REASONS.get(kind, "provider"), message) from error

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

    def admit(self) -> None:
        if self._closed:
            raise Refusal("invalid_token", "this token has been revoked")
        if self.uncounted:
            raise Refusal("accounting", self.uncounted)
        if (limit := self._cost_limit) is not None and ledger.presumed_cost(self._spends) >= limit:
            if ledger.presumed_cost([spend for spend in self._spends if spend.turns]) >= limit:
                raise Refusal("cost_limit", f"the cost limit of ${limit:g} is spent")
            raise Refusal("provider", f"calls that the provider failed may have used up the cost limit of ${limit:g}")
        if self._shared_budget and self._shared_budget.left() <= 0:
            self.over_budget = True
            raise Refusal("cost_limit", f"the run's budget of ${self._shared_budget.cap:g} is spent")

    async def _attempt(self, call: Callable[[], Awaitable[T]], size: int, lost: list[Spend]) -> T:
        # A failed attempt can be billed, and other trials spend while this one waits.
        self.admit()
        begun, started = self._begin(size), time.monotonic()
        try:
            reply = await call()
        except ProviderError as error:
            is_turn = error.kind in ("refusal", "malformed")
            if is_turn:
                self._note_turn(started, error.spend or Spend())
            elif error.spend:
                lost.append(error.spend)
            self._record(begun, error.spend or (Spend(cost_usd=0) if is_turn else None), turns=int(is_turn))
            raise
        except Exception:
            self._record(begun, Spend(), turns=0)
            raise
        self._note_turn(started, reply.spend)
        self._record(begun, reply.spend, turns=1)
        if reply.spend.cost_usd is None:
            missing = "has no known price" if reply.spend.output_tokens else "reported no token usage"
            self.uncounted = f"a reply of {self.model} {missing}, so its cost is unknown"
        return reply

    def _note_turn(self, started: float, spend: Spend) -> None:
        now = time.monotonic()
        self.stalled = now - started > _STALL_SECONDS + (spend.output_tokens or math.inf)
        if self.stalled:
            self._retrier.excuse(now - started)
        if not self.turns:
            self.first_turn_after = now - self._opened - self.waited
        self.turns += 1

    def _begin(self, size: int) -> ledger.Spend:
        """The line is there before the call is made, so that it is there if this process is killed."""
        guess = self.endpoint.pricing.guess(size)
        cost = self.endpoint.pricing.unknown().cost_usd
        begun = ledger.Spend(step=self._step, turns=0, cost_usd=cost, guessed_cost_usd=guess, in_flight=True)
        try:
            ledger.append_spend(self._ledger_file, begun)
        except OSError as error:
            self.uncounted = f"cannot record a call, so it was not made: {error}"
            raise Refusal("accounting", self.uncounted) from error
        return begun

    def _record(self, begun: ledger.Spend, spend: Spend | None, turns: int) -> None:
        reserved, entry = ledger.reserve_for(self._spends), None
        dollars = (spend.cost_usd or spend.known_cost_usd or 0) if spend else 0
        if spend:
            entry = ledger.Spend(
                step=self._step,
                turns=turns,
                input_tokens=spend.input_tokens or 0,
                output_tokens=spend.output_tokens or 0,
                cached_tokens=spend.cached_tokens or 0,
                cost_usd=spend.cost_usd,
                cost_source=CostSource(**spend.cost_source) if spend.cost_source else None,
                known_cost_usd=spend.known_cost_usd,
                guessed_cost_usd=begun.guessed_cost_usd if spend.cost_usd is None else None,
            )
            self._spends.append(entry)
        try:
            try:
                if self._shared_budget and entry:
                    self._store(partial(self._shared_budget.add, dollars, ledger.reserve_for(self._spends) - reserved))
            finally:
                self._store(partial(ledger.replace_spend, self._ledger_file, begun, entry))
        except OSError as error:
            self.uncounted = f"cannot record a call that cost ${dollars}: {error}"
            raise Refusal("accounting", self.uncounted) from error

    def _store(self, write: Callable[[], None]) -> None:
        """A full disk fails the call, but its spend is stored as soon as there is room."""
        try:
            write()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._storing.append(asyncio.create_task(_until_it_works(write)))
            raise


async def _until_it_works(write: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(0.1)
        with suppress(OSError):
            return write()
