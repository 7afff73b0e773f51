"""Claude Code as an agent."""

import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pytest_lemans.agents.command import MCP_CONFIG, STATE_DIRECTORY, CommandAgent, Launch, is_word, judged, with_events
from pytest_lemans.agents.installed import (
    INPUT_DIRECTORY,
    SERVER_START_TIMEOUT,
    ProgramRun,
    out_of_quota,
    provide_program,
    stopped_by,
)
from pytest_lemans.agents.protocol import SKILLS_DIRECTORY, AgentContext, AgentResponse
from pytest_lemans.bench.task import AgentSettings, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.gateway.client import provider_of
from pytest_lemans.gateway.trajectory import final_metrics
from pytest_lemans.results.files import field_of
from pytest_lemans.results.model import CostSource, OutcomeName, Usage
from pytest_lemans.sandboxes.egress.rules import Rules, parse_host
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line, tail

# Claude Code's event stream as ATIF, for a login, whose calls pass no gateway. The agent can write to that stream, so
# no field's type is taken on trust.

Event = Mapping[str, Any]

_SYNTHETIC_MODEL = "<synthetic>"
_NOTES = (
    "Steps have no completion tokens, since Claude Code logs a reply before its length is known. "
    "The totals are the program's own; result.json holds the trial's cost."
)


def trajectory(
    events: Sequence[Event], *, instruction: str, session_id: str, version: str, model: str, usage: Usage | None
) -> dict[str, Any]:
    """Each subagent becomes a trajectory of its own, named after the tool call that started it."""
    main = _Conversation()
    main.add("user", instruction)
    subagents: dict[str, _Conversation] = {}
    for event in events:
        parent = field_of(event, "parent_tool_use_id", str)
        (subagents.setdefault(parent, _Conversation()) if parent else main).take(event)
    subagents = {name: conversation for name, conversation in subagents.items() if conversation.steps}
    for conversation in (main, *subagents.values()):
        for name in conversation.calls.keys() & subagents.keys():
            conversation.result_of(name)["subagent_trajectory_ref"] = [{"trajectory_id": name}]

    head = {"schema_version": "ATIF-v1.7", "agent": {"name": "claude-code", "version": version, "model_name": model}}
    embedded = [{**head, "trajectory_id": name, "steps": each.steps} for name, each in subagents.items()]
    return {
        **head,
        "session_id": session_id,
        "notes": _NOTES,
        "steps": main.steps,
        "final_metrics": final_metrics(usage or Usage(), len(main.steps)),
        **({"subagent_trajectories": embedded} if embedded else {}),
    }


def reported_usage(result: Event) -> Usage:
    """The figures of a `result` event, which cover subagents too."""
    models = list(field_of(result, "modelUsage", dict).values())

    def total(*names: str) -> int:
        return sum(_count(model, name) for model in models for name in names)

    cost: Any = result.get("total_cost_usd")
    return Usage(
        input_tokens=total("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"),
        output_tokens=total("outputTokens"),
        cached_tokens=total("cacheReadInputTokens"),
        steps=_count(result, "num_turns"),
        cost_usd=cost if type(cost) in (int, float) and 0 <= cost < 1e9 else None,
    )


class _Conversation:
    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.calls: dict[str, dict[str, Any]] = {}
        self._replies: dict[str, dict[str, Any]] = {}
        self._results: dict[str, dict[str, Any]] = {}

    def add(self, source: str, message: str) -> dict[str, Any]:
        self.steps.append({"step_id": len(self.steps) + 1, "source": source, "message": message})
        return self.steps[-1]

    def take(self, event: Event) -> None:
        message = field_of(event, "message", dict)
        if event.get("type") == "assistant":
            if message.get("model") == _SYNTHETIC_MODEL:
                self.add("system", _text(message.get("content")))
            else:
                self._take_reply(message)
        elif event.get("type") == "user":
            self._take_input(message)
        elif event.get("subtype") == "compact_boundary":
            self.add("system", "Claude Code replaced the conversation so far with a summary.")

    def result_of(self, call: str) -> dict[str, Any]:
        if call not in self._results:
            self._results[call] = {"source_call_id": call}
            self.calls[call].setdefault("observation", {"results": []})["results"].append(self._results[call])
        return self._results[call]

    def _take_reply(self, message: Event) -> None:
        """A reply comes as one event for each block, all with its id."""
        name = field_of(message, "id", str)
        if not (name and name in self._replies):
            self._replies[name] = self.add("agent", "")
        step = self._replies[name]
        if model := field_of(message, "model", str):
            step["model_name"] = model
        if usage := field_of(message, "usage", dict):
            cached = _count(usage, "cache_read_input_tokens")
            prompt = _count(usage, "input_tokens") + _count(usage, "cache_creation_input_tokens") + cached
            step["metrics"] = {"prompt_tokens": prompt, "cached_tokens": cached}
        for block in field_of(message, "content", list):
            for source, target in (("text", "message"), ("thinking", "reasoning_content")):
                if text := field_of(block, source, str):
                    step[target] = f"{step[target]}\n\n{text}" if step.get(target) else text
            if field_of(block, "type", str) == "tool_use":
                call, function = field_of(block, "id", str), field_of(block, "name", str)
                entry = {"tool_call_id": call, "function_name": function, "arguments": field_of(block, "input", dict)}
                step.setdefault("tool_calls", []).append(entry)
                self.calls[call] = step

    def _take_input(self, message: Event) -> None:
        for block in field_of(message, "content", list):
            if (call := field_of(block, "tool_use_id", str)) and call in self.calls:
                result = self.result_of(call)
                result["content"] = _text(block.get("content"))
                if block.get("is_error"):
                    result["extra"] = {"is_error": True}
        if text := _text(message.get("content")):
            self.add("user", text)


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    parts = ("[image]" if field_of(part, "type", str) == "image" else field_of(part, "text", str) for part in content)
    return "\n".join(filter(None, parts))


