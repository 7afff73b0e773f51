"""An agent's conversation, for a trial's page."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup

from pytest_lemans.gateway.trajectory import trajectory_of
from pytest_lemans.reports.actions import command_argument, shell_commands, side_conversations, started_by
from pytest_lemans.reports.trial_files import journal_steps
from pytest_lemans.results.files import as_dict, as_list, json_object
from pytest_lemans.viewer.rendering import Prose, Site, render

# Reads a trajectory or a journal as turns. Both are hostile: any value may be missing, huge or of any type.

_MAX_TEXT = 60_000
_MAX_NAME = 80
_MAX_CALLS = 200
_MAX_PAGE = 16_000_000
# What a turn or a call weighs on the page before it holds any text.
_FRAME = 1000
_ROLES = {"system": "system", "user": "user", "agent": "agent", "assistant": "agent"}


@dataclass(frozen=True)
class Call:
    """A tool call with its result. A result that answers no call has no `tool`."""

    tool: str = ""
    command: str = ""
    arguments: tuple[tuple[str, str], ...] = ()
    output: str | None = None
    exit_code: int | None = None

    @property
    def size(self) -> int:
        arguments = sum(_FRAME // 10 + len(name) + len(value) for name, value in self.arguments)
        return _FRAME + len(self.command) + len(self.output or "") + arguments


@dataclass(frozen=True)
class Turn:
    role: str
    message: str
    reasoning: str
    calls: list[Call]
    calls_left_out: int
    rejected: str
    input_tokens: float | None
    cached_tokens: float | None
    output_tokens: float | None
    cost_usd: float | None
    started: list[str]
    """The ids of side conversations."""


@dataclass
class Conversation:
    turns: list[Turn] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sides: list[tuple[str, list[Turn]]] = field(default_factory=list)


def read_conversation(trajectory: bytes | None, journal: bytes | None, traffic: bytes | None = None) -> Conversation:
    conversation = Conversation()
    stored = json_object(trajectory or b"")
    if not as_list(stored.get("steps")):
        if trajectory is not None:
            conversation.notes.append("The trajectory cannot be shown: it is damaged, too large, or not in ATIF.")
        if stored := trajectory_of(traffic or b"") or {}:
            conversation.notes.append("These are the agent's model calls, which are recorded as it works.")
        elif journal:
            conversation.notes.append("This is the agent's journal, which is written as the agent works.")
    conversation.notes += [_text(why)[:200] for why in as_dict(as_dict(stored.get("extra")).get("cut")).values()][:3]
    room = _MAX_PAGE

    def fitting(steps: Iterable[Any]) -> list[Turn]:
        nonlocal room
        turns = []
        for step in steps:
            turn = _turn(step if isinstance(step, dict) else {"message": step})
            room -= _FRAME + len(turn.message + turn.reasoning + turn.rejected) + sum(call.size for call in turn.calls)
            if room < 0:
                break
            turns.append(turn)
        return turns

    conversation.turns = fitting(stored.get("steps") or journal_steps(journal or b"", conversation.notes))
    for side in side_conversations(stored):
        if room > 0 and (turns := fitting(as_list(side.get("steps")))):
            conversation.sides.append((_text(side.get("trajectory_id")), turns))
    if room < 0:
        conversation.notes.append("The end of this conversation is left out, as it is too long for one page.")
    return conversation


def _turn(step: dict[str, Any]) -> Turn:
    metrics = as_dict(step.get("metrics"))
    calls, results = as_list(step.get("tool_calls")), as_list(as_dict(step.get("observation")).get("results"))
    return Turn(
        started=started_by(step)[:_MAX_CALLS],
        role="context"
        if step.get("is_copied_context") and step.get("source") == "agent"
        else _ROLES.get(_text(step.get("source")), "unknown"),
        message=_cut(_content(step.get("message"))),
        reasoning=_cut(_content(step.get("reasoning_content"))),
        calls=_paired(calls[:_MAX_CALLS], results[:_MAX_CALLS]),
        calls_left_out=max(0, len(calls) - _MAX_CALLS, len(results) - _MAX_CALLS),
        rejected=_cut(_text(as_dict(step.get("extra")).get("invalid_tool_calls") or None)),
        input_tokens=_amount(metrics.get("prompt_tokens")),
        cached_tokens=_amount(metrics.get("cached_tokens")),
        output_tokens=_amount(metrics.get("completion_tokens")),
        cost_usd=_amount(metrics.get("cost_usd")),
    )


def _paired(calls: list[Any], results: list[Any]) -> list[Call]:
    waiting = [result if isinstance(result, dict) else {"content": result} for result in results]
    ids = [_text(result.get("source_call_id")) for result in waiting]
    paired = []
    for call in map(as_dict, calls):
        answer: tuple[str | None, int | None] = (None, None)
        if (call_id := _text(call.get("tool_call_id"))) in ids:
            position = ids.index(call_id)
            del ids[position]
            answer = _answer(waiting.pop(position))
        paired.append(Call(_text(call.get("function_name"))[:_MAX_NAME] or "tool", *_request(call), *answer))
    return paired + [Call("", "", (), *_answer(result)) for result in waiting]


def _request(call: dict[str, Any]) -> tuple[str, tuple[tuple[str, str], ...]]:
    """A call's shell command, if it has one, and its other arguments."""
    given = call.get("arguments")
    arguments = dict(given) if isinstance(given, dict) else {} if given is None else {"arguments": given}
    command = ""
    if name := command_argument(call):
        command = _cut("\n".join(shell_commands(call)))
        del arguments[name]
    if len(arguments) > _MAX_CALLS:
        arguments = {"arguments": arguments}
    return command, tuple((name[:_MAX_NAME], _cut(_text(value))) for name, value in arguments.items())


