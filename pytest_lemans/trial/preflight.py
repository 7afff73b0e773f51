"""Finds what would make a trial fail, before any is started."""

from pytest_lemans.trial.provision import sandbox_spec
from pytest_lemans.trial.request import TrialRequest


def preflight(request: TrialRequest) -> None:
    """Raises `ConfigError`. The model's key and price are for the gateway to check."""
    task = request.task
    request.agent(task.agent, request.model).check(task)
    request.backend.check(sandbox_spec(request, "preflight"))
