"""Prices, and what a call cost."""

from __future__ import annotations

import functools
import http.client
import importlib.metadata
import json
import logging
import math
import os
import re
import time
import urllib.request
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from miniswen.protocols import Spend
from miniswen.provider.settings import base_url, host_of, litellm, region

# Price lists: the one inside the installed litellm, and newer ones.

Entries = dict[str, dict[str, Any]]

_SOURCE = "https://raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json"
_INSTALLED = "litellm/model_prices_and_context_window_backup.json"
_LARGEST = 64 * 2**20
_TIMEOUT = 15
_PRICE_OR_LIMIT = re.compile(r"cost|^max_|^mode$")

_newer_sources: dict[str, str] = {}


class NoPriceList(Exception):
    pass


def source_of(name: str) -> str:
    """The list that prices this model."""
    return _newer_sources.get(name) or installed_name()


@functools.cache
def installed_name() -> str:
    return f"litellm {importlib.metadata.version('litellm')}"


@functools.cache
def installed() -> Entries:
    """From litellm's data file, since importing litellm costs seconds and 250 MB."""
    return _read_installed()


def _read_installed() -> Entries:
    return dict(json.loads(Path(str(importlib.metadata.distribution("litellm").locate_file(_INSTALLED))).read_bytes()))


def may_be_listed(provider: str, model_id: str) -> bool:
    """False only if litellm knows neither a price nor a limit of the model, so that it need not be asked."""
    stems, families = _listed(provider)
    in_family = any(re.search(family, f"{provider}/{model_id}", re.IGNORECASE) for family in families)
    return in_family or _stem(model_id) in {*stems, *map(_stem, _newer_sources)}


@functools.cache
def _listed(provider: str) -> tuple[set[str], list[str]]:
    """The names in the installed list, and its patterns for whole families of models."""
    entries = _read_installed()
    stems = {_stem(name) for name, entry in entries.items() if provider in entry.get("litellm_provider", provider)}
    rules = entries["fallback_generalizations"]["rules"]
    return stems, [rule["pattern"] for rule in rules if any(map(_PRICE_OR_LIMIT.search, rule["model_info"]))]


def _stem(name: str) -> str:
    """litellm finds a model in any case, and with or without a prefix, a date or a variant."""
    return re.sub(r"(-\d+)*(:.*)?$", "", name.lower().rpartition("/")[2])


def download() -> Entries:
    try:
        with urllib.request.urlopen(_url(), timeout=_TIMEOUT) as response:
            return priced(response.read(_LARGEST))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise NoPriceList(f"cannot refresh prices from {_shown_url()}: {error}") from None


def priced(content: bytes) -> Entries:
    """Raises `ValueError`."""
    entries = json.loads(content)
    found = {
        name: entry
        for name, entry in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(entry, dict) and isinstance(entry.get("input_cost_per_token"), (int, float))
    }
    if not found:
        raise ValueError("it is not a price list")
    return found


def look_up(name: str) -> str:
    """Take the price of `name` from today's list, downloaded once. Returns what to say if that gave none."""
    newest, source = _newest()
    if newest is None:
        return source
    adopt(name, newest, source)
    return f"nor is it in {_shown_url()}"


def adopt(name: str, entries: Entries, source: str) -> None:
    """Give litellm the price of `name`, if `entries` have one."""
    provider, _, model_id = name.partition("/")
    own = {
        key: entry
        for key, entry in entries.items()
        if key == name or (key == model_id and str(entry.get("litellm_provider")).startswith(provider))
    }
    if not own:
        return
    # litellm warns of every model that is newer than its own list, which is what these prices are for.
    register, logger = litellm().register_model, logging.getLogger("LiteLLM")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        register(own)
    finally:
        logger.setLevel(level)
    _newer_sources[name] = source


@functools.cache
def _newest() -> tuple[Entries | None, str]:
    """The list and its name, or why there is none."""
    try:
        return download(), f"{_shown_url()}, prices of {time.strftime('%Y-%m-%d', time.gmtime())}"
    except NoPriceList as failure:
        return None, str(failure)


def _url() -> str:
    return os.environ.get("LITELLM_MODEL_COST_MAP_URL") or _SOURCE