def _count(record: Any, name: str) -> int:
    count: int = field_of(record, name, int)
    return count if 0 <= count < 2**53 else 0


# How a bench's settings become Claude Code's arguments, variables and input.

_CREDENTIALS = ("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY")
BASE_URL = "ANTHROPIC_BASE_URL"

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_SYSTEM_PROMPT = "system-prompt.txt"
_FLAGS = (
    *("--print", "--verbose", "--input-format=stream-json", "--output-format=stream-json"),
    *("--dangerously-skip-permissions", "--disallowedTools=WebSearch,WebFetch"),
)
_OWN_FLAGS = ("--model", "--fallback-model", "--effort", "--max-turns", "--input-format", "--output-format")
_MODEL_VARIABLES = (
    *("ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"),
    *(f"ANTHROPIC_DEFAULT_{alias}_MODEL" for alias in ("HAIKU", "SONNET", "OPUS", "FABLE")),
)
_SWITCHES = {
    # Without it, the program refuses to skip its permission prompts as root.
    "IS_SANDBOX": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_LEGACY_MODEL_REMAP": "1",
    "CLAUDE_CODE_SUBAGENT_MODEL_FORCE": "1",
    "CLAUDE_CODE_NO_MODEL_FALLBACK": "1",
}
_A_DAY_IN_MILLISECONDS = str(24 * 3600 * 1000)
# The gateway sits out rate limits and notices stalls. A call that the program gave up on would be paid for twice.
_PATIENCE = {
    "API_TIMEOUT_MS": _A_DAY_IN_MILLISECONDS,
    "API_FORCE_IDLE_TIMEOUT": "0",
    "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": _A_DAY_IN_MILLISECONDS,
    "CLAUDE_ENABLE_STREAM_WATCHDOG": "0",
    "CLAUDE_ENABLE_BYTE_WATCHDOG": "0",
}
# It takes the skills of every folder that it is given.
_OFFER_SKILLS = f"mkdir {STATE_DIRECTORY}/.claude && ln -s {SKILLS_DIRECTORY} {STATE_DIRECTORY}/.claude/skills\n"


def _first_message(instruction: str) -> str:
    message: dict[str, Any] = {"type": "user", "message": {"role": "user", "content": instruction}}
    # It would be taken for a slash command. Not always, since this mark also keeps skills out of the first turn.
    if instruction.lstrip().startswith("/"):
        message["client_composed"] = True
    return json.dumps(message) + "\n"


def _arguments(option: Any) -> list[str]:
    if not isinstance(option, list | tuple) or not all(map(is_word, option)):
        raise ConfigError('agent.options.args must be a list of words, such as ["--tools", "Bash,Edit"]')
    words = list(map(str, option))
    for word in words:
        if (flag := word.partition("=")[0]) in _OWN_FLAGS:
            raise ConfigError(f"agent.options.args: {flag} is the harness's to set, from agent.model and the limits")
    return words


# Anthropic's Claude Code program, run inside the sandbox.

_ANTHROPIC = "https://api.anthropic.com"
_LIMITS: dict[str, OutcomeName] = {
    "error_max_turns": "step_limit_reached",
    "error_max_budget_usd": "cost_ceiling_reached",
}
_MODELS_OWN_FAULTS = (
    *("refusal", "max_tokens", "max_output_tokens", "model_context_window_exceeded"),
    *("image_error", "malformed_tool_use_exhausted"),
)
_OVERFLOWS = ("prompt_too_long", "blocking_limit", "rapid_refill_breaker")


