"""A ChatGPT subscription, used by Codex from inside the sandbox."""

import base64
import hashlib
import json
import os
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from miniswen.provider import registry
from miniswen.provider.pricing import Prices, Tokens
from pytest_lemans.bench.task import AgentSettings, Network
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.model import CostSource, Usage
from pytest_lemans.sandboxes.egress.rules import Rules, parse_host

_HOURS_NEEDED = 10
_HOSTS = {"openai_base_url": ("chatgpt.com",), "chatgpt_base_url": ("chatgpt.com", "auth.openai.com")}


def read_login() -> bytes:
    """An auth.json for the sandbox. A refresh there would end the host's own login, so it gets no refresh token."""
    home = os.environ.get("CODEX_HOME") or "~/.codex"
    path = Path(os.environ.get("LEMANS_CODEX_AUTH_FILE") or f"{home}/auth.json").expanduser()
    fix = "Run `codex login`, or name another file in LEMANS_CODEX_AUTH_FILE."
    try:
        tokens = json.loads(path.read_bytes())["tokens"]
        secrets = [tokens["access_token"], tokens["id_token"]]
        hours_left = (_expiry(tokens["access_token"]) - time.time()) / 3600
    except OSError as error:
        raise ConfigError(f"cannot read Codex's login {path}: {error.strerror}. {fix}") from error
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ConfigError(
            f"{path} holds no ChatGPT login. {fix} For an API key, set OPENAI_API_KEY and remove "
            "agent.expose_credentials."
        ) from None
    if hours_left < _HOURS_NEEDED:
        raise ConfigError(
            f"the login in {path} lasts {max(hours_left, 0):.1f} more hours, and must last {_HOURS_NEEDED}, "
            f"since the sandbox cannot refresh it. {fix}"
        )
    for secret in secrets:
        _filter_from_stored_files(str(secret))
    kept = {name: tokens.get(name) for name in ("access_token", "id_token", "account_id")}
    # Codex requires the field, and tries to refresh a login whose last refresh is old.
    login = {"tokens": {**kept, "refresh_token": ""}, "last_refresh": datetime.now(UTC).isoformat()}
    return json.dumps({"auth_mode": "chatgpt", **login}).encode()


def require_hosts(network: Network, config: Mapping[str, Any]) -> None:
    rules = Rules(network)
    hosts: set[str] = set()
    for key, usual in _HOSTS.items():
        hosts.update([_host_of(key, config[key])] if key in config else usual)
    if refused := sorted(host for host in hosts if rules.refusal(parse_host(host))):
        raise ConfigError(
            f"with agent.expose_credentials, codex must reach {', '.join(refused)}, which the agent's network does "
            f"not allow. Set agent.environment.network to {{mode: allowlist, hosts: [{', '.join(sorted(hosts))}]}}."
        )


class Estimator:
    """What Codex's own token counts would cost at API prices."""

    def __init__(self, settings: AgentSettings, model: str, model_id: str) -> None:
        stated = settings.prices_of(model)
        prices = Prices(stated.input, stated.output, stated.cached_input) if stated else _registry_prices(model_id)
        if prices is None:
            raise ConfigError(
                f"model {model} has no known price, so its cost could not be estimated. Check its name, or price it "
                f'in dollars per million tokens: agent: {{prices: {{"{model}": {{input: 1.25, output: 10}}}}}}'
            )
        self._prices = prices
        listed = None if stated else registry.installed_name()
        self._source = CostSource(name="codex_estimate", model=model, priced_as=f"openai/{model_id}", registry=listed)
        self.note = f"estimated from Codex's own token counts, at the prices of {listed or 'agent.prices'}"

    def priced(self, usage: Usage) -> Usage:
        if usage.input_tokens is None:
            return usage
        cost = self._prices.cost(Tokens(usage.input_tokens, usage.output_tokens or 0, usage.cached_tokens or 0))
        return usage.model_copy(update={"cost_usd": cost, "cost_source": self._source})


def _expiry(jwt: str) -> float:
    return float(json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))["exp"])


def _filter_from_stored_files(secret: str) -> None:
    """The store filters the value of every `*_TOKEN` variable, from patches and graders' logs too."""
    os.environ[f"LEMANS_CODEX_{hashlib.sha256(secret.encode()).hexdigest()[:12].upper()}_TOKEN"] = secret


def _host_of(key: str, url: Any) -> str:
    try:
        return str(parse_host(urlsplit(str(url)).hostname or ""))
    except ValueError:
        raise ConfigError(f"agent.options.config: {key} must be a URL, such as https://chatgpt.com/") from None


def _registry_prices(model_id: str) -> Prices | None:
    entry = registry.installed().get(model_id) or {}
    if not entry.get("input_cost_per_token") or not entry.get("output_cost_per_token"):
        return None
    cached = entry.get("cache_read_input_token_cost") or entry["input_cost_per_token"]
    return Prices(entry["input_cost_per_token"] * 1e6, entry["output_cost_per_token"] * 1e6, cached * 1e6)
