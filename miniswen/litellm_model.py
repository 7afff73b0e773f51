"""The `Model` that calls its provider from this process, with retries and prices."""

from __future__ import annotations

import asyncio
import functools
import json
import os
import re
import threading
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from miniswen.protocols import ContextOverflow, Ending, Failure, Reply, Spend
from miniswen.provider.endpoint import Endpoint
from miniswen.provider.faults import ProviderError, explained, is_first_call
from miniswen.provider.pricing import Prices
from miniswen.provider.retries import Retrier

_T = TypeVar("_T")
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")
_SHORTEST_SECRET = 8
_LONGEST_MESSAGE = 1000


class LitellmModel:
    def __init__(self, model: str, prices: Prices | None = None, max_output_tokens: int = 0) -> None:
        """`model` is `provider/id#effort`. Raises `UnusableModel` for what can be known without a call."""
        self._endpoint = Endpoint(model, prices, max_output_tokens)
        self._retrier = self._wait_for(_new_retrier())

    @property
    def waited(self) -> float:
        """Seconds lost to failed attempts and the pauses after them."""
        return self._retrier.waited

    def complete(self, messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], cache_id: str) -> Reply:
        # A copy, because litellm edits messages in place.
        request = json.loads(json.dumps({"messages": messages, "tools": tools, "prompt_cache_key": cache_id}))
        billed: list[Spend] = []
        try:
            return replace(self._reply(request, billed), lost=billed)
        except Ending as ending:
            ending.lost = billed
            raise

    def _reply(self, request: dict[str, Any], billed: list[Spend]) -> Reply:
        """Leaves in `billed` what was spent on anything but the reply. A signal may end it during a call."""

        async def attempt() -> Reply:
            billed.append(self._endpoint.pricing.unknown())
            try:
                reply = await self._endpoint.complete(request)
            except ProviderError as error:
                if error.kind not in ("refusal", "malformed"):
                    billed[-1:] = [error.spend] if error.spend else []
                    raise
                reply = Reply.of_error(_without_secrets(str(error)), error.spend, refused=error.kind == "refusal")
            billed.pop()
            return reply

        try:
            return self._wait_for(self._retrier.call(attempt, lambda: True))
        except ProviderError as error:
            kind, said = explained(error, self._endpoint.model, first_call=is_first_call(request))
            said = _without_secrets(said).replace("agent.max_output_tokens", "--max-output-tokens")
            raise (ContextOverflow if kind == "overflow" else Failure)(said) from None

    def _wait_for(self, work: Coroutine[Any, Any, _T]) -> _T:
        future = asyncio.run_coroutine_threadsafe(work, _event_loop())
        try:
            return future.result()
        finally:
            future.cancel()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, because litellm ties its connections and background tasks to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _new_retrier() -> Retrier:
    return Retrier()


def _without_secrets(text: str) -> str:
    """Providers quote keys in their errors. Filtering comes first, as a cut could leave half a key."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "<filtered>")
    return " ".join(text.split())[:_LONGEST_MESSAGE]