class ClaudeCodeAgent(CommandAgent):
    """Anthropic's Claude Code, on any provider's model.

    It uses a `claude` that `install`, the image or `setup` brings. Otherwise it uses the one of the extra
    `claude-code`, which needs the host's system, CPU and libc in the image. Permission prompts, web tools and
    non-essential traffic are off. `#effort` is `low`, `medium`, `high`, `xhigh` or `max`. Its events are stored as
    `claude.jsonl`.

    With `agent.expose_credentials`:

    - The login is `CLAUDE_CODE_OAUTH_TOKEN` (from `claude setup-token`), else `ANTHROPIC_API_KEY`.
    - The agent's network must reach `api.anthropic.com`, or the host of `ANTHROPIC_BASE_URL`.
    - `cost_limit` becomes `--max-budget-usd`, and `step_limit` becomes `--max-turns`.
    - The cost is the program's own figure. It states that only at its end, so a timeout or a crash is an
      `accounting_error`.
    """

    known_options = {
        "append_system_prompt": "Text to add to its system prompt.",
        "args": 'Further arguments, one word each, such as `["--tools", "Bash,Read,Edit"]`. Not those that '
        "the harness sets.",
        "env": "Further variables, such as `MAX_THINKING_TOKENS`. Not those that the harness sets.",
        "install": "As for `command`. It pins a version.",
    }
    takes_login = takes_mcp_servers = takes_skills = True

    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        super().__init__(settings, model)
        name, _, self._effort = str(model).partition("#")
        if self._effort and self._effort not in _EFFORTS:
            if not self.uses_gateway or provider_of(name) == "anthropic":
                raise ConfigError(f"model {model}: agent claude-code knows only the efforts {', '.join(_EFFORTS)}")
            # Another maker's, which the gateway applies.
            self._effort = ""
        self._system_prompt = self.options.get("append_system_prompt", "")
        if not isinstance(self._system_prompt, str):
            raise ConfigError("agent.options.append_system_prompt must be text")
        self._extra_arguments = _arguments(self.options.get("args", []))
        if taken := sorted(self.options["env"].keys() & {*self._own_variables(), BASE_URL}):
            raise ConfigError(f"agent.options.env.{taken[0]} is set by the harness; remove it")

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

    def host_programs(self) -> Mapping[str, Path]:
        package = importlib.util.find_spec("claude_agent_sdk")
        binary = Path(package.origin).with_name("_bundled") / "claude" if package and package.origin else None
        return {"bin/claude": binary} if binary and binary.is_file() else {}

    def install(self, task: Task, sandbox: Sandbox) -> None:
        super().install(task, sandbox)
        self._program = provide_program(sandbox, "claude", self.host_programs(), extra="claude-code")

    def run(self, context: AgentContext) -> AgentResponse:
        if not context.grant and context.cost_limit == 0:
            return AgentResponse("cost_ceiling_reached")
        return super().run(context)

    def _launch(self, context: AgentContext, url: str | None) -> Launch:
        flags: dict[str, object] = {"--model": self.model_id, "--effort": self._effort}
        flags["--append-system-prompt-file"] = self._system_prompt and f"{INPUT_DIRECTORY}/{_SYSTEM_PROMPT}"
        has_skills, waits = self.settings.has_skills, {}
        flags["--add-dir"] = has_skills and STATE_DIRECTORY
        if self.settings.mcp_servers:
            flags["--mcp-config"] = MCP_CONFIG
            waits = dict.fromkeys(("MCP_TIMEOUT", "MCP_CONNECT_TIMEOUT_MS"), str(SERVER_START_TIMEOUT * 1000))
            waits |= {"MCP_CONNECTION_NONBLOCKING": "0"}
        if url and context.grant:
            access = {BASE_URL: url, "ANTHROPIC_API_KEY": context.grant.token}
        else:
            access = _login()
            flags["--max-turns"] = self.settings.step_limit
            flags["--max-budget-usd"] = context.cost_limit and f"{max(context.cost_limit, 1e-6):f}"
        given = [f"{flag}={value}" for flag, value in flags.items() if value]
        inputs = {_SYSTEM_PROMPT: self._system_prompt, "stdin": _first_message(context.step.instruction)}
        return Launch(
            (_OFFER_SKILLS if has_skills else "")
            + with_events([self._program.path, *_FLAGS, *given, *self._extra_arguments]),
            waits | self.options["env"] | self._own_variables() | access,
            {name: text.encode(errors="replace") for name, text in inputs.items()},
            writes_events=True,
        )

    def _own_variables(self) -> dict[str, str]:
        """Any credential that the image sets is blanked."""
        variables = _SWITCHES | dict.fromkeys(_MODEL_VARIABLES, self.model_id)
        variables |= dict.fromkeys((*_CREDENTIALS, "ANTHROPIC_AUTH_TOKEN"), "")
        if self.uses_gateway:
            variables |= _PATIENCE
        if self.settings.exec_timeout:
            milliseconds = str(max(round(self.settings.exec_timeout * 1000), 1))
            variables |= {"BASH_DEFAULT_TIMEOUT_MS": milliseconds, "BASH_MAX_TIMEOUT_MS": milliseconds}
            variables |= {"MCP_TOOL_TIMEOUT": milliseconds} if self.settings.mcp_servers else {}
        if self.settings.max_output_tokens:
            variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(self.settings.max_output_tokens)
        return variables

    def _response(self, context: AgentContext, ran: ProgramRun) -> AgentResponse:
        events = ran.events()
        result = next((event for event in reversed(events) if event.get("type") == "result"), None)
        if context.grant:
            response = judged(ran, context.grant, "claude", ran.lost or _words_of(result) or ran.stderr)
        else:
            response = self._self_reported(context, ran, events, result)
        return replace(response, artifacts={"claude.jsonl": ran.stdout}, notes={"version": self._program.version})

    def _self_reported(
        self, context: AgentContext, ran: ProgramRun, events: Sequence[Event], result: Event | None
    ) -> AgentResponse:
        """Without the gateway, the program's word is all there is."""
        model = str(self.model)
        response = _out_of_quota(events, result) or _ending(ran, events, result, model)
        usage = reported_usage(result) if result else Usage()
        usage = usage.model_copy(update={"cost_source": CostSource(name="claude_code", model=model)})
        if usage.cost_usd is None and response.outcome != "agent_error":
            detail = f"the cost is unknown, since claude states it only at its end: {response.detail}"
            response = AgentResponse("accounting_error", detail)
        steps = trajectory(
            events,
            instruction=context.step.instruction,
            session_id=context.session_id,
            version=self._program.version,
            model=model,
            usage=usage,
        )
        return replace(response, usage=usage, trajectory=steps)


