"""The agents and backends that a run knows."""

import hashlib
import importlib.util
import os
import sys
import traceback
from collections import ChainMap
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import pluggy

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes import LazyClasses


def builtin_agents() -> Mapping[str, type[Agent]]:
    return LazyClasses(
        {
            "aider": "agents.named:AiderAgent",
            "claude-code": "agents.claude_code:ClaudeCodeAgent",
            "codex": "agents.codex:CodexAgent",
            "command": "agents.command:CommandAgent",
            "mini-swe-agent": "agents.named:MiniSweAgent",
            "miniswen": "agents.miniswen:MiniswenAgent",
            "miniswen-installed": "agents.miniswen:MiniswenInstalledAgent",
            "nop": "agents.reference:NopAgent",
            "openhands": "agents.named:OpenHandsAgent",
            "oracle": "agents.reference:OracleAgent",
            "vibe": "agents.named:VibeAgent",
        }
    )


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


def merged(builtin: Mapping[str, Any], extensions: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    # pluggy lists the plugin registered last first.
    return ChainMap(*extensions, builtin)  # type: ignore[arg-type]
