"""miniswen on the host. Only its commands enter the sandbox, which therefore needs no network and no key."""

from miniswen.atif import trajectory
from miniswen.gateway_model import GatewayModel
from miniswen.loop import Limits, Loop
from miniswen.prompts import Prompts
from miniswen.protocols import Failure, Output
from miniswen.result import Result
from miniswen.saved import read_result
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
    recoverable = True

    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        if model is None:
            raise ConfigError("agent miniswen needs a model: set agent.model in bench.yml, or pass --lemans-model")
        self._settings = settings
        self._model = model
        self._prompts = prompts_of(settings)

    def run(self, context: AgentContext) -> AgentResponse:
        assert context.grant is not None
        loop = Loop(
            GatewayModel(context.grant.socket, context.grant.token),
            _SandboxShell(context),
            limits_of(context),
            elapsed=context.elapsed,
            journal=context.journal,
            prompts=self._prompts,
        )
        instruction = context.step.instruction
        result = loop.run(instruction) if context.history is None else loop.resume(_saved(context.history), instruction)
        return response_of(result, context, self._model, self._settings)


def prompts_of(settings: AgentSettings) -> Prompts:
    try:
        return Prompts.from_options(settings.options)
    except ValueError as error:
        raise ConfigError(f"agent.options.{error}") from None


def limits_of(context: AgentContext) -> Limits:
    """From the context, since a step may have its own timeout."""
    settings = context.task.agent
    return Limits(settings.step_limit, settings.timeout, context.cost_limit, settings.exec_timeout)


def response_of(result: Result, context: AgentContext, model: str, settings: AgentSettings) -> AgentResponse:
    """The gateway has metered the spend, so the response states none."""
    return AgentResponse(
        outcome="accounting_error" if result.history.ends_unpriced else _OUTCOMES.get(result.status, "agent_error"),
        detail=result.detail,
        trajectory=trajectory(
            result,
            session_id=context.session_id,
            model=model,
            limits=limits_of(context),
            max_output_tokens=settings.max_output_tokens,
            prompts=prompts_of(settings),
        ),
        raw_result=result.to_json(),
    )


def _saved(history: str) -> Result:
    try:
        return read_result(history)
    except ValueError as error:
        raise ConfigError(f"cannot recover from this agent.result.json: {error}. Run the step afresh.") from None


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
