"""Finds what would make a trial fail, before any is started."""

from pytest_lemans.errors import ConfigError
from pytest_lemans.trial.provision import sandbox_spec
from pytest_lemans.trial.request import TrialRequest


def preflight(request: TrialRequest) -> None:
    """Raises `ConfigError`. The model's key and price are for the gateway to check."""
    task = request.task
    if request.restart and request.restart.mode == "recover" and not request.agent.recoverable:
        raise ConfigError(
            f"{request.restart.source.result.trial}: the agent {task.agent.name} cannot continue a conversation; "
            "restart it without --recover"
        )
    if not request.restart or request.restart.needs_agent(task):
        request.agent(task.agent, request.model).check(task)
    request.backend.check(sandbox_spec(request, "preflight"))
