"""The gateway's side of a grant: its limit, its calls and their spend."""

import asyncio
import errno
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from miniswen.protocols import Reply, Spend
from miniswen.provider.endpoint import Endpoint, load_litellm
from miniswen.provider.faults import Backoff, Kind, ProviderError, Retrier, explained, is_first_call
from pytest_lemans.gateway.apis.common import Json, Memory, Reason, Refusal
from pytest_lemans.gateway.client import SharedBudget
from pytest_lemans.gateway.replies import Replies
from pytest_lemans.gateway.traffic import Traffic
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
_MOST_AT_ONCE = 32
_MOST_NOTED = 8
_FINAL: tuple[Reason, ...] = ("cost_limit", "step_limit", "accounting")


class NotCalled(Exception):
    """An attempt that reached no model, and so cost nothing."""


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
        step_limit: int = 0,
        traffic: Traffic | None = None,
        backoff: Backoff | None = None,
        shared_budget: SharedBudget | None = None,
        in_flight_in_the_run: list[float] | None = None,
    ) -> None:
        self.model = endpoint.model
        self.endpoint = endpoint
        self.fatal: str | None = None
        self.uncounted: str | None = None
        self.over_budget = False
        self.turns = 0
        self.first_turn_after: float | None = None
        self.stalled = False
        self.replies = Replies()
        self.traffic = traffic
        self.memory = Memory()
        self.missing_routes: set[str] = set()
        self.notes: dict[str, list[str]] = {}
        self.ending: dict[str, Any] | None = None
        self.given_up: Refusal | None = None
        self._shared_budget = shared_budget
        self._cost_limit = cost_limit
        self._ledger_file = ledger_file
        self._step = step
        self._step_limit = step_limit
        self._opened = time.monotonic()
        self._spends: list[ledger.Spend] = []
        self._storing: list[asyncio.Task[None]] = []
        self._closed = False
        self._retrier = Retrier(backoff)
        # The most that each call in flight can cost.
        self._in_flight: list[float] = []
        self._in_flight_in_the_run = [] if in_flight_in_the_run is None else in_flight_in_the_run
        self._landed = asyncio.Condition()

    @property
    def waited(self) -> float:
        return self._retrier.waited

    async def load_litellm(self) -> None:
        await load_litellm(self._retrier.excused)

    async def complete(self, request: Json) -> Reply:
        """One attempt, for `metered`."""
        return await self.endpoint.complete(request, self._retrier.excused)

    def note(self, model: object, ignored: Iterable[str]) -> None:
        """Keeps for the result where a client did not get what it asked for."""
        name = self.endpoint.name
        is_own = model is None or f"/{name}".endswith(f"/{model}") or model in (self.model, f"openai/{name}")
        for key, words in (("asked_for_model", () if is_own else [str(model)]), ("ignored_fields", ignored)):
            for word in words:
                noted = self.notes.setdefault(key, [])
                if word[:100] not in noted and len(noted) < _MOST_NOTED:
                    noted.append(word[:100])

    def fitted(self, request: Json) -> Json:
        """A client may take the model for another, and ask for settings that this one rejects."""
        unfit = self.endpoint.unfit(request)
        self.note(None, unfit)
        return {name: value for name, value in request.items() if name not in unfit}

    def end(self, refusal: Refusal, *, is_own: bool = False) -> None:
        """Notes why the latest call got no reply. A stray one hides neither a limit nor the program's own failure."""
        final = refusal.reason in _FINAL or self.given_up is not None
        if final or not self.ending or not (self.ending["final"] or self.ending["is_own"] > is_own):
            self.ending = {"reason": refusal.reason, "message": str(refusal), "final": final, "is_own": is_own}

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
        async with self._room_for(self.endpoint.dearest(request, size)):
            try:
                return await self._retrier.call(lambda: self._attempt(partial(call, request), size, lost), wanted)
            except ProviderError as error:
                kind, message = explained(error, self.model, first_call=not self.turns and is_first_call(request))
                if kind == "account":
                    self.fatal = message
                elif kind == "unanswered":
                    self.uncounted = message
                raise Refusal(_REASONS.get(kind, "provider"), message) from error

    @asynccontextmanager
    async def _room_for(self, dearest: float) -> AsyncIterator[None]:
        """A call waits while those in flight could use up a limit, so that no more than one can pass it."""
        async with self._landed:
            await self._landed.wait_for(self._has_room)
            self.admit()
            self._in_flight.append(dearest)
            self._in_flight_in_the_run.append(dearest)
        try:
            yield
        finally:
            self._in_flight.remove(dearest)
            self._in_flight_in_the_run.remove(dearest)
            async with self._landed:
                self._landed.notify_all()

    def _has_room(self) -> bool:
        if not self._in_flight:
            return True
        limit, budget = self._cost_limit, self._shared_budget
        return (
            len(self._in_flight) < _MOST_AT_ONCE
            and self.turns + len(self._in_flight) < (self._step_limit or math.inf)
            and (limit is None or ledger.presumed_cost(self._spends) + sum(self._in_flight) < limit)
            and (budget is None or sum(self._in_flight_in_the_run) < budget.left())
        )

    async def close(self) -> None:
        """Admit no more calls, and wait for those in flight."""
        self._closed = True
        self._retrier.stop()
        async with self._landed:
            await self._landed.wait_for(lambda: not self._in_flight)
        # A closed account stays for as long as the run.
        self.memory, self.traffic, self._spends = Memory(), None, []
        self.replies.forget()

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
        if 0 < self._step_limit <= self.turns:
            raise Refusal("step_limit", f"the limit of {self._step_limit} model calls is reached")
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
        except NotCalled:
            self._record(begun, None, turns=0)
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
            self._retrier.excuse(started)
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
