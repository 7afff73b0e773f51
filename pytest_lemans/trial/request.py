"""What a trial is asked to do."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.agents.reference import OracleAgent
from pytest_lemans.bench.mcp_servers import filled_in, host_variables
from pytest_lemans.bench.task import HostVariable, Step, Task, Variables
from pytest_lemans.errors import ConfigError, UnsupportedError
from pytest_lemans.gateway.client import GatewayClient, SharedBudget
from pytest_lemans.results.model import Result, Revision
from pytest_lemans.results.redaction import treat_as_secret
from pytest_lemans.sandboxes.protocol import Backend
from pytest_lemans.trial.queue import Place

if TYPE_CHECKING:
    from pytest_lemans.trial.restart import Restart

# One step's place in its trial, and the names that its phases and files get there.


@dataclass(frozen=True)
class Stage:
    number: int
    step: Step
    multistep: bool
    last: bool

    @property
    def artifacts_folder(self) -> str:
        return f"artifacts/step-{self.number}" if self.multistep else "artifacts"

    def agent_name(self, name: str) -> str:
        return indexed(name, self.number) if self.multistep else name

    def grading_name(self, name: str) -> str:
        """The last grading is the trial's own, so it has no number."""
        return name if self.last else indexed(name, self.number)


def stages_of(task: Task) -> list[Stage]:
    return [Stage(number, step, task.multistep, number == len(task.steps)) for number, step in enumerate(task.steps, 1)]


def last_grading_name(result: Result, name: str) -> str:
    """What a file of the trial's latest grading is called: it has a number if the trial stopped at a gate."""
    gradings = [phase.name for phase in result.phases if phase.name.startswith("verifier")]
    number = gradings[-1].partition(".")[2] if gradings else ""
    return indexed(name, int(number)) if number.isdecimal() else name


def indexed(name: str, number: int) -> str:
    """`checks.json` becomes `checks.2.json`, and `agent` becomes `agent.2`."""
    stem, extension = posixpath.splitext(name)
    return f"{stem}.{number}{extension}"


# Everything that one trial needs.


@dataclass(frozen=True)
class RunContext:
    """What the trials of one run share."""

    run_id: str
    runs_directory: Path
    revision: Revision | None = None
    gateway: GatewayClient | None = None
    host_paths: tuple[Path, ...] = ()
    hidden_paths: tuple[Path, ...] = ()
    host_variables: tuple[str, ...] = ()
    """The names that tasks may read from the host's environment."""
    trusts_compose: bool = False
    progress: Callable[[str], None] = lambda line: None
    shared_budget: SharedBudget | None = None
    """The budget that this trial's spend counts against."""
    scratch: Path | None = None
    """A temporary folder that lasts as long as the run."""


@dataclass(frozen=True)
class Proof:
    """What a task's own solution has shown of how it must be graded here."""

    in_place: str | None = None
    """Why it cannot be sealed."""
    needs_processes: bool = True
    """False if neither the setup nor the solution leaves one running, so that the agent's are only in the way."""
    excuses: Sequence[str] = ()
    """Digests of what the audit would flag in the solution's patch."""


@dataclass(frozen=True)
class TrialRequest:
    task: Task
    model: str | None
    attempt: int
    agent: type[Agent]
    backend: Backend
    run: RunContext
    restart: Restart | None = None
    proof: Proof | None = None
    place: Place = field(default_factory=Place)
    """In the queue for the machine."""

    @property
    def is_solution(self) -> bool:
        """Whether this trial is the task's own solution at work, and so finds out what a proof would."""
        return issubclass(self.agent, OracleAgent) and self.proof is None


# Gives a task's variables their values. The host's are read only where the user allows the name.


def resolve(variables: Variables, run: RunContext) -> dict[str, str]:
    """From here on, the host's values among them are filtered out of every stored file."""
    require([variables], run)
    return {name: value if isinstance(value, str) else _value_of(value, run) for name, value in variables.items()}


def with_server_variables(task: Task, run: RunContext) -> Task:
    """For the agent alone, since the settings of any other copy are stored."""
    require([{repr(variable): variable for variable in host_variables(task.agent.mcp_servers)}], run)
    servers = {
        name: filled_in(server, lambda variable: _value_of(variable, run))
        for name, server in task.agent.mcp_servers.items()
    }
    return replace(task, agent=replace(task.agent, mcp_servers=servers))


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
