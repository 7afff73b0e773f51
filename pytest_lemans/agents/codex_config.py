"""The settings that Codex is started with."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_lemans.errors import ConfigError

TOKEN_VARIABLE = "LEMANS_GATEWAY_TOKEN"

_DEFAULTS = {
    # A login shell reads /etc/profile, which on Debian replaces the image's PATH.
    "allow_login_shell": False,
    # Some models would otherwise be called at a dearer tier than the one that they are priced at.
    "features.fast_mode": False,
    "features.apps": False,
    "features.plugins": False,
    "features.image_generation": False,
}
_FIXED = {
    "web_search": "disabled",
    "check_for_update_on_startup": False,
    "analytics.enabled": False,
    "feedback.enabled": False,
    "otel.exporter": "none",
    "otel.metrics_exporter": "none",
    "otel.trace_exporter": "none",
    "cli_auth_credentials_store": "file",
    # An outage must end as an error, not as the agent's timeout.
    "features.unbounded_connection_retries": False,
}
_RESERVED = (
    *_FIXED,
    *("model", "model_provider", "model_providers", "model_reasoning_effort", "approval_policy", "sandbox_mode"),
)
_DAY_IN_MS = 24 * 3600 * 1000


def config_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by dotted key, with those of `agent.options`. Raises `ConfigError`."""
    if unknown := sorted(options.keys() - {"config"}):
        raise ConfigError(f"agent.options: codex has no option {', '.join(unknown)}; its only option is config")
    config = options.get("config") or {}
    if not isinstance(config, Mapping):
        raise ConfigError("agent.options.config must map keys of Codex's config.toml to values")
    overrides = dict(_flattened(config))
    for key, value in overrides.items():
        if any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in _RESERVED):
            raise ConfigError(
                f"agent.options.config: the harness sets {key} itself; remove it. "
                "The model and its effort come from agent.model, as in openai/gpt-5.5#high."
            )
        _toml(key, value)
    return _DEFAULTS | overrides | _FIXED


def gateway_config(url: str) -> dict[str, Any]:
    provider = {
        "name": "lemans",
        "base_url": f"{url}/v1",
        "env_key": TOKEN_VARIABLE,
        "wire_api": "responses",
        # The gateway retries, and stays silent while it does.
        "request_max_retries": 0,
        "stream_idle_timeout_ms": _DAY_IN_MS,
    }
    return {"model_provider": "lemans", "model_providers.lemans": provider}


def config_arguments(config: Mapping[str, Any]) -> list[str]:
    """As flags, which beat every config.toml, a task's own included."""
    return [word for key, value in config.items() for word in ("-c", f"{key}={_toml(key, value)}")]


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        # A flag cannot quote a dot, so a table with one in a key is passed whole.
        if isinstance(value, Mapping) and not any("." in name for name in value):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _toml(key: str, value: Any) -> str:
    if value is None:
        raise ConfigError(f"agent.options.config: {key} has an empty value, which TOML cannot hold; set or remove it")
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key, name)} = {_toml(key, item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_toml(key, item) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