def _answer(result: dict[str, Any]) -> tuple[str, int | None]:
    output, code = _content(result.get("content")), as_dict(result.get("extra")).get("exit_code")
    shown = json_object(output) if output.startswith("{") else {}
    if "returncode" in shown and shown.keys() & {"output", "output_head"}:
        code = shown.pop("returncode")
        if "output" in shown:
            output = _text(shown.pop("output"))
        else:
            head, count, tail = (
                _text(shown.pop(name, None)) for name in ("output_head", "elided_chars", "output_tail")
            )
            output = f"{head}\n[{count} characters were not shown to the model]\n{tail}"
        output += "".join(f"\n[{name}: {_text(value)}]" for name, value in shown.items() if value)
    return _cut(output.rstrip("\n")), code if type(code) is int and abs(code) < 2**32 else None


def _content(value: Any) -> str:
    return "\n\n".join(map(_part, value)) if isinstance(value, list) else _text(value)


def _part(part: Any) -> str:
    kind = as_dict(part).get("type")
    if kind in ("image", "audio"):
        return f"[{kind}: {_text(as_dict(part.get('source')).get('path'))[:200]}]"
    return _text(part.get("text") if kind == "text" else part)


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "[nested too deeply to show]"


def _cut(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    half = _MAX_TEXT // 2
    return f"{text[:half]}\n[{len(text) - _MAX_TEXT:,} characters are left out of this page]\n{text[-half:]}"


def _amount(value: Any) -> float | None:
    return value if type(value) in (int, float) and 0 <= value < 1e15 else None


# An agent's conversation as a part of a trial's page.


def chat_html(
    trajectory: bytes | None, journal: bytes | None, *, star_prefix: str, site: Site, traffic: bytes | None = None
) -> Markup:
    """The traffic or the journal stands in for a missing or damaged trajectory.

    `star_prefix` tells this chat from every other.
    """
    if site.scores_only:
        return Markup()
    conversation = read_conversation(trajectory, journal, traffic)
    replies = [turn for turn in conversation.turns if turn.role == "agent"]
    charts = (
        _chart("Input tokens", "{:,.0f}", [turn.input_tokens for turn in replies]),
        _chart("Output tokens", "{:,.0f}", [turn.output_tokens for turn in replies]),
        _chart("Cost", "${:,.4f}", [turn.cost_usd for turn in replies]),
    )
    html = render(
        "chat.html",
        site,
        conversation=conversation,
        side_numbers={name: number for number, (name, _) in enumerate(conversation.sides, 1)},
        charts=[chart for chart in charts if chart],
        prose=Prose().html,
        star_prefix=star_prefix,
        anchor=_anchor(star_prefix),
    )
    return Markup(html)


def chat_name(key: str, step: int | None) -> str:
    """The `star_prefix` of a trial's step."""
    return f"{key}/{step or 1}"


def message_anchor(key: str, step: int | None, message: int) -> str:
    return f"{_anchor(chat_name(key, step))}-{message}"


def _anchor(star_prefix: str) -> str:
    return "chat-" + hashlib.sha256(ascii(star_prefix).encode()).hexdigest()[:8]


def _chart(title: str, form: str, amounts: Sequence[float | None]) -> dict[str, object] | None:
    """One bar a turn, each 1 wide and at most 100 high."""
    peak = max((amount or 0 for amount in amounts), default=0)
    if len(amounts) < 2 or not peak:
        return None
    bars = (f"M{at}.05 100v-{amount / peak * 100:.1f}h.9V100z" for at, amount in enumerate(amounts) if amount)
    return {"title": title, "peak": form.format(peak), "turns": len(amounts), "path": "".join(bars)}
