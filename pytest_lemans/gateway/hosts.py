"""Which host serves a model. A resume asks before any gateway runs, so this never imports litellm."""

import os
from collections.abc import Mapping
from typing import Any

from miniswen.provider import registry
from miniswen.provider.settings import USUAL_URLS, base_url, host_of, provider_order, region
from pytest_lemans.bench.task import AgentSettings

_PROGRAMS = ("claude-code", "codex")
_CLOUDS_OF_CLAUDE_CODE = ("BEDROCK", "VERTEX", "FOUNDRY")


def endpoint_host(agent: AgentSettings, model: str) -> str:
    """Without its port. A provider's usual host goes by the provider's name, and its region if it has any."""
    if agent.expose_credentials and agent.name == "claude-code":
        return _host_of_claude_code(_table(agent.options.get("env")))
    if agent.expose_credentials and agent.name == "codex":
        return host_of(str(_table(agent.options.get("config")).get("openai_base_url") or "")) or "chatgpt.com"
    provider = provider_of(model.partition("#")[0])
    # The programs' calls are passed on as they are, so litellm's proxy and OpenRouter's routing do not apply.
    if agent.name in _PROGRAMS:
        return _named(provider, base_url(provider))
    if os.environ.get("USE_LITELLM_PROXY", "").strip().lower() == "true":
        provider = "litellm_proxy"
    host = _named(provider, base_url(provider))
    order = provider_order() if provider == "openrouter" else []
    return f"{host} via {','.join(order)}" if order else host


def _named(provider: str, url: str | None) -> str:
    host = host_of(url)
    if host and host != host_of(USUAL_URLS.get(provider)):
        return host
    return " ".join(filter(None, (provider, region(provider))))


def provider_of(name: str) -> str:
    if "/" in name:
        return name.partition("/")[0]
    listed = str(registry.installed().get(name, {}).get("litellm_provider", ""))
    # The list names some providers by one of their APIs, as in bedrock_converse.
    cloud = next((cloud for cloud in ("bedrock", "vertex_ai") if listed.startswith(cloud)), None)
    return cloud or listed or ("anthropic" if name.startswith("claude") else "openai")


def _host_of_claude_code(variables: Mapping[str, Any]) -> str:
    for cloud in _CLOUDS_OF_CLAUDE_CODE:
        if str(variables.get(f"CLAUDE_CODE_USE_{cloud}", "")).lower() in ("1", "true", "yes", "on"):
            return host_of(str(variables.get(f"ANTHROPIC_{cloud}_BASE_URL", ""))) or cloud.lower()
    return _named("anthropic", os.environ.get("ANTHROPIC_BASE_URL"))


def _table(option: Any) -> Mapping[str, Any]:
    """The agent reports an option of the wrong shape."""
    return option if isinstance(option, Mapping) else {}