def _shown_url() -> str:
    """It goes into results, so without a password or a query."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", _url())


# What a call cost, and whose word that is. Every route prices its calls with `Pricing.spend`.

_BILLING_PROVIDERS = ("openrouter",)
_LOCAL_PROVIDERS = ("llamafile", "lm_studio", "ollama", "ollama_chat")
# What Anthropic charges, relative to the input price, for writing to its cache for five minutes and for an hour.
_CACHE_WRITE_FACTOR = 1.25
_HOUR_WRITE_FACTOR = 2
_RESIDENCIES = {"eu.api.openai.com": "eu", "us.api.openai.com": "us"}
_BYTES_PER_TOKEN = 4
_FEWEST_BYTES_PER_TOKEN = 2
_USUAL_OUTPUT_TOKENS = 500


@dataclass(frozen=True)
class Tokens:
    input: int
    """With those read from the cache and those written to it."""
    output: int
    """With the reasoning."""
    cached: int = 0
    written: int = 0
    written_for_an_hour: int = 0
    reasoning: int = 0

    @classmethod
    def of(cls, usage: dict[str, Any]) -> Tokens:
        """From the usage of a chat completion, or of the API of Anthropic, Gemini or OpenAI's Responses."""
        given = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        given = given if isinstance(given, dict) else {}
        cached = _count(usage, "cache_read_input_tokens", "cachedContentTokenCount") or _count(given, "cached_tokens")
        written = _count(usage, "cache_creation_input_tokens") or _count(given, "cache_write_tokens")
        input_tokens = _count(usage, "prompt_tokens", "promptTokenCount")
        if not input_tokens:
            # Anthropic counts the cache beside the input, and OpenAI within it.
            beside = _count(usage, "cache_read_input_tokens") + _count(usage, "cache_creation_input_tokens")
            input_tokens = _count(usage, "input_tokens") + beside
        if cached + written > input_tokens:
            input_tokens += cached + written

        made = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
        reasoning = _count(made, "reasoning_tokens") or _count(usage, "reasoning_tokens", "thoughtsTokenCount")
        output_tokens = _count(usage, "completion_tokens", "output_tokens", "candidatesTokenCount")
        # Some count the reasoning beside the output, and some show it only in the total.
        if reasoning > output_tokens:
            output_tokens += reasoning
        output_tokens = max(output_tokens, _count(usage, "total_tokens", "totalTokenCount") - input_tokens)

        lifetimes = usage.get("cache_creation") or given.get("cache_creation_token_details")
        for_an_hour = min(written, _count(lifetimes, "ephemeral_1h_input_tokens"))
        return cls(input_tokens, output_tokens, cached, written, for_an_hour, reasoning)


@dataclass(frozen=True)
class Prices:
    """Dollars per million tokens."""

    input: float
    output: float
    cached_input: float | None = None

    def cost(self, tokens: Tokens) -> float:
        cached_price = self.input if self.cached_input is None else self.cached_input
        uncached = tokens.input - tokens.cached + tokens.written * (_CACHE_WRITE_FACTOR - 1)
        uncached += tokens.written_for_an_hour * (_HOUR_WRITE_FACTOR - _CACHE_WRITE_FACTOR)
        return (uncached * self.input + tokens.cached * cached_price + tokens.output * self.output) / 1e6


