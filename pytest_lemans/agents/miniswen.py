"""miniswen on the host. Only its commands enter the sandbox, which therefore needs no network and no key."""

from miniswen.atif import trajectory
from miniswen.gateway_model import GatewayModel
from miniswen.loop import Limits, Loop
from miniswen.protocols import Failure, Output
from pytest_lemans.agents.protocol import Agent, AgentContext, AgentResponse
from pytest_lemans.bench.task import AgentSettings
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.results.model import OutcomeName

_OUTCOMES: dict[str, OutcomeName] = {
    "submitted": "completed",
    "format_error": "completed",
    "content_filter": "completed",
    "context_overflow": "completed",
    "step_limit": "step_limit_reached",
    "time_limit": "agent_timeout",
    "cost_limit": "cost_ceiling_reached",
    "error": "agent_error",
}


class MiniswenAgent(Agent):
    uses_model = True

    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        if model is None:
            raise ConfigError("agent miniswen needs a model: set agent.model in bench.yml, or pass --lemans-model")
        self._settings = settings
        self._model = model

    def run(self, context: AgentContext) -> AgentResponse:
        assert context.grant is not None
        settings = self._settings
        limits = Limits(settings.step_limit, settings.timeout, context.cost_limit, settings.exec_timeout)
        model = GatewayModel(context.grant.socket, context.grant.token)
        loop = Loop(model, _SandboxShell(context), limits, elapsed=context.elapsed, journal=context.journal)
        result = loop.run(context.step.instruction)
        return AgentResponse(
            outcome="accounting_error" if result.history.cost_usd is None else _OUTCOMES[result.status],
            detail=result.detail,
            trajectory=trajectory(
                result,
                session_id=context.session_id,
                model=self._model,
                limits=limits,
                max_output_tokens=settings.max_output_tokens,
            ),
            raw_result=result.to_json(),
        )


class _SandboxShell:
    def __init__(self, context: AgentContext) -> None:
        self._sandbox = context.sandbox
        self._workdir = context.task.environment.workdir

    def run(self, command: str, timeout: float, environment: dict[str, str]) -> Output:
        try:
            result = self._sandbox.exec(command, timeout=timeout, env=environment, cwd=self._workdir)
        except SandboxError as error:
            raise Failure(f"the sandbox failed: {error}") from error
        return Output(result.exit_code, result.output, result.timed_out)
