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


@dataclass(frozen=True)
class Prices:
    """Dollars per million tokens."""

    input: float
    output: float
    cached_input: float | None = None

    def cost(self, input_tokens: int, cached_tokens: int, output_tokens: int) -> float:
        cached_price = self.input if self.cached_input is None else self.cached_input
        uncached_tokens = input_tokens - cached_tokens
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
        billed = _amount(usage.get("cost"))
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
            return spend(self.prices.cost(input_tokens, cached_tokens, output_tokens), self._source("agent_prices"))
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


def _amount(value: Any) -> float | None:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    return float(value) if is_number and 0 <= value < math.inf else None


def _count(counts: dict[str, Any] | None, name: str) -> int:
    return int(_amount((counts or {}).get(name)) or 0)
