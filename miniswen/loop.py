"""The agent's loop, and its trajectory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from miniswen import __version__
from miniswen.history import History, Result, Turn, read_turn
from miniswen.prompts import BASH_TOOL, DEFAULT, READ_NOTES, Prompts, fill, notes_in, observe, submission_in
from miniswen.protocols import (
    CostLimit,
    Ending,
    Failure,
    Message,
    Model,
    Refused,
    Shell,
    StepLimit,
    Submitted,
    TimeLimit,
    Tools,
    TooManyFormatErrors,
)

# Ask the model, run its commands, repeat.

MAX_FORMAT_ERRORS = 3
_QUIET_PROGRAMS = {"PAGER": "cat", "MANPAGER": "cat", "LESS": "-R", "PIP_PROGRESS_BAR": "off", "TQDM_DISABLE": "1"}


@dataclass(frozen=True)
class Limits:
    """A step or time limit of 0 is off. A cost limit is off only when it is None."""

    steps: int = 0
    seconds: float = 0
    cost_usd: float | None = None
    command_seconds: float = 30


class Loop:
    """One conversation. `journal` gets each message as soon as it exists."""

    def __init__(
        self,
        model: Model,
        shell: Shell,
        limits: Limits,
        *,
        elapsed: Callable[[], float],
        journal: Callable[[Message], None],
        prompts: Prompts = DEFAULT,
        tools: Tools | None = None,
    ) -> None:
        self._tools = tools
        self._model = model
        self._shell = shell
        self._limits = limits
        self._prompts = prompts
        self._clock = elapsed
        self._seconds_before = 0.0
        self._history = History(journal)
        self._bad_turns: list[Turn] = []

    def resume(self, saved: Result, instruction: str = "") -> Result:
        """Go on with `saved`, whose turns, time and cost count against the limits.

        `instruction` is used only if that run ended before it had stated its task.
        """
        if any(message["role"] == "user" for message in saved.history.messages):
            self._history.continue_from(saved.history)
            self._seconds_before = saved.elapsed
        elif not instruction:
            return Result(Failure.status, self._history, detail="the saved run holds no task to go on with")
        return self.run(instruction)

    def run(self, instruction: str) -> Result:
        try:
            if not self._history.messages:
                self._open(instruction)
            while True:
                self._check_limits()
                turn = self._ask()
                if turn.fault:
                    self._correct(turn)
                else:
                    self._act(turn)
        except Submitted as ending:
            return Result(ending.status, self._history, submission=ending.submission, elapsed=self._elapsed())
        except Ending as ending:
            return Result(ending.status, self._history, detail=str(ending) or None, elapsed=self._elapsed())

    def _open(self, instruction: str) -> None:
        prompts, seconds = self._prompts, self._limits.command_seconds
        machine = self._shell.run("uname -srvm", seconds, _QUIET_PROGRAMS).text.strip()
        notes = notes_in(self._shell.run(READ_NOTES, seconds, _QUIET_PROGRAMS)) if prompts.agents_md else ""
        values = {"instruction": instruction.strip(), "machine": machine[:500]}
        self._history.add({"role": "system", "content": fill(prompts.system_template, **values)})
        task = fill(prompts.instance_template, **values)
        if prompts.briefing:
            task = f"{task.rstrip()}\n\n{prompts.briefing}\n"
        # Marked on the message, so that they hold wherever the conversation is taken up again.
        marks = {"agents_md": bool(notes), "text_mode": not prompts.tool_calls}
        content = task.rstrip() + notes if notes else task
        self._history.add({"role": "user", "content": content, **{name: True for name in marks if marks[name]}})

    def _elapsed(self) -> float:
        return self._seconds_before + self._clock()

    def _check_limits(self) -> None:
        if 0 < self._limits.steps <= self._history.steps:
            raise StepLimit
        self._check_time()
        if (limit := self._limits.cost_usd) is None:
            return
        if self._history.presumed_cost(lost=False) >= limit:
            raise CostLimit
        if self._history.presumed_cost(lost=True) >= limit:
            raise Failure(f"calls that the provider failed may have used up the cost limit of ${limit:g}")

    def _check_time(self) -> None:
        if 0 < self._limits.seconds <= self._elapsed():
            raise TimeLimit

    def _ask(self) -> Turn:
        others = self._tools.definitions if self._tools else ()
        tools = [] if self._history.text_mode else [BASH_TOOL, *others]
        try:
            reply = self._model.complete(self._history.as_chat(), tools, self._history.cache_id)
        except Ending as ending:
            self._history.add_lost(ending.lost)
            raise
        turn = read_turn(reply, text_mode=self._history.text_mode, tools=[tool["function"]["name"] for tool in others])
        self._history.add_lost(reply.lost)
        self._history.add(turn.message)
        self._history.note_cost_source(reply.spend.cost_source)
        if self._history.ends_unpriced:
            missing = "has no known price" if reply.spend.output_tokens else "reported no token usage"
            raise Failure(f"a reply {missing}, so its cost is unknown")
        if turn.provider_fault:
            raise Failure(turn.provider_fault)
        return turn

    def _correct(self, turn: Turn) -> None:
        self._bad_turns.append(turn)
        if len(self._bad_turns) >= MAX_FORMAT_ERRORS:
            errors = [bad.message["provider_error"] for bad in self._bad_turns if "provider_error" in bad.message]
            said = f". The provider said: {errors[-1]}" if errors else ""
            if any(bad.refused for bad in self._bad_turns):
                raise Refused(f"{MAX_FORMAT_ERRORS} unusable replies in a row, at least one of them a refusal{said}")
            raise TooManyFormatErrors(
                f"{MAX_FORMAT_ERRORS} malformed replies in a row; in the last, {turn.fault}{said}"
            )
        self._history.add({"role": "user", "content": turn.correction(text_mode=self._history.text_mode)})

    def _command_seconds(self) -> float:
        """A harness cuts a command off at the time limit, but knows nothing of the time before a recovery."""
        if self._seconds_before and self._limits.seconds:
            return min(self._limits.command_seconds, max(1, self._limits.seconds - self._elapsed()))
        return self._limits.command_seconds

    def _act(self, turn: Turn) -> None:
        self._bad_turns.clear()
        for call in turn.message["tool_calls"]:
            self._check_time()
            if self._tools and call["name"] != "bash":
                output = self._tools.call(call["name"], call["arguments"], self._command_seconds())
                self._history.add(observe(call["id"], output))
                continue
            output = self._shell.run(call["arguments"]["command"], self._command_seconds(), _QUIET_PROGRAMS)
            self._history.add(observe(call["id"], output))
            submission = submission_in(output)
            if submission is not None:
                raise Submitted(submission)


# A run in ATIF, the Agent Trajectory Interchange Format.

_EXTRAS = ("finish_reason", "provider", "invalid_tool_calls", "lost_replies", "provider_error")


def trajectory(
    result: Result, *, session_id: str, model: str, limits: Limits, max_output_tokens: int, prompts: Prompts = DEFAULT
) -> dict[str, Any]:
    history = result.history
    config = {
        "system_template": prompts.system_template,
        "instance_template": prompts.instance_template,
        "agents_md": prompts.agents_md,
        "tool_calls": not history.text_mode,
        "step_limit": limits.steps,
        "cost_limit": limits.cost_usd,
        "wall_time_limit_seconds": limits.seconds,
        "exec_timeout_seconds": limits.command_seconds,
        "max_output_tokens": max_output_tokens,
        "max_consecutive_format_errors": MAX_FORMAT_ERRORS,
    }
    return {
        "schema_version": "ATIF-v1.7",
        "session_id": session_id,
        "agent": {"name": "miniswen", "version": __version__, "model_name": model, "extra": {"agent_config": config}},
        "steps": _steps(history.messages, model),
        "notes": "total_steps counts model turns. System and user messages are steps too, but not turns.",
        "final_metrics": _present(
            total_prompt_tokens=history.tokens("prompt_tokens"),
            total_completion_tokens=history.tokens("completion_tokens"),
            total_cached_tokens=history.tokens("cached_tokens"),
            total_cost_usd=history.cost_usd,
            total_steps=history.steps,
            extra=_if_positive("total_reasoning_tokens", history.tokens("thinking_tokens")),
        ),
        "extra": {"status": result.status, "submission": result.submission},
    }


def _steps(messages: list[Message], model: str) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool":
            steps[-1].setdefault("observation", {"results": []})["results"].append(_observed(message))
            continue
        step = {"step_id": len(steps) + 1, "source": message["role"], "message": message["content"]}
        if message["role"] == "assistant":
            step.update(_agent_fields(message, model))
        steps.append(step)
    return steps


def _agent_fields(message: Message, model: str) -> dict[str, Any]:
    metrics = message["metrics"]
    return _present(
        source="agent",
        timestamp=message["timestamp"],
        model_name=model,
        llm_call_count=1,
        reasoning_content=message.get("thinking"),
        tool_calls=[
            {"tool_call_id": call["id"], "function_name": call["name"], "arguments": call["arguments"]}
            for call in message.get("tool_calls", ())
        ],
        metrics=_present(
            **{name: metrics[name] for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")},
            extra=_present(
                completion_tokens_details=_if_positive("reasoning_tokens", metrics["thinking_tokens"]),
                prompt_tokens_details=_if_positive("cached_tokens", metrics["cached_tokens"]),
            ),
        ),
        extra=_present(**{name: message.get(name) for name in _EXTRAS}),
    )


def _observed(message: Message) -> dict[str, Any]:
    return {
        "source_call_id": message["tool_call_id"],
        "content": message["content"],
        "extra": {"exit_code": message["observation"]["exit_code"]},
    }


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _if_positive(name: str, count: int | None) -> dict[str, int] | None:
    return {name: count} if count else None