@dataclass(frozen=True)
class Pricing:
    model: str
    provider: str
    priced_as: str
    prices: Prices | None
    registry: str | None
    """The price list that has a price above zero for it. litellm gives 0 for names that merely look familiar."""

    @property
    def possible(self) -> bool:
        return bool(self.prices or self.registry) or self.provider in _BILLING_PROVIDERS + _LOCAL_PROVIDERS

    def spend(self, usage: Any, service_tier: Any = None, *, wrote: bool = False, whole: bool = True) -> Spend:
        """`wrote` says that the reply has content, and `whole` that `usage` is the provider's last word on it."""
        usage = usage if isinstance(usage, dict) else {}
        tokens = Tokens.of(usage)
        # No prompt is empty: zero is how litellm shows a reply that stated no usage.
        spend = Spend(tokens.input, tokens.output, tokens.cached, tokens.reasoning) if tokens.input else Spend()
        if (billed := _bill(usage)) is not None:
            cost, source = billed, "provider_reported"
        elif self.prices == Prices(0, 0) or self.prices == Prices(0, 0, 0):
            return replace(spend, cost_usd=0.0, cost_source=self._source("agent_prices"))
        elif self.provider in _LOCAL_PROVIDERS and not self.prices:
            return replace(spend, cost_usd=0.0, cost_source=self._source("local_provider"))
        elif tokens.input and (listed := self._cost(tokens, usage, service_tier)) is not None:
            cost, source = listed, "agent_prices" if self.prices else "model_registry"
            whole = whole and bool(tokens.output or not wrote)
        else:
            return spend
        spend = replace(spend, cost_source=self._source(source))
        return replace(spend, cost_usd=cost) if whole else replace(spend, known_cost_usd=cost)

    def unknown(self) -> Spend:
        """Of a call that may be billed and stated nothing. Only a free model's is known."""
        return self._unknown

    @functools.cached_property
    def _unknown(self) -> Spend:
        return self.spend({})

    def guess(self, request_bytes: int) -> float:
        """What to set aside for such a call, where no other gives a better idea."""
        return self._cost(Tokens(request_bytes // _BYTES_PER_TOKEN, _USUAL_OUTPUT_TOKENS), {}, None) or 0.0

    def dearest(self, request_bytes: int, output_tokens: int) -> float:
        """The most that a call can cost. Infinite where only its bill will tell."""
        given = request_bytes // _FEWEST_BYTES_PER_TOKEN
        cost = self._cost(Tokens(given, output_tokens, written=given), {}, None)
        cost = self.unknown().cost_usd if cost is None else cost
        return math.inf if cost is None else cost

    def _cost(self, tokens: Tokens, usage: dict[str, Any], service_tier: Any) -> float | None:
        if self.prices:
            return self.prices.cost(tokens)
        if not self.registry:
            return None
        given: dict[str, Any] = {"cached_tokens": tokens.cached, "cache_write_tokens": tokens.written}
        if tokens.written_for_an_hour:
            given["cache_creation_token_details"] = {
                "ephemeral_5m_input_tokens": tokens.written - tokens.written_for_an_hour,
                "ephemeral_1h_input_tokens": tokens.written_for_an_hour,
            }
        try:
            counted = litellm().Usage(
                prompt_tokens=tokens.input,
                completion_tokens=tokens.output,
                total_tokens=tokens.input + tokens.output,
                prompt_tokens_details=given,
                reasoning_tokens=tokens.reasoning,
                **{name: usage[name] for name in ("inference_geo", "speed") if usage.get(name)},
            )
            costs = litellm().cost_per_token(
                model=self.priced_as,
                custom_llm_provider=self.provider,
                prompt_tokens=tokens.input,
                completion_tokens=tokens.output,
                usage_object=counted,
                service_tier=service_tier or usage.get("service_tier"),
                data_residency=_RESIDENCIES.get(host_of(base_url(self.provider)) or ""),
                **{"vertex_location" if self.provider == "vertex_ai" else "region_name": region(self.provider)},
            )
        except Exception:  # The class varies by provider. The call is then recorded with an unknown cost.
            return None
        return _amount(sum(costs)) or None

    def _source(self, name: str) -> dict[str, Any]:
        registry = self.registry if name == "model_registry" else None
        return {"name": name, "model": self.model, "priced_as": self.priced_as, "registry": registry}


def _bill(usage: dict[str, Any]) -> float | None:
    """With the user's own upstream key, OpenRouter's `cost` is only its fee."""
    cost = _amount(usage.get("cost"))
    if cost is None or not usage.get("is_byok"):
        return cost
    upstream = _amount((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    return None if upstream is None else cost + upstream


def _amount(value: Any) -> float | None:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    return float(value) if is_number and 0 <= value < math.inf else None


def _count(counts: Any, *names: str) -> int:
    """Under the first of `names` that has one."""
    stated = (_amount(counts.get(name)) for name in names) if isinstance(counts, dict) else ()
    return int(next(filter(None, stated), 0))
