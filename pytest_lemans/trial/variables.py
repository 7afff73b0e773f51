"""Gives a task's variables their values. The host's are read only where the user allows the name."""

import os
from collections.abc import Iterable

from pytest_lemans.bench.task import HostVariable, Variables
from pytest_lemans.errors import ConfigError, UnsupportedError
from pytest_lemans.results.redaction import treat_as_secret
from pytest_lemans.trial.request import RunContext


def resolve(variables: Variables, run: RunContext) -> dict[str, str]:
    """From here on, the host's values among them are filtered out of every stored file."""
    require([variables], run)
    return {name: value if isinstance(value, str) else _value_of(value, run) for name, value in variables.items()}


def require(tables: Iterable[Variables], run: RunContext) -> None:
    """Raises `UnsupportedError` for names that are not allowed, and `ConfigError` for allowed ones that are unset."""
    wanted = [value for table in tables for value in table.values() if isinstance(value, HostVariable)]
    treat_as_secret(variable.name for variable in wanted if variable.name in run.host_variables)
    needed = sorted({variable.name for variable in wanted if variable.default is None})
    if refused := [name for name in needed if name not in run.host_variables]:
        flags = " ".join(f"--lemans-env {name}" for name in refused)
        raise UnsupportedError(f"the task asks for this machine's {', '.join(refused)}; to allow that, pass {flags}")
    if unset := [name for name in needed if name not in os.environ]:
        raise ConfigError(
            f"--lemans-env allows {', '.join(unset)}, which a task needs and this machine has not set. "
            "Export it, or leave the flag out to skip that task."
        )


def _value_of(variable: HostVariable, run: RunContext) -> str:
    default = variable.default or ""
    return os.environ.get(variable.name, default) if variable.name in run.host_variables else default
