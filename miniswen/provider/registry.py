"""Price lists: the one inside the installed litellm, and newer ones."""

from __future__ import annotations

import functools
import http.client
import importlib.metadata
import json
import logging
import os
import re
import time
import urllib.request
from pathlib import Path
from typing import Any

from miniswen.provider.library import litellm

Entries = dict[str, dict[str, Any]]

_SOURCE = "https://raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json"
_INSTALLED = "litellm/model_prices_and_context_window_backup.json"
_LARGEST = 64 * 2**20
_TIMEOUT = 15

_newer_sources: dict[str, str] = {}


class NoPriceList(Exception):
    pass


def source_of(name: str) -> str:
    """The list that prices this model."""
    return _newer_sources.get(name) or installed_name()


@functools.cache
def installed_name() -> str:
    return f"litellm {importlib.metadata.version('litellm')}"


@functools.cache
def installed() -> Entries:
    """From litellm's data file, since importing litellm costs seconds and 250 MB."""
    return dict(json.loads(Path(str(importlib.metadata.distribution("litellm").locate_file(_INSTALLED))).read_bytes()))


def download() -> Entries:
    try:
        with urllib.request.urlopen(_url(), timeout=_TIMEOUT) as response:
            return priced(response.read(_LARGEST))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise NoPriceList(f"cannot refresh prices from {_shown_url()}: {error}") from None


def priced(content: bytes) -> Entries:
    """Raises `ValueError`."""
    entries = json.loads(content)
    found = {
        name: entry
        for name, entry in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(entry, dict) and isinstance(entry.get("input_cost_per_token"), (int, float))
    }
    if not found:
        raise ValueError("it is not a price list")
    return found


def look_up(name: str) -> str:
    """Take the price of `name` from today's list, downloaded once. Returns what to say if that gave none."""
    newest, source = _newest()
    if newest is None:
        return source
    adopt(name, newest, source)
    return f"nor is it in {_shown_url()}"


def adopt(name: str, entries: Entries, source: str) -> None:
    """Give litellm the price of `name`, if `entries` have one."""
    provider, _, model_id = name.partition("/")
    own = {
        key: entry
        for key, entry in entries.items()
        if key == name or (key == model_id and str(entry.get("litellm_provider")).startswith(provider))
    }
    if not own:
        return
    # litellm warns of every model that is newer than its own list, which is what these prices are for.
    register, logger = litellm().register_model, logging.getLogger("LiteLLM")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        register(own)
    finally:
        logger.setLevel(level)
    _newer_sources[name] = source


@functools.cache
def _newest() -> tuple[Entries | None, str]:
    """The list and its name, or why there is none."""
    try:
        return download(), f"{_shown_url()}, prices of {time.strftime('%Y-%m-%d', time.gmtime())}"
    except NoPriceList as failure:
        return None, str(failure)


def _url() -> str:
    return os.environ.get("LITELLM_MODEL_COST_MAP_URL") or _SOURCE


def _shown_url() -> str:
    """It goes into results, so without a password or a query."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", _url())
