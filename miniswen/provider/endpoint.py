"""One model at its provider."""

from __future__ import annotations

import asyncio
from typing import Any

from miniswen.protocols import Reply
from miniswen.provider.errors import ProviderError, UnusableModel, classify
from miniswen.provider.library import litellm
from miniswen.provider.pricing import Prices, Pricing

# Long enough for a long chain of thought, since the cost of a call that we give up on is never reported.
_CALL_TIMEOUT = 1200


class Endpoint:
    def __init__(self, model: str, prices: Prices | None = None, max_output_tokens: int = 0) -> None:
        """`model` is `provider/id#effort`. Raises `UnusableModel` for what can be known without a call."""
        self.model = model
        self.name, _, self._effort = model.partition("#")
        model_id, provider = _locate(self.name)
        _require_settings(self.name, provider)
        entry = _registry_entry(self.name)
        in_registry = bool(entry.get("input_cost_per_token") or entry.get("output_cost_per_token"))
        self._pricing = Pricing(model, provider, f"{provider}/{model_id}", prices, in_registry)
        if not self._pricing.possible:
            raise UnusableModel(
                f"model {self.name} has no known price, so its spend could not be counted. Check its name, or price "
                f'it in bench.yml, in dollars per million tokens (0 is allowed): agent: {{prices: {{"{self.name}": '
                "{input: 1.25, output: 10}}}"
            )
        self._output_cap = min(max_output_tokens, entry.get("max_output_tokens") or max_output_tokens)

    async def complete(self, request: dict[str, Any]) -> Reply:
        """One attempt at a chat completion. Raises `ProviderError`."""
        arguments = {**request, "model": self.name, "max_retries": 0, "timeout": _CALL_TIMEOUT}
        if self._effort:
            arguments["reasoning_effort"] = self._effort
        if self._output_cap:
            arguments["max_tokens"] = min(self._output_cap, request.get("max_tokens") or self._output_cap)
        try:
            # litellm's own timeout is for each read, so a reply that trickles would outlast it.
            response = await asyncio.wait_for(litellm().acompletion(**arguments), _CALL_TIMEOUT)
        except asyncio.TimeoutError as error:
            raise ProviderError(f"no reply in {_CALL_TIMEOUT} seconds", "transient") from error
        except Exception as error:
            raise classify(error) from error
        completion = response.model_dump(mode="json", exclude_none=True, warnings=False)
        if upstream := response._hidden_params.get("upstream_provider"):
            completion["provider"] = upstream
        spend = self._pricing.spend(completion.get("usage") or {}, response._hidden_params.get("response_cost"))
        return Reply(completion, spend)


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
