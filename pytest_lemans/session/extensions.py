"""The agents and backends that a run knows."""

import hashlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import pluggy

from pytest_lemans.agents.claude_code import ClaudeCodeAgent
from pytest_lemans.agents.codex import CodexAgent
from pytest_lemans.agents.miniswen import MiniswenAgent, MiniswenInstalledAgent
from pytest_lemans.agents.protocol import Agent
from pytest_lemans.agents.reference import NopAgent, OracleAgent
from pytest_lemans.errors import ConfigError

# The agents that ship with the harness.


def builtin_agents() -> dict[str, type[Agent]]:
    return {
        "claude-code": ClaudeCodeAgent,
        "codex": CodexAgent,
        "miniswen": MiniswenAgent,
        "miniswen-installed": MiniswenInstalledAgent,
        "nop": NopAgent,
        "oracle": OracleAgent,
    }


# Loads the files of `--lemans-require`, and lays what extensions register over the built-in.


def load_extension(plugins: pluggy.PluginManager, file: Path) -> None:
    """Register a Python file as a plugin, once."""
    if not file.is_file():
        raise ConfigError(f"{file}: there is no such extension; give the path of a Python file")
    if file.suffix == ".rb":
        raise ConfigError(f"{file}: extensions are Python here; docs/extensions.md shows how to rewrite it")
    if any(getattr(plugin, "__file__", None) == str(file) for plugin in plugins.get_plugins()):
        return
    name = f"lemans_extension_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
        plugins.register(module, name)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}:{lines[-1]}" if lines else file
        raise ConfigError(f"{place}: the extension failed to load: {type(error).__name__}: {error}") from error


def merged(builtin: Mapping[str, Any], extensions: list[Mapping[str, Any]]) -> dict[str, Any]:
    # pluggy lists the plugin registered last first.
    return {name: value for mapping in (builtin, *reversed(extensions)) for name, value in mapping.items()}
