"""What a reply cost, and whose word that is."""

from __future__ import annotations

import functools
import importlib.metadata
import math
from dataclasses import dataclass
from typing import Any

from miniswen.protocols import Spend

_BILLING_PROVIDERS = ("openrouter",)
_LOCAL_PROVIDERS = ("llamafile", "lm_studio", "ollama", "ollama_chat")
# What Anthropic charges, relative to the input price, for writing to its five-minute cache.
_CACHE_WRITE_FACTOR = 1.25


@dataclass(frozen=True)
class Prices:
    """Dollars per million tokens."""

    input: float
    output: float
    cached_input: float | None = None

    def cost(self, input_tokens: int, cached_tokens: int, output_tokens: int, written_tokens: int = 0) -> float:
        """`input_tokens` includes those read from the cache and those written to it."""
        cached_price = self.input if self.cached_input is None else self.cached_input
        uncached_tokens = input_tokens - cached_tokens + written_tokens * (_CACHE_WRITE_FACTOR - 1)
        return (uncached_tokens * self.input + cached_tokens * cached_price + output_tokens * self.output) / 1e6


@dataclass(frozen=True)
class Pricing:
    model: str
    provider: str
    priced_as: str
    prices: Prices | None
    in_registry: bool
    """With a price above zero: the registry gives 0 for names that merely look familiar."""

    @property
    def possible(self) -> bool:
        return self.prices is not None or self.in_registry or self.provider in _BILLING_PROVIDERS + _LOCAL_PROVIDERS

    def spend(self, usage: dict[str, Any], registry_cost: float | None) -> Spend:
        billed = _bill(usage)
        input_tokens = _count(usage, "prompt_tokens")
        # No prompt is empty: zero is how litellm shows a reply that stated no usage.
        if not input_tokens:
            return Spend() if billed is None else Spend(cost_usd=billed, cost_source=self._source("provider_reported"))

        output_tokens = _count(usage, "completion_tokens")
        cached_tokens = min(input_tokens, _count(usage.get("prompt_tokens_details"), "cached_tokens"))
        thinking_tokens = _count(usage.get("completion_tokens_details"), "reasoning_tokens")
        spend = functools.partial(Spend, input_tokens, output_tokens, cached_tokens, thinking_tokens)
        if billed is not None:
            return spend(billed, self._source("provider_reported"))
        if self.prices is not None:
            written_tokens = min(input_tokens - cached_tokens, _cache_writes(usage))
            cost = self.prices.cost(input_tokens, cached_tokens, output_tokens, written_tokens)
            return spend(cost, self._source("agent_prices"))
        if self.provider in _LOCAL_PROVIDERS:
            return spend(0.0, self._source("local_provider"))
        if self.in_registry and _amount(registry_cost):
            return spend(registry_cost, self._source("model_registry", _registry()))
        return spend()

    def _source(self, name: str, registry: str | None = None) -> dict[str, Any]:
        return {"name": name, "model": self.model, "priced_as": self.priced_as, "registry": registry}


@functools.cache
def _registry() -> str:
    return f"litellm {importlib.metadata.version('litellm')}"


def _bill(usage: dict[str, Any]) -> float | None:
    """With the user's own upstream key, OpenRouter's `cost` is only its fee."""
    cost = _amount(usage.get("cost"))
    if cost is None or not usage.get("is_byok"):
        return cost
    upstream = _amount((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    return None if upstream is None else cost + upstream


def _cache_writes(usage: dict[str, Any]) -> int:
    details = usage.get("prompt_tokens_details")
    return _count(usage, "cache_creation_input_tokens") or _count(details, "cache_write_tokens")


def _amount(value: Any) -> float | None:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    return float(value) if is_number and 0 <= value < math.inf else None


def _count(counts: dict[str, Any] | None, name: str) -> int:
    return int(_amount((counts or {}).get(name)) or 0)
