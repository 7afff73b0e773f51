"""Benchmark coding agents with pytest.

These names are the public API. Each loads when it is first used, since every pytest run imports this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_lemans.agents.command import CommandAgent
    from pytest_lemans.agents.protocol import Agent, AgentContext, AgentResponse
    from pytest_lemans.api import load_bench, read_results, run
    from pytest_lemans.bench.task import Bench, Task
    from pytest_lemans.errors import (
        AccountingError,
        ConfigError,
        GatewayError,
        GradingError,
        IncompleteRun,
        LemansError,
        SandboxError,
        TransferError,
        UnsupportedError,
    )
    from pytest_lemans.results.model import Result, Usage
    from pytest_lemans.sandboxes.protocol import Backend, Capabilities, ExecResult, Sandbox, SandboxSpec

__version__ = "2.0.0"
__all__ = [
    "AccountingError",
    "Agent",
    "AgentContext",
    "AgentResponse",
    "Backend",
    "Bench",
    "Capabilities",
    "CommandAgent",
    "ConfigError",
    "ExecResult",
    "GatewayError",
    "GradingError",
    "IncompleteRun",
    "LemansError",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxSpec",
    "Task",
    "TransferError",
    "UnsupportedError",
    "Usage",
    "load_bench",
    "read_results",
    "run",
]

# The lightest first.
_HOMES = ("errors", "results.model", "bench.task", "sandboxes.protocol", "agents.protocol", "agents.command", "api")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        modules = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
