"""One model at its provider."""

from __future__ import annotations

import asyncio
import contextlib
import os
from typing import Any

from miniswen.protocols import Reply, Spend
from miniswen.provider.dialects import in_dialect
from miniswen.provider.errors import UnusableModel, billed_completion, classify, lost_a_reply
from miniswen.provider.library import litellm
from miniswen.provider.pricing import Prices, Pricing

# Long enough for a long chain of thought, since the cost of a call that we give up on is never reported.
_CALL_TIMEOUT = 1200
# With the retries before it, a call must end within the hour that a gateway's clients wait.
_LONGEST_CALL_TIMEOUT = 2700


class Endpoint:
    def __init__(self, model: str, prices: Prices | None = None, max_output_tokens: int = 0) -> None:
        """`model` is `provider/id#effort`. Raises `UnusableModel` for what can be known without a call."""
        self.model = model
        self.name, _, self._effort = model.partition("#")
        model_id, provider = _locate(self.name)
        _require_settings(self.name, provider)
        entry = _registry_entry(self.name)
        in_registry = bool(entry.get("input_cost_per_token") or entry.get("output_cost_per_token"))
        self.pricing = Pricing(model, provider, f"{provider}/{model_id}", prices, in_registry)
        if not self.pricing.possible:
            raise UnusableModel(
                f"model {self.name} has no known price, so its spend could not be counted. Check its name, or price "
                f'it in bench.yml, in dollars per million tokens (0 is allowed): agent: {{prices: {{"{self.name}": '
                "{input: 1.25, output: 10}}}"
            )
        if self._effort:
            _require_effort(self.name, model_id, provider, self._effort)
        self._model_id = model_id
        self.timeout = _call_timeout()
        self._lost_replies = 0
        self.output_cap = min(max_output_tokens, entry.get("max_output_tokens") or max_output_tokens)

    async def complete(self, request: dict[str, Any]) -> Reply:
        """One attempt at a chat completion. Raises `ProviderError`, unless there is spend or a refusal to record."""
        reply = await self._attempt(request)
        if self._lost_replies:
            reply.completion["lost_replies"], self._lost_replies = self._lost_replies, 0
        return reply

    async def _attempt(self, request: dict[str, Any]) -> Reply:
        try:
            # litellm's own timeout is for each read, so a reply that trickles would outlast it.
            response = await asyncio.wait_for(litellm().acompletion(**self._arguments(request)), self.timeout)
        except asyncio.TimeoutError:
            # The model may have been writing all that time, so this is spend of an unknown size.
            return Reply({"choices": [], "given_up": f"a call got no reply in {self.timeout:g} s"}, Spend())
        except Exception as error:
            return self._reply_in(error)
        completion = response.model_dump(mode="json", exclude_none=True, warnings=False)
        if upstream := response._hidden_params.get("upstream_provider"):
            completion["provider"] = upstream
        spend = self.pricing.spend(completion.get("usage") or {}, response._hidden_params.get("response_cost"))
        return Reply(completion, spend)

    def _arguments(self, request: dict[str, Any]) -> dict[str, Any]:
        arguments = in_dialect(request, self.pricing.provider, self._model_id)
        arguments.update(model=self.name, max_retries=0, timeout=2 * self.timeout)
        if self._effort:
            arguments["reasoning_effort"] = self._effort
        if self.output_cap:
            arguments["max_tokens"] = min(self.output_cap, request.get("max_tokens") or self.output_cap)
        return arguments

    def _reply_in(self, error: Exception) -> Reply:
        if billed := billed_completion(error):
            return Reply(_without_text("error"), self.pricing.spend(billed["usage"], None))
        failure = classify(error)
        if failure.kind == "content_policy":
            return Reply(_without_text("content_filter"), Spend(0, 0, 0, 0, 0.0))
        self._lost_replies += lost_a_reply(error)
        raise failure from error


def _without_text(finish_reason: str) -> dict[str, Any]:
    """The provider's own words stay out, as they may quote the key."""
    return {"choices": [{"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": finish_reason}]}


def _call_timeout() -> float:
    text = os.environ.get("LEMANS_CALL_TIMEOUT") or str(_CALL_TIMEOUT)
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _LONGEST_CALL_TIMEOUT:
            return float(text)
    raise UnusableModel(
        f"LEMANS_CALL_TIMEOUT is {text!r}. Set it to seconds, above 0 and up to {_LONGEST_CALL_TIMEOUT}."
    )


def _require_effort(name: str, model_id: str, provider: str, effort: str) -> None:
    try:
        litellm().get_optional_params(model=model_id, custom_llm_provider=provider, reasoning_effort=effort)
    except Exception as error:  # The class varies by provider.
        raise UnusableModel(
            f"model {name} does not take the reasoning effort {effort!r}. Remove #{effort} from its name, or, if it "
            "is a reasoning model, use an effort that it knows, such as low, medium or high."
        ) from error


def _locate(name: str) -> tuple[str, str]:
    try:
        model_id, provider, *_ = litellm().get_llm_provider(name)
    except Exception as error:
        raise UnusableModel(
            f"model {name} names no known provider. Write it as PROVIDER/ID, with a provider such as openai, "
            "anthropic or openrouter. For a server of your own, use openai/ID and set OPENAI_API_BASE."
        ) from error
    return model_id, provider


def _require_settings(name: str, provider: str) -> None:
    if missing := litellm().validate_environment(name)["missing_keys"]:
        hint = " (to any text, if the server at OPENAI_API_BASE needs no key)" if provider == "openai" else ""
        raise UnusableModel(f"model {name} needs {', '.join(missing)}. Set it in the environment{hint}.")


def _registry_entry(name: str) -> dict[str, Any]:
    try:
        return dict(litellm().get_model_info(name))
    except Exception:  # The class that litellm raises for an unlisted model varies by provider.
        return {}
