"""Everything that one trial needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.bench.task import Task
from pytest_lemans.gateway.client import GatewayClient
from pytest_lemans.gateway.purse import Purse
from pytest_lemans.results.model import Revision
from pytest_lemans.sandboxes.protocol import Backend

if TYPE_CHECKING:
    from pytest_lemans.trial.restart import Restart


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
    progress: Callable[[str], None] = lambda line: None
    purse: Purse | None = None
    """The budget that this trial's spend counts against."""


@dataclass(frozen=True)
class TrialRequest:
    task: Task
    model: str | None
    attempt: int
    agent: type[Agent]
    backend: Backend
    run: RunContext
    restart: Restart | None = None
