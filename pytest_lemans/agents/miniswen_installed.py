"""miniswen inside the sandbox, on the image's Python. Where that loop cannot start or is killed, the host's goes on."""

import json
import math
import shlex
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import miniswen
from miniswen.history import History
from miniswen.observations import observe
from miniswen.protocols import Failure, Message, Output
from miniswen.result import Result
from miniswen.saved import read_result
from pytest_lemans.agents.installed import AGENT_DIRECTORY, gateway_url, open_agent_directory, renew_directories
from pytest_lemans.agents.miniswen import MiniswenAgent, limits_of, response_of
from pytest_lemans.agents.miniswen_link import LoopLink
from pytest_lemans.agents.protocol import AgentContext, AgentResponse
from pytest_lemans.bench.task import AgentSettings, Task
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.protocol import TIMEOUT_EXIT_CODE, ExecResult, Sandbox
from pytest_lemans.sandboxes.transfer import Parcel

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
    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        if model is None:
            raise ConfigError(
                "agent miniswen-installed needs a model: set agent.model in bench.yml, or pass --lemans-model"
            )
        super().__init__(settings, model)
        self._sandbox_is_untouched = True

    def install(self, task: Task, sandbox: Sandbox) -> None:
        open_agent_directory(task, sandbox)

    def run(self, context: AgentContext) -> AgentResponse:
        untouched, self._sandbox_is_untouched = self._sandbox_is_untouched, False
        try:
            start = _starting_point(context.history)
        except ValueError:
            return super().run(context)  # Which refuses it, and says why.
        python = _install(context)
        if python is None:
            return _noted(super().run(context), "host, since the image has no Python 3.9 or newer")

        try:
            link, ran = self._run_inside(context, python, start)
        except SandboxError:
            # A backend's ports may need a relay inside the sandbox, which the host's loop does without.
            return self._take_over(context, start, [], None)
        if result := _read(link.result):
            sound = result.status in _SCORED and not result.history.ends_unpriced
            # After a first step the Python may be the agent's own work, so the host must meet the failure too.
            if sound or untouched:
                return _noted(response_of(result, context, self._model, self._settings), "sandbox")
        return self._take_over(context, start, link.messages, ran)

    def _run_inside(self, context: AgentContext, python: str, start: Result) -> tuple[LoopLink, ExecResult | None]:
        assert context.grant is not None
        with gateway_url(context) as url:
            job = {
                "gateway": url,
                "token": context.grant.token,
                "workdir": context.task.environment.workdir,
                "instruction": context.step.instruction,
                "limits": asdict(limits_of(context)),
                "prompts": asdict(self._prompts),
                "saved": start.to_json(),
            }
            with closing(LoopLink(context, job)) as link:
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
            return _noted(response_of(failed, context, self._model, self._settings), "sandbox")

        timed_out = ran is not None and ran.timed_out
        for call_id in _unanswered(so_far.history.messages):
            answer = observe(call_id, Output(TIMEOUT_EXIT_CODE, "", timed_out=True) if timed_out else _CUT_OFF)
            so_far.history.add(answer)
            context.journal(answer)
        if timed_out:
            ended = replace(so_far, status="time_limit", elapsed=start.elapsed + context.elapsed())
            return _noted(response_of(ended, context, self._model, self._settings), "sandbox")

        # The host's loop journals again what it takes over.
        settled = _starting_point(so_far.to_json())
        repeats = iter(settled.history.messages if messages else ())

        def journal(entry: Mapping[str, Any]) -> None:
            if next(repeats, None) is None:
                context.journal(entry)

        going_on = replace(context, history=settled.to_json(), journal=journal)
        where = "sandbox, then host" if messages else "host"
        return _noted(super().run(going_on), f"{where}, since the loop in the sandbox ended early")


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
