"""miniswen as an agent, on the host or inside the sandbox."""

import json
import math
import shlex
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import miniswen
from miniswen.gateway_model import GatewayModel
from miniswen.history import History, Result, read_result
from miniswen.loop import Limits, Loop, trajectory
from miniswen.prompts import Prompts, observe
from miniswen.protocols import Failure, Message, Output, Tools
from pytest_lemans.agents.installed import AGENT_DIRECTORY, gateway_url, open_agent_directory, renew_directories
from pytest_lemans.agents.protocol import Agent, AgentContext, AgentResponse
from pytest_lemans.agents.skills import skills_note
from pytest_lemans.bench.task import AgentSettings, Task
from pytest_lemans.errors import ConfigError, SandboxError, UnsupportedError
from pytest_lemans.results.files import read_json
from pytest_lemans.results.identity import AGENTS_MD
from pytest_lemans.results.model import OutcomeName
from pytest_lemans.sandboxes.archive import MEGABYTE, Parcel
from pytest_lemans.sandboxes.protocol import TIMEOUT_EXIT_CODE, ExecResult, Sandbox

# miniswen on the host. Only its commands enter the sandbox, which therefore needs no network and no key.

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
    """Gives a model one tool, `bash`, and loops on the host until it submits.

    Each command gets a new shell in the workdir. Of 10,000 characters of output or more, the model sees the first and
    last 5,000. It submits with `echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT`. It takes up to 127 MCP tools, named
    `mcp__SERVER__TOOL`. No temperature is sent. Claude gets `cache_control` marks, and OpenRouter a `prompt_cache_key`,
    which is stored as `cache_id`.

    The work is graded when its status is `submitted`, `format_error` (three bad replies in a row), `content_filter`,
    `context_overflow` (the history is never shortened), `step_limit`, `time_limit` or `cost_limit`. It stores
    `agent.history.jsonl` as it goes, and `agent.result.json` at its end. The trajectory has its prompts under
    `agent_config`.
    """

    uses_model = True
    recoverable = True
    keeps_history = True
    takes_mcp_servers = takes_skills = True

    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        if model is None:
            raise ConfigError(
                f"agent {settings.name} needs a model: set agent.model in bench.yml, or pass --lemans-model"
            )
        self._settings = settings
        self._model = model
        self._prompts = _prompts_of(settings)
        self._tools: Tools | None = None
        self._sandbox_is_untouched = True

    def check(self, task: Task) -> None:
        if task.agent.mcp_servers and not self._prompts.tool_calls:
            raise UnsupportedError("the task has MCP servers, and miniswen cannot call them with `tool_calls: false`")

    def install(self, task: Task, sandbox: Sandbox) -> None:
        if task.agent.mcp_servers:
            open_agent_directory(task, sandbox)

    def run(self, context: AgentContext) -> AgentResponse:
        with self._equipped(context) as notes:
            response = self._converse(context)
        self._sandbox_is_untouched = False
        return replace(response, notes={**response.notes, **notes})

    @contextmanager
    def _equipped(self, context: AgentContext) -> Iterator[dict[str, str]]:
        """With the step's skills and tools. It gives notes for the result."""
        self._prompts = replace(_prompts_of(self._settings), briefing=skills_note(context))
        if not context.task.agent.mcp_servers:
            yield {}
            return
        from pytest_lemans.agents.mcp_client import Toolbox

        with Toolbox(context, required=self._sandbox_is_untouched, bounded=True) as toolbox:
            parts = [f"# The MCP server {name}\n\n{text}" for name, text in toolbox.instructions.items()]
            briefing = "\n\n".join(filter(None, [self._prompts.briefing, *parts]))
            self._prompts, self._tools = replace(self._prompts.with_more_tools(), briefing=briefing), toolbox
            yield toolbox.notes

    def _converse(self, context: AgentContext) -> AgentResponse:
        assert context.grant is not None
        loop = Loop(
            GatewayModel(context.grant.socket, context.grant.token),
            _SandboxShell(context),
            _limits_of(context),
            elapsed=context.elapsed,
            journal=context.journal,
            prompts=self._prompts,
            tools=self._tools,
        )
        instruction = context.step.instruction
        result = loop.run(instruction) if context.history is None else loop.resume(_saved(context.history), instruction)
        return _response_of(result, context, self._model, self._settings)


def _prompts_of(settings: AgentSettings) -> Prompts:
    try:
        return Prompts.from_options(settings.options)
    except ValueError as error:
        raise ConfigError(f"agent.options.{error}") from None


