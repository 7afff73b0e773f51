"""Anthropic's Claude Code program, run inside the sandbox."""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from pytest_lemans.agents.claude_code_atif import Event, reported_usage, trajectory
from pytest_lemans.agents.claude_code_launch import BASE_URL, CREDENTIALS, Launch, first_message
from pytest_lemans.agents.installed import (
    ProgramRun,
    gateway_url,
    open_agent_directory,
    provide_program,
    run_program,
    stopped_by,
)
from pytest_lemans.agents.protocol import Agent, AgentContext, AgentResponse
from pytest_lemans.bench.task import AgentSettings, Task
from pytest_lemans.errors import ConfigError, GatewayError
from pytest_lemans.gateway.client import Grant
from pytest_lemans.gateway.passthrough.pairing import require_api
from pytest_lemans.results.model import CostSource, OutcomeName, Usage
from pytest_lemans.sandboxes.egress.rules import Rules, parse_host
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line, tail

_ANTHROPIC = "https://api.anthropic.com"
_LIMITS: dict[str, OutcomeName] = {
    "error_max_turns": "step_limit_reached",
    "error_max_budget_usd": "cost_ceiling_reached",
}
_BAD_REQUESTS = ("invalid_request", "forbidden")
_MODELS_OWN_FAULTS = (
    *("refusal", "max_tokens", "max_output_tokens", "model_context_window_exceeded"),
    *("image_error", "malformed_tool_use_exhausted"),
)
_OVERFLOWS = ("prompt_too_long", "blocking_limit", "rapid_refill_breaker")


class ClaudeCodeAgent(Agent):
    uses_model = True

    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        if model is None:
            raise ConfigError("agent claude-code needs a model: set agent.model in bench.yml, or pass --lemans-model")
        self._settings = settings
        self._model = model
        self._launch = Launch(settings, model)
        if self.uses_gateway:
            require_api(model, "messages")

    @property
    def uses_gateway(self) -> bool:
        return not self._settings.expose_credentials

    def check(self, task: Task) -> None:
        if self.uses_gateway:
            return
        try:
            host = parse_host(urlsplit(_login()[BASE_URL]).hostname or "")
        except ValueError as error:
            raise ConfigError(f"{BASE_URL} must be a URL, such as {_ANTHROPIC}: {error}") from error
        if refusal := Rules(task.agent.network).refusal(host):
            raise ConfigError(
                f"{task.directory}: with agent.expose_credentials, claude-code calls {host} itself, and cannot: "
                f"{refusal}. Set agent.environment.network to {{mode: allowlist, hosts: [{host}]}}."
            )

    def install(self, task: Task, sandbox: Sandbox) -> None:
        open_agent_directory(task, sandbox)
        self._program = provide_program(sandbox, "claude", _host_binary(), extra="claude-code")

    def run(self, context: AgentContext) -> AgentResponse:
        if context.grant:
            with gateway_url(context) as url:
                # The program's own budget is left off, since it does not know the bench's prices.
                ran = self._run(context, {BASE_URL: url, "ANTHROPIC_API_KEY": context.grant.token}, None)
        elif context.cost_limit == 0:
            return AgentResponse("cost_ceiling_reached")
        else:
            ran = self._run(context, _login(), context.cost_limit)

        events = ran.events()
        result = next((event for event in reversed(events) if event.get("type") == "result"), None)
        usage = reported_usage(result) if result else None
        response = _ending(ran, events, result, self._model)
        if context.grant:
            response = _metered(replace(response, stops_run=False), context.grant, result)
            usage = usage and usage.model_copy(update={"cost_usd": None})
        else:
            response = self._self_reported(response, usage)
        return replace(
            response,
            trajectory=trajectory(
                events,
                instruction=context.step.instruction,
                session_id=context.session_id,
                version=self._program.version,
                model=self._model,
                usage=usage,
            ),
            artifacts={"claude.jsonl": ran.stdout},
            notes={"version": self._program.version},
        )

    def _run(self, context: AgentContext, access: dict[str, str], cost_limit: float | None) -> ProgramRun:
        return run_program(
            context,
            [self._program.path, *self._launch.arguments(cost_limit)],
            env=self._launch.variables(access),
            stdin=first_message(context.step.instruction),
            inputs=self._launch.inputs,
        )

    def _self_reported(self, response: AgentResponse, usage: Usage | None) -> AgentResponse:
        source = CostSource(name="claude_code", model=self._model)
        usage = (usage or Usage()).model_copy(update={"cost_source": source})
        if usage.cost_usd is None and response.outcome != "agent_error":
            detail = f"the cost is unknown, since claude states it only at its end: {response.detail}"
            return AgentResponse("accounting_error", detail, usage)
        return replace(response, usage=usage)


def _ending(ran: ProgramRun, events: list[dict[str, object]], result: Event | None, model: str) -> AgentResponse:
    """What the program itself tells of how it ended."""
    if ran.timed_out:
        return AgentResponse("agent_timeout", "claude ran out of time")
    if ran.lost:
        return AgentResponse("completed", f"the agent spoiled claude's event stream: {ran.lost}")
    replies = [event for event in events if event.get("type") == "assistant"]
    if result is None:
        # Once the model has a shell it can kill the program, and that must not spare it a 0.
        detail = f"claude ended with status {ran.exit_code} and no result\n{tail(ran.stderr)}".strip()
        return AgentResponse("completed" if replies else "agent_error", detail)
    if _succeeded(result):
        return AgentResponse()
    if limit := _LIMITS.get(str(result.get("subtype"))):
        return AgentResponse(limit)
    signs = [result.get("stop_reason"), result.get("terminal_reason"), *(reply.get("error") for reply in replies[-1:])]
    said = result.get("result") or result.get("errors") or result.get("subtype")
    # The program words its own errors as replies too.
    replied = any(not reply.get("error") for reply in replies)
    if any(sign in _MODELS_OWN_FAULTS or (replied and sign in _OVERFLOWS) for sign in signs):
        return AgentResponse("completed", f"claude stopped: {one_line(str(said), 1000)}")
    return stopped_by(f"claude stopped: {said}", model, replied=replied)


def _succeeded(result: Event) -> bool:
    return result.get("subtype") == "success" and not result.get("is_error")


def _metered(response: AgentResponse, grant: Grant, result: Event | None) -> AgentResponse:
    """The gateway's word beats the event stream, which the agent can alter."""
    try:
        ending, turns = grant.ending(), grant.turns()
    except GatewayError as error:
        return AgentResponse("agent_error", str(error))
    if result and _succeeded(result):
        return response
    # A bad request may be the agent's own, from its shell. It is a fault of ours only if the program stopped for it.
    if ending and (ending.reason not in _BAD_REQUESTS or (result and response.outcome == "agent_error")):
        return AgentResponse(ending.outcome, ending.message)
    return replace(response, outcome="completed") if turns and response.outcome == "agent_error" else response


def _login() -> dict[str, str]:
    for name in CREDENTIALS:
        if secret := os.environ.get(name, "").strip():
            return {name: secret, BASE_URL: os.environ.get(BASE_URL) or _ANTHROPIC}
    raise ConfigError(
        "with agent.expose_credentials, claude-code needs CLAUDE_CODE_OAUTH_TOKEN (from `claude setup-token`) "
        "or ANTHROPIC_API_KEY in the environment"
    )


def _host_binary() -> Path | None:
    package = importlib.util.find_spec("claude_agent_sdk")
    binary = Path(package.origin).with_name("_bundled") / "claude" if package and package.origin else None
    return binary if binary and binary.is_file() else None
