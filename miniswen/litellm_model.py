"""The `Model` that calls its provider from this process, with retries and prices."""

from __future__ import annotations

import asyncio
import functools
import json
import os
import re
import threading
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from miniswen.protocols import ContextOverflow, Failure, Reply
from miniswen.provider.endpoint import Endpoint
from miniswen.provider.errors import ProviderError
from miniswen.provider.pricing import Prices
from miniswen.provider.retries import Retrier

_T = TypeVar("_T")
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")
_SHORTEST_SECRET = 8
_LONGEST_MESSAGE = 600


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
        try:
            return self._wait_for(self._retrier.call(lambda: self._endpoint.complete(request), lambda: True))
        except ProviderError as error:
            said = _without_secrets(str(error))
            if error.kind == "context_overflow":
                raise ContextOverflow(f"the conversation outgrew the model's context window: {said}") from None
            raise Failure(f"the call to {self._endpoint.model} failed: {said}") from None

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
