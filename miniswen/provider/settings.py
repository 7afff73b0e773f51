"""Reaching a provider: litellm, the login and what each must be told."""

from __future__ import annotations

import functools
import gc
import importlib
import os
from typing import Any
from urllib.parse import urlsplit

from miniswen.provider.faults import UnusableModel

# The one place that imports litellm.

_SETTINGS = {
    # No downloads: prices must not change in the middle of a run.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_OFFLINE_MODE": "true",
    # Otherwise it takes keys from any .env file above the virtualenv.
    "LITELLM_MODE": "PRODUCTION",
    # Otherwise it searches and copies the whole conversation after each call, for a log that nobody reads.
    "MAX_BASE64_LENGTH_FOR_LOGGING": "0",
}


@functools.cache
def litellm(part: str = "") -> Any:
    """The module, or one below it. The first call takes seconds."""
    if part:
        return importlib.import_module(f"{litellm().__name__}.{part}")
    os.environ.update(_SETTINGS)
    gc.disable()
    try:
        module: Any = importlib.import_module("litellm")
        # Otherwise a long conversation has the collector go through all of litellm every few calls.
        gc.freeze()
    finally:
        gc.enable()
    module.suppress_debug_info = True
    return module


def has_litellm() -> bool:
    """Whether `litellm()` returns at once."""
    return litellm.cache_info().currsize > 0


# What the environment says of a provider: where it is, and how to log in. The variables are those of litellm.

USUAL_URLS = {
    "anthropic": "https://api.anthropic.com",
    "openai": "https://api.openai.com/v1",
    "openrouter": "https://openrouter.ai/api/v1",
}
_OPENAI = "OPENAI_BASE_URL OPENAI_API_BASE"
_ANTHROPIC = "ANTHROPIC_API_BASE ANTHROPIC_BASE_URL"
_WATSONX = "WATSONX_API_BASE WATSONX_URL WX_URL WML_URL"
# In litellm's order. Every other provider reads its own name and _API_BASE.
_URL_VARIABLES = {
    "ai21_chat": "AI21_API_BASE",
    "anthropic": _ANTHROPIC,
    "anthropic_text": _ANTHROPIC,
    "azure_text": "AZURE_API_BASE",
    "bedrock": "AWS_BEDROCK_RUNTIME_ENDPOINT",
    "cohere_chat": "COHERE_API_BASE",
    "custom_openai": _OPENAI,
    "databricks": "DATABRICKS_API_BASE DATABRICKS_HOST",
    "datarobot": "DATAROBOT_ENDPOINT",
    "featherless_ai": "FEATHERLESS_AI_API_BASE FEATHERLESS_API_BASE",
    "fireworks_ai": "FIREWORKS_API_BASE",
    "friendliai": "FRIENDLI_API_BASE",
    "gradient_ai": "GRADIENT_AI_AGENT_ENDPOINT",
    "huggingface": "HF_API_BASE HUGGINGFACE_API_BASE",
    "lambda_ai": "LAMBDA_API_BASE",
    "meta_llama": "LLAMA_API_BASE",
    "mistral": "MISTRAL_AZURE_API_BASE MISTRAL_API_BASE",
    "ollama_chat": "OLLAMA_API_BASE",
    "openai": _OPENAI,
    "scx-ai": "SCX_API_BASE",
    "tensormesh": "TENSORMESH_SERVERLESS_BASE_URL",
    "text-completion-openai": _OPENAI,
    "vertex_ai": "VERTEXAI_API_BASE",
    "vertex_ai_beta": "GEMINI_API_BASE",
    "watsonx": _WATSONX,
    "watsonx_text": _WATSONX,
}
_REGION_VARIABLES = {
    "bedrock": "AWS_REGION_NAME AWS_REGION AWS_DEFAULT_REGION",
    "sagemaker": "AWS_REGION_NAME AWS_REGION AWS_DEFAULT_REGION",
    "vertex_ai": "VERTEXAI_LOCATION VERTEX_LOCATION",
}
# Logins that litellm uses, although its own check asks for others.
_OTHER_LOGINS = {
    "azure": "AZURE_API_KEY AZURE_OPENAI_API_KEY AZURE_AD_TOKEN AZURE_CLIENT_ID",
    "azure_ai": "AZURE_AD_TOKEN AZURE_CLIENT_ID",
    "bedrock": "AWS_BEARER_TOKEN_BEDROCK",
    "vertex_ai": "VERTEXAI_PROJECT VERTEXAI_CREDENTIALS GOOGLE_APPLICATION_CREDENTIALS",
}


def base_url(provider: str) -> str | None:
    """None if the user has named no address."""
    return _first(_URL_VARIABLES.get(provider, f"{provider.upper().replace('-', '_')}_API_BASE"))


def host_of(url: str | None) -> str | None:
    """Some providers take an address without a scheme."""
    try:
        return urlsplit(url if "//" in url else f"//{url}").hostname if url else None
    except ValueError:
        return None


def region(provider: str) -> str | None:
    return _first(_REGION_VARIABLES.get(provider, ""))


def provider_order() -> list[str]:
    """The only providers that OpenRouter may pass a call to, if there are any."""
    names = _first("LEMANS_PROVIDER_ORDER OPENROUTER_PROVIDER_ORDER") or ""
    return [name.strip() for name in names.split(",") if name.strip()]


def require_login(name: str, provider: str) -> None:
    if provider.startswith("vertex_ai"):
        try:
            importlib.import_module("google.auth")
        except ImportError:
            raise UnusableModel(
                f"model {name} needs the `vertex` extra to log in. Run: pip install 'pytest-lemans[vertex]'"
            ) from None
    if _first(_OTHER_LOGINS.get(provider, "")):
        missing = [f"{provider.upper()}_API_BASE"] if provider.startswith("azure") and not base_url(provider) else []
    else:
        missing = litellm().validate_environment(name)["missing_keys"]
    if missing:
        hint = " (to any text, if the server at OPENAI_API_BASE needs no key)" if provider == "openai" else ""
        raise UnusableModel(f"model {name} needs {', '.join(missing)}. Set it in the environment{hint}.")


def login_arguments(provider: str) -> dict[str, str]:
    """litellm reads this variable, but its asynchronous client takes the token only as an argument."""
    token = _first("AZURE_AD_TOKEN") if provider == "azure" else None
    return {"azure_ad_token": token} if token and not _first("AZURE_API_KEY AZURE_OPENAI_API_KEY") else {}


def _first(variables: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables.split())), None)


# What each provider must be told so that it caches a conversation, and routes it as the user wants.

# Everyone else caches unasked, and a server that only imitates OpenAI may refuse the mark.
_SELLERS_OF_CLAUDE = ("openrouter", "bedrock", "vertex_ai", "azure_ai")


def in_dialect(request: dict[str, Any], provider: str, model_id: str) -> dict[str, Any]:
    """The arguments for litellm."""
    arguments = dict(request)
    cache_key = arguments.pop("prompt_cache_key", None)
    if provider == "anthropic" or (provider in _SELLERS_OF_CLAUDE and "claude" in model_id.lower()):
        arguments["messages"] = _with_breakpoints(request["messages"])
    if provider == "openrouter":
        extras = {"prompt_cache_key": cache_key, "provider": routing()}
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


def routing() -> dict[str, Any] | None:
    order = provider_order()
    return {"order": order, "allow_fallbacks": False} if order else None
