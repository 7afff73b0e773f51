"""Finds what would make a trial fail, before any is started."""

from pytest_lemans.agents.oracle import OracleAgent
from pytest_lemans.errors import ConfigError, UnsupportedError
from pytest_lemans.trial.provision import sandbox_spec
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.variables import require


def preflight(request: TrialRequest) -> None:
    """Raises `ConfigError`, or `UnsupportedError` to skip the task. The gateway checks the model's key and price."""
    task = request.task
    if task.unsupported:
        raise UnsupportedError(task.unsupported)
    if request.restart and request.restart.mode == "recover" and not request.agent.recoverable:
        raise ConfigError(
            f"{request.restart.source.result.trial}: the agent {task.agent.name} cannot continue a conversation; "
            "restart it without --recover"
        )
    verifiers = [task.during(step).verifier for step in task.steps]
    graders_own = [verifier.environment for verifier in verifiers if verifier.environment]
    tables = [environment.variables for environment in (task.environment, *graders_own)]
    tables += [verifier.variables for verifier in verifiers]
    if issubclass(request.agent, OracleAgent):
        tables += [step.solution_variables for step in task.steps]
    require(tables, request.run)

    if not request.restart or request.restart.needs_agent(task):
        agent = request.agent(task.agent, request.model)
        for settings in {step.agent: task.during(step) if step.agent else task for step in task.steps}.values():
            agent.check(settings)
    for environment in (None, *graders_own):
        request.backend.check(sandbox_spec(request, "preflight", environment))
