"""Which providers serve which API. The harness may import this: it loads neither litellm nor aiohttp."""

from typing import Literal

from pytest_lemans.errors import ConfigError

Api = Literal["messages", "responses"]

_SERVED_BY: dict[Api, tuple[str, str]] = {
    "messages": ("Anthropic Messages", "anthropic"),
    "responses": ("OpenAI Responses", "openai"),
}


def require_api(model: str, api: Api) -> None:
    """Raise `ConfigError` unless the provider of `model` speaks `api`. The gateway does not translate."""
    title, maker = _SERVED_BY[api]
    if not model.startswith((f"{maker}/", "openrouter/")):
        raise ConfigError(
            f"model {model} cannot be used by an agent that speaks the {title} API. Name a model as {maker}/ID or "
            f"openrouter/ID. For a server of your own, use {maker}/ID and set {maker.upper()}_API_BASE."
        )
