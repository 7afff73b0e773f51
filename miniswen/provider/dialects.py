"""What each provider must be told so that it caches a conversation, and routes it as the user wants."""

from __future__ import annotations

from typing import Any

from miniswen.provider.settings import provider_order

# Everyone else caches unasked, and a server that only imitates OpenAI may refuse the mark.
_SELLERS_OF_CLAUDE = ("openrouter", "bedrock", "vertex_ai", "azure_ai")


def in_dialect(request: dict[str, Any], provider: str, model_id: str) -> dict[str, Any]:
    """The arguments for litellm."""
    arguments = dict(request)
    cache_key = arguments.pop("prompt_cache_key", None)
    if provider == "anthropic" or (provider in _SELLERS_OF_CLAUDE and "claude" in model_id.lower()):
        arguments["messages"] = _with_breakpoints(request["messages"])
    if provider == "openrouter":
        extras = {"prompt_cache_key": cache_key, "provider": _routing()}
        arguments["extra_body"] = {name: value for name, value in extras.items() if value}
    return arguments


def _with_breakpoints(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Marks the end of this request, to write the cache, and the end of the one before, to read it."""
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    marked = {len(messages) - 1, *(index - 1 for index in replies[-1:])}
    return [
        {**message, "cache_control": {"type": "ephemeral"}} if index in marked and message.get("content") else message
        for index, message in enumerate(messages)
    ]


def _routing() -> dict[str, Any] | None:
    order = provider_order()
    return {"order": order, "allow_fallbacks": False} if order else None