def _limits_of(context: AgentContext) -> Limits:
    """From the context, since a step may have its own timeout."""
    settings = context.task.agent
    return Limits(settings.step_limit, settings.timeout, context.cost_limit, settings.exec_timeout)


def _response_of(result: Result, context: AgentContext, model: str, settings: AgentSettings) -> AgentResponse:
    """The gateway has metered the spend, so the response states none."""
    return AgentResponse(
        outcome="accounting_error" if result.history.ends_unpriced else _OUTCOMES.get(result.status, "agent_error"),
        detail=result.detail,
        trajectory=trajectory(
            result,
            session_id=context.session_id,
            model=model,
            limits=_limits_of(context),
            max_output_tokens=settings.max_output_tokens,
            prompts=_prompts_of(settings),
        ),
        raw_result=result.to_json(),
        notes={AGENTS_MD: "read"} if result.history.has_agents_md else {},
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


# The harness's end of the connection to a loop inside a sandbox. All that arrives is hostile.

_LIMIT = 64 * MEGABYTE
_MOST_MESSAGES = 100_000


class LoopLink:
    """Takes only the first connection, which the loop makes before the model has run anything."""

    def __init__(self, context: AgentContext, job: Mapping[str, Any], tools: Tools | None = None) -> None:
        self._tools = tools
        self.messages: list[Message] = []
        self.result: str | None = None
        self._context = context
        self._job = job
        self._lock = threading.Lock()
        self._open = True
        self._served: tuple[socket.socket, threading.Thread] | None = None
        self.port = context.sandbox.listen(self._accept)

    def close(self) -> None:
        with self._lock:
            self._open = False
        if self._served:
            connection, thread = self._served
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self, connection: socket.socket) -> None:
        with self._lock:
            if not self._open:
                connection.close()
                return
            self._open = False
            thread = threading.Thread(target=self._serve, args=(connection,), daemon=True)
            self._served = connection, thread
            thread.start()

    def _serve(self, connection: socket.socket) -> None:
        """Anything amiss closes the connection, which ends the loop."""
        room = _LIMIT
        with connection, connection.makefile("rb") as lines, suppress(OSError, ValueError):
            connection.settimeout(None)
            connection.sendall(json.dumps(self._job).encode() + b"\n")
            while (line := lines.readline(room)) and len(self.messages) < _MOST_MESSAGES:
                room -= len(line)
                connection.sendall(json.dumps(self._answer(read_json(line))).encode() + b"\n")

    def _answer(self, news: Any) -> Any:
        if not isinstance(news, dict):
            raise ValueError("not an object")
        if self._tools and isinstance(arguments := news.get("arguments"), dict):
            return asdict(self._tools.call(str(news.get("tool")), arguments, self._context.task.agent.exec_timeout))
        if isinstance(message := news.get("message"), dict):
            self._context.journal(message)
            self.messages.append(message)
        elif isinstance(result := news.get("result"), str):
            self.result = json.dumps(read_json(result), ensure_ascii=False)
        return self._context.elapsed()


# miniswen inside the sandbox, on the image's Python. Where that loop cannot start or is killed, the host's goes on.

_CODE = f"{AGENT_DIRECTORY}/miniswen"
_START = f"import sys; sys.path.append({_CODE!r}); from miniswen.cli.installed import main; main()"
_FIND_PYTHON = """
for name in python3 python; do
  "$name" -IS -c 'import sys, http.client, subprocess; sys.exit(sys.version_info < (3, 9))' &>/dev/null &&
    type -P "$name" && exit
done
exit 1
"""
_SCORED = ("submitted", "format_error", "content_filter", "context_overflow", "step_limit", "time_limit", "cost_limit")
_CUT_OFF = Output(137, "[The program that runs your commands was killed, so this one may not have run to its end.]")


