"""Prices that are newer than those inside the installed litellm."""

from __future__ import annotations

import http.client
import json
import logging
import os
import time
import urllib.request
from pathlib import Path
from typing import Any

from miniswen.cli.files import replace_file
from miniswen.cli.progress import complain
from miniswen.protocols import Failure
from miniswen.provider.library import litellm

_SOURCE = "https://raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json"
_LARGEST = 64 * 2**20
_TIMEOUT = 15


class RefreshFailure(Failure):
    pass


def location() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "miniswen", "prices.json")


def refresh() -> int:
    """Returns the number of priced models. After a failure, what was stored is still there."""
    url = os.environ.get("LITELLM_MODEL_COST_MAP_URL") or _SOURCE
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            content = response.read(_LARGEST)
        count = len(_priced(content))
        replace_file(location(), content)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RefreshFailure(f"cannot refresh prices from {url}: {error}") from None
    return count


def apply(model: str) -> str | None:
    """Give litellm the stored price of `model`, if there is one, and return the day it was fetched."""
    name = model.partition("#")[0]
    provider, _, model_id = name.partition("/")
    try:
        stored = _priced(location().read_bytes())
        entries = {
            key: entry
            for key, entry in stored.items()
            if key == name or (key == model_id and entry.get("litellm_provider") == provider)
        }
        if not entries:
            return None
        _register(entries)
        return time.strftime("%Y-%m-%d", time.gmtime(location().stat().st_mtime))
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        complain(f"warning: ignoring {location()} ({error}); run miniswen --refresh-registry")
        return None


def _priced(content: bytes) -> dict[str, dict[str, Any]]:
    entries = json.loads(content)
    priced = {
        name: entry
        for name, entry in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(entry, dict) and isinstance(entry.get("input_cost_per_token"), (int, float))
    }
    if not priced:
        raise ValueError("it is not a price list")
    return priced


def _register(entries: dict[str, Any]) -> None:
    """litellm warns of every model that is newer than its own list, which is what these prices are for."""
    register, logger = litellm().register_model, logging.getLogger("LiteLLM")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        register(entries)
    finally:
        logger.setLevel(level)
