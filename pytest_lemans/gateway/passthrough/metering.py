"""Prices the usage of either API by the rules of a chat completion."""

from dataclasses import replace
from typing import Any

from miniswen.protocols import Spend
from miniswen.provider.library import litellm
from miniswen.provider.pricing import Pricing
from pytest_lemans.gateway.passthrough.allowed import Json
from pytest_lemans.gateway.passthrough.transcript import Transcript

# A write to Anthropic's one-hour cache costs twice the input price, of which `Prices` counts 1.25.
_HOUR_SURCHARGE = 0.75


def spend_of(transcript: Transcript, pricing: Pricing) -> Spend:
    stated = transcript.usage
    # Anthropic counts cache reads and writes beside `input_tokens`, and OpenAI within them.
    read, written = _count(stated, "cache_read_input_tokens"), _count(stated, "cache_creation_input_tokens")
    input_tokens = _count(stated, "input_tokens") + read + written
    read = read or _count(stated.get("input_tokens_details"), "cached_tokens")
    written = written or _count(stated.get("input_tokens_details"), "cache_write_tokens")
    for_an_hour = min(written, _count(stated.get("cache_creation"), "ephemeral_1h_input_tokens"))

    details: Json = {"cached_tokens": read, "cache_write_tokens": written}
    if for_an_hour:
        lifetimes = {"ephemeral_5m_input_tokens": written - for_an_hour, "ephemeral_1h_input_tokens": for_an_hour}
        details["cache_creation_token_details"] = lifetimes
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": _count(stated, "output_tokens"),
        "prompt_tokens_details": details,
    }
    spend = pricing.spend(stated | usage, _registry_cost(pricing, usage, transcript.service_tier))
    if pricing.prices and spend.cost_usd and spend.cost_source and spend.cost_source["name"] == "agent_prices":
        return replace(spend, cost_usd=spend.cost_usd + for_an_hour * _HOUR_SURCHARGE * pricing.prices.input / 1e6)
    return spend


def _registry_cost(pricing: Pricing, usage: Json, service_tier: str | None) -> float | None:
    if not pricing.in_registry:
        return None
    try:
        costs = litellm().cost_per_token(
            model=pricing.priced_as,
            custom_llm_provider=pricing.provider,
            prompt_tokens=usage["prompt_tokens"],
            completion_tokens=usage["completion_tokens"],
            usage_object=litellm().Usage(**usage),
            service_tier=service_tier,
        )
    except Exception:  # The class varies by provider. The call is then recorded with an unknown cost.
        return None
    return float(sum(costs))


def _count(counts: Any, name: str) -> int:
    value = counts.get(name) if isinstance(counts, dict) else None
    return value if isinstance(value, int) and value > 0 else 0