def _out_of_quota(events: Sequence[Event], result: Event | None) -> AgentResponse | None:
    """The program may also wait for the reset until its time is up."""
    limits = (field_of(event, "rate_limit_info", dict) for event in reversed(events))
    limit: Event = next(filter(None, limits), {})
    if limit.get("status") != "rejected" or limit.get("isUsingOverage") or (result and _succeeded(result)):
        return None
    return out_of_quota(_words_of(result) or "claude was waiting for it", limit.get("resetsAt"))


def _ending(ran: ProgramRun, events: Sequence[Event], result: Event | None, model: str) -> AgentResponse:
    if ran.timed_out:
        return AgentResponse("agent_timeout", "claude ran out of time")
    if ran.lost:
        return AgentResponse("completed", f"the agent spoiled claude's event stream: {ran.lost}")
    replies = [event for event in events if event.get("type") == "assistant"]
    if result is None:
        detail = f"claude ended with status {ran.exit_code} and no result\n{tail(ran.stderr)}".strip()
        return AgentResponse("completed" if replies else "agent_error", detail)
    if _succeeded(result):
        return AgentResponse()
    if limit := _LIMITS.get(str(result.get("subtype"))):
        return AgentResponse(limit)
    signs = [result.get("stop_reason"), result.get("terminal_reason"), *(reply.get("error") for reply in replies[-1:])]
    said = f"claude stopped: {_words_of(result)}"
    # The program words its own errors as replies too.
    replied = any(not reply.get("error") for reply in replies)
    if any(sign in _MODELS_OWN_FAULTS or (replied and sign in _OVERFLOWS) for sign in signs):
        return AgentResponse("completed", one_line(said, 1000))
    return stopped_by(said, model, replied=replied)


def _succeeded(result: Event) -> bool:
    return result.get("subtype") == "success" and not result.get("is_error")


def _words_of(result: Event | None) -> str:
    return str(result.get("result") or result.get("errors") or result.get("subtype")) if result else ""


def _login() -> dict[str, str]:
    for name in _CREDENTIALS:
        if secret := os.environ.get(name, "").strip():
            return {name: secret, BASE_URL: os.environ.get(BASE_URL) or _ANTHROPIC}
    raise ConfigError(
        "with agent.expose_credentials, claude-code needs CLAUDE_CODE_OAUTH_TOKEN (from `claude setup-token`) "
        "or ANTHROPIC_API_KEY in the environment"
    )