class MiniswenInstalledAgent(MiniswenAgent):
    """miniswen's loop inside the sandbox, on the image's Python. It installs nothing.

    The host's loop takes over if the image has no Python 3.9 or newer, or the loop is killed or cut off. The result's
    `agent_notes.ran_on` says where it ran.
    """

    def install(self, task: Task, sandbox: Sandbox) -> None:
        open_agent_directory(task, sandbox)

    def _converse(self, context: AgentContext) -> AgentResponse:
        try:
            start = _starting_point(context.history)
        except ValueError:
            return super()._converse(context)  # Which refuses it, and says why.
        python = _install(context)
        if python is None:
            return _noted(super()._converse(context), "host, since the image has no Python 3.9 or newer")

        try:
            link, ran = self._run_inside(context, python, start)
        except SandboxError:
            # A backend's ports may need a relay inside the sandbox, which the host's loop does without.
            return self._take_over(context, start, [], None)
        if result := _read(link.result):
            sound = result.status in _SCORED and not result.history.ends_unpriced
            # After a first step the Python may be the agent's own work, so the host must meet the failure too.
            if sound or self._sandbox_is_untouched:
                return _noted(_response_of(result, context, self._model, self._settings), "sandbox")
        return self._take_over(context, start, link.messages, ran)

    def _run_inside(self, context: AgentContext, python: str, start: Result) -> tuple[LoopLink, ExecResult | None]:
        assert context.grant is not None
        with gateway_url(context) as url:
            job = {
                "gateway": url,
                "token": context.grant.token,
                "workdir": context.task.environment.workdir,
                "instruction": context.step.instruction,
                "limits": asdict(_limits_of(context)),
                "prompts": asdict(self._prompts),
                "tools": self._tools.definitions if self._tools else [],
                "saved": start.to_json(),
            }
            with closing(LoopLink(context, job, self._tools)) as link:
                command = shlex.join([python, "-ISB", "-c", _START, str(link.port)])
                try:
                    return link, context.sandbox.exec(command, timeout=math.inf, cwd="/")
                except SandboxError:
                    return link, None

    def _take_over(
        self, context: AgentContext, start: Result, messages: list[Message], ran: ExecResult | None
    ) -> AgentResponse:
        so_far = _with_messages(start, messages)
        try:
            context.sandbox.exec("true", cwd="/")
        except SandboxError as error:
            failed = replace(so_far, status=Failure.status, detail=f"the sandbox failed: {error}")
            return _noted(_response_of(failed, context, self._model, self._settings), "sandbox")

        timed_out = ran is not None and ran.timed_out
        for call_id in _unanswered(so_far.history.messages):
            answer = observe(call_id, Output(TIMEOUT_EXIT_CODE, "", timed_out=True) if timed_out else _CUT_OFF)
            so_far.history.add(answer)
            context.journal(answer)
        if timed_out:
            ended = replace(so_far, status="time_limit", elapsed=start.elapsed + context.elapsed())
            return _noted(_response_of(ended, context, self._model, self._settings), "sandbox")

        # The host's loop journals again what it takes over.
        settled = _starting_point(so_far.to_json())
        repeats = iter(settled.history.messages if messages else ())

        def journal(entry: Mapping[str, Any]) -> None:
            if next(repeats, None) is None:
                context.journal(entry)

        going_on = replace(context, history=settled.to_json(), journal=journal)
        where = "sandbox, then host" if messages else "host"
        return _noted(super()._converse(going_on), f"{where}, since the loop in the sandbox ended early")


def _install(context: AgentContext) -> str | None:
    """The Python to run on. The code goes in afresh for each step, since the last may have changed it."""
    package = Path(miniswen.__file__).parent
    code = {f"miniswen/{path.relative_to(package)}": path.read_bytes() for path in package.rglob("*.py")}
    with suppress(SandboxError):
        found = context.sandbox.exec(_FIND_PYTHON, cwd="/")
        if found.exit_code == 0 and found.output.strip():
            context.sandbox.exec(renew_directories(_CODE), cwd="/")
            with Parcel(generated=code) as parcel:
                parcel.deliver(context.sandbox, _CODE)
            return found.output.strip().splitlines()[-1]
    return None


def _starting_point(saved: str | None) -> Result:
    """What a loop keeps of `saved`. Raises `ValueError`."""
    history = History(journal=lambda message: None)
    if saved is None:
        return Result(Failure.status, history)
    earlier = read_result(saved)
    history.continue_from(earlier.history)
    return Result(Failure.status, history, elapsed=earlier.elapsed)


def _with_messages(start: Result, messages: list[Message]) -> Result:
    """`start` as it is, if the messages make no sense."""
    heard = _read(json.dumps({"status": start.status, "messages": messages})) if messages else None
    if heard:
        start.history.replace_messages(heard.history.messages)
    return start


def _read(text: str | None) -> Result | None:
    try:
        return None if text is None else read_result(text)
    except (ValueError, TypeError, OverflowError):
        return None


def _unanswered(messages: list[Message]) -> list[str]:
    for answers, message in enumerate(reversed(messages)):
        if message["role"] != "tool":
            return [call["id"] for call in message.get("tool_calls", [])[answers:]]
    return []


def _noted(response: AgentResponse, ran_on: str) -> AgentResponse:
    return replace(response, notes={**response.notes, "ran_on": ran_on})
