"""A conversation: its messages, what it cost, how it ended, and the file that records it."""

from __future__ import annotations

import json
import math
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from miniswen import __version__, prompts
from miniswen.protocols import Message, Reply, Spend

# A model's reasoning, from a reply into the history and back. Providers refuse it if a signature is lost.

_OPAQUE = ("thinking_blocks", "reasoning_details", "reasoning_items")
# litellm appends Gemini's signature to the id of a call, where it would reach the trajectory.
_SIGNATURE_IN_ID = "__thought__"


def _to_store(said: dict[str, Any]) -> dict[str, Any]:
    """`thinking_blocks` are kept only where `thinking` and `thinking_signature` cannot stand for them."""
    blocks = said.get("thinking_blocks") or []
    fields = {
        "thinking": said.get("reasoning_content"),
        "thinking_signature": next((block["signature"] for block in blocks if block.get("signature")), None),
        **{key: said.get(key) for key in _OPAQUE},
    }
    if blocks == _signed_blocks(fields):
        del fields["thinking_blocks"]
    return {key: value for key, value in fields.items() if value}


def _to_send(message: Message) -> dict[str, Any]:
    fields = {
        "reasoning_content": message.get("thinking"),
        "thinking_blocks": _signed_blocks(message),
        **{key: message[key] for key in _OPAQUE if key in message},
    }
    return {key: value for key, value in fields.items() if value}


def _call_identity(call: dict[str, Any]) -> dict[str, Any]:
    """The `id` of a call in a reply, and its `thought_signature` if it has one."""
    call_id, _, appended = str(call.get("id")).partition(_SIGNATURE_IN_ID)
    signature = (call.get("provider_specific_fields") or {}).get("thought_signature") or appended
    return {"id": call_id, "thought_signature": signature} if signature else {"id": call_id}


def _call_signature_to_send(call: dict[str, Any]) -> dict[str, Any]:
    signature = call.get("thought_signature")
    return {"provider_specific_fields": {"thought_signature": signature}} if signature else {}


def _signed_blocks(message: Message) -> list[dict[str, Any]]:
    signature = message.get("thinking_signature")
    if not signature or message.get("reasoning_details"):
        return []
    if not message.get("thinking"):
        return [{"type": "redacted_thinking", "data": signature}]
    return [{"type": "thinking", "thinking": message["thinking"], "signature": signature}]


# The conversation so far, and what it cost.


class History:
    def __init__(self, journal: Callable[[Message], None]) -> None:
        self.messages: list[Message] = []
        self.turns: list[Message] = []
        # These grow with `messages`, since the loop needs them at every turn.
        self._chat: list[dict[str, Any]] = []
        self._known_costs: list[float] = []
        self._unknown_turns = 0
        self._lost: list[Spend] = []
        self.cost_source: dict[str, Any] | None = None
        self.cache_id = str(uuid.uuid4())
        self.dropped_steps = 0
        self.dropped_metrics: dict[str, Any] = {}
        """The known totals of calls that are not in `messages`: failed ones, and turns that a recovery took out."""
        self.dropped_unknown_calls = 0
        self._journal = journal

    def add(self, message: Message) -> None:
        self._keep(message)
        self._journal(message)

    def add_lost(self, spends: Iterable[Spend]) -> None:
        """Failed calls that may have been billed."""
        for spend in spends:
            self._lost.append(spend)
            self._drop(_metrics_of(spend), spend.known_cost_usd or 0)

    def replace_messages(self, messages: list[Message]) -> None:
        """The journal does not hear of these."""
        self.messages, self.turns, self._chat, self._known_costs = [], [], [], []
        self._unknown_turns = 0
        for message in messages:
            self._keep(message)

    def continue_from(self, earlier: History) -> None:
        """Take over its totals and its messages, but for a last turn that did not get all its answers."""
        kept = _settled(earlier.messages)
        for message in kept:
            self.add(message)
        self.cost_source, self.cache_id = earlier.cost_source, earlier.cache_id
        self.dropped_steps, self.dropped_metrics = earlier.dropped_steps, dict(earlier.dropped_metrics)
        self.dropped_unknown_calls = earlier.dropped_unknown_calls
        for turn in _turns(earlier.messages[len(kept) :]):
            self.dropped_steps += 1
            self._drop(turn["metrics"])

    def _drop(self, metrics: dict[str, Any], known_part: float = 0) -> None:
        self.dropped_unknown_calls += metrics["cost_usd"] is None
        for name, amount in {**metrics, "cost_usd": metrics["cost_usd"] or known_part}.items():
            self.dropped_metrics[name] = self.dropped_metrics.get(name, 0) + (amount or 0)

    def note_cost_source(self, source: dict[str, Any] | None) -> None:
        """One billed turn makes the whole run `provider_reported`."""
        if source and (self.cost_source or {}).get("name") != "provider_reported":
            self.cost_source = source

    @property
    def text_mode(self) -> bool:
        """Whether commands travel as text. They are stored as calls all the same."""
        return self._opened_with("text_mode")

    @property
    def has_agents_md(self) -> bool:
        return self._opened_with("agents_md")

    def _opened_with(self, mark: str) -> bool:
        return len(self.messages) > 1 and self.messages[1].get(mark) is True

    @property
    def steps(self) -> int:
        return len(self.turns) + self.dropped_steps

    @property
    def cost_usd(self) -> float | None:
        return None if self.unknown_calls else self.known_cost_usd

    @property
    def unknown_calls(self) -> int:
        return self._unknown_turns + self.dropped_unknown_calls

    @property
    def known_cost_usd(self) -> float:
        return math.fsum([self.dropped_metrics.get("cost_usd") or 0, *self._known_costs])

    def presumed_cost(self, *, lost: bool) -> float:
        """With each call of unknown cost taken for the dearest turn. `lost` includes this run's failed calls."""
        known, unknown = self.known_cost_usd, self.unknown_calls
        for spend in () if lost else self._lost:
            known -= spend.cost_usd or spend.known_cost_usd or 0
            unknown -= spend.cost_usd is None
        return known + (unknown and unknown * max(self._known_costs, default=0))

    @property
    def ends_unpriced(self) -> bool:
        """A reply of unknown cost ends a run, unless it is an error, of which nobody expects a usage.

        One further back belongs to the run that this one recovers.
        """
        last = _turns(self.messages[-1:])
        return any(turn["metrics"]["cost_usd"] is None and "provider_error" not in turn for turn in last)

    def tokens(self, metric: str) -> int:
        return sum(count or 0 for count in self._metric(metric))

    def as_chat(self) -> list[dict[str, Any]]:
        """In the chat completions format. Rejected calls are left out, and so is a reply with nothing else in it."""
        return list(self._chat)

    def _keep(self, message: Message) -> None:
        self.messages.append(message)
        if message["role"] == "assistant":
            self.turns.append(message)
            self._known_costs.append(message["metrics"]["cost_usd"] or 0)
            self._unknown_turns += message["metrics"]["cost_usd"] is None
        if self.text_mode:
            self._chat.append(_as_text(message))
        elif message["content"] or "tool_calls" in message:
            self._chat.append(_as_chat(message))

    def _metric(self, name: str) -> list[Any]:
        return [self.dropped_metrics.get(name, 0), *(turn["metrics"][name] for turn in self.turns)]


def _metrics_of(spend: Spend) -> dict[str, Any]:
    return {
        "prompt_tokens": spend.input_tokens,
        "completion_tokens": spend.output_tokens,
        "cached_tokens": spend.cached_tokens,
        "thinking_tokens": spend.thinking_tokens,
        "cost_usd": spend.cost_usd,
    }


def _turns(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message["role"] == "assistant"]


def _settled(messages: list[Message]) -> list[Message]:
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not starts:
        return messages
    last, *answers = messages[starts[-1] :]
    return messages if answers and len(answers) >= len(last.get("tool_calls", ())) else messages[: starts[-1]]


def _as_chat(message: Message) -> dict[str, Any]:
    chat = {"role": message["role"], "content": message["content"] or None, **_to_send(message)}
    if "tool_call_id" in message:
        chat["tool_call_id"] = message["tool_call_id"]
    if "tool_calls" in message:
        chat["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)},
                **_call_signature_to_send(call),
            }
            for call in message["tool_calls"]
        ]
    return chat


def _as_text(message: Message) -> dict[str, Any]:
    """Even an empty reply keeps its place, since many models' templates insist that the roles take turns."""
    role = "user" if message["role"] == "tool" else message["role"]
    return {"role": role, "content": message["content"] or "(no reply)", **_to_send(message)}


# Turns a model's reply into a message of the history, and says what is wrong with it.


@dataclass(frozen=True)
class Turn:
    message: Message
    fault: str | None = None
    """Why none of its calls may run."""
    refused: bool = False
    provider_fault: str | None = None
    """What is wrong with it that is not the model's doing."""

    def correction(self, *, text_mode: bool) -> str:
        """What the model is told about the fault."""
        reason = self.message.get("finish_reason")
        if text_mode:
            return prompts.TEXT_CUT_SHORT if reason == "length" else prompts.TEXT_FORMAT_ERROR.format(fault=self.fault)
        if reason == "length" or (reason == "tool_calls" and "invalid_tool_calls" not in self.message):
            return prompts.CUT_SHORT
        return prompts.FORMAT_ERROR.format(fault=self.fault)


class _BadCall(Exception):
    pass


def read_turn(reply: Reply, *, text_mode: bool = False, tools: Collection[str] = ()) -> Turn:
    """`tools` are the names of those beside bash."""
    completion = _without_lone_surrogates(reply.completion)
    choice = (completion.get("choices") or [{}])[0]
    said = choice.get("message") or {}
    extras = {**(said.get("provider_specific_fields") or {}), **said}
    optional = {
        "finish_reason": choice.get("finish_reason"),
        "provider": completion.get("provider"),
        "lost_replies": len(reply.lost),
        "provider_error": completion.get("provider_error"),
        **_to_store(extras),
    }
    message = {
        "role": "assistant",
        "content": said.get("content") or extras.get("refusal") or "",
        "timestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "metrics": _metrics_of(reply.spend),
        **{key: value for key, value in optional.items() if value},
    }
    refused = choice.get("finish_reason") == "content_filter" or bool(extras.get("refusal"))
    calls = [{**(call.get("function") or {}), **_call_identity(call)} for call in said.get("tool_calls") or ()]
    if "provider_error" in message:
        return Turn(message, "the reply was refused" if refused else "the tool call could not be read", refused)
    if not said or not (calls or refused or message["content"] or reply.spend.output_tokens):
        return Turn(message, provider_fault="the provider sent an empty completion")
    if not calls and not text_mode:
        return Turn(message, "the reply held no tool call", refused)
    try:
        if text_mode:
            arguments = json.dumps({"command": _command_in(message["content"])})
            calls = [{"id": f"text_{uuid.uuid4().hex[:12]}", "name": "bash", "arguments": arguments}]
        return Turn({**message, "tool_calls": [_checked(call, tools) for call in calls]})
    except _BadCall as fault:
        unsigned = [{key: call.get(key) for key in ("id", "name", "arguments")} for call in calls]
        return Turn({**message, "invalid_tool_calls": unsigned} if calls else message, str(fault), refused)


_OPENING_FENCE = re.compile(r"(?<!`)(`{3,})(?:bash|sh|shell)[ \t]*$", re.IGNORECASE)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?[ \t]*['"\\]?([A-Za-z_][\w.-]*)""")


def _command_in(reply: str) -> str:
    """Of several blocks none is run, since a model that writes on has made up what the first one printed."""
    if reply.lstrip().startswith("<think>"):
        reply = reply.partition("</think>")[2]
    lines = reply.replace("\r\n", "\n").split("\n")
    last_seen = {line.strip(): number for number, line in enumerate(lines)}
    blocks: list[list[str]] = []
    fence = end_of_document = indent = ""
    for number, line in enumerate(lines):
        bare = line.strip()
        if not fence:
            if opening := _OPENING_FENCE.search(line):
                fence, indent = opening[1], line[: len(line) - len(line.lstrip())]
                blocks.append([])
        elif not end_of_document and bare.startswith(fence) and not bare.strip("`"):
            fence = ""
        else:
            blocks[-1].append(line.removeprefix(indent))
            # A fence inside a here-document is part of the file that it writes.
            if end_of_document:
                end_of_document = "" if bare == end_of_document else end_of_document
            elif (document := _HERE_DOCUMENT.search(line)) and last_seen.get(document[1], 0) > number:
                end_of_document = document[1]
    if fence:
        raise _BadCall("a code block was not closed")
    if len(blocks) != 1:
        raise _BadCall(f"the reply held {len(blocks) or 'no'} bash code blocks")
    return "\n".join(blocks[0])


def _checked(call: dict[str, Any], tools: Collection[str]) -> dict[str, Any]:
    is_bash = call.get("name") == "bash"
    if not is_bash and str(call.get("name")) not in tools:
        raise _BadCall(f"there is no tool named {str(call.get('name'))[:80]!r}")
    try:
        arguments = json.loads(call.get("arguments") or ("" if is_bash else "{}"))
        # Python's parser lets in NaN and half a character, which neither a shell nor a JSON file can take.
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise _BadCall("the arguments of a call were not valid JSON") from None
    if is_bash and not (isinstance(arguments, dict) and isinstance(arguments.get("command"), str)):
        raise _BadCall('a call had no "command" string')
    if not isinstance(arguments, dict):
        raise _BadCall("the arguments of a call were not an object")
    if is_bash and "\0" in arguments["command"]:
        raise _BadCall("a command held a NUL byte")
    return {key: call[key] for key in ("id", "name", "thought_signature") if key in call} | {"arguments": arguments}


def _without_lone_surrogates(completion: dict[str, Any]) -> Any:
    return json.loads(json.dumps(completion, ensure_ascii=False).encode(errors="replace"))


# How a run ended, and the file that records it.


@dataclass(frozen=True)
class Result:
    status: str
    history: History
    submission: str | None = None
    detail: str | None = None
    elapsed: float = 0
    """Seconds that counted against the time limit."""

    def to_json(self) -> str:
        history = self.history
        partly_known = {"known_cost_usd": history.known_cost_usd, "unknown_calls": history.unknown_calls}
        record = {
            "status": self.status,
            "submission": self.submission,
            "messages": history.messages,
            "steps": history.steps,
            "cost_source": history.cost_source,
            "input_tokens": history.tokens("prompt_tokens"),
            "output_tokens": history.tokens("completion_tokens"),
            "cached_tokens": history.tokens("cached_tokens"),
            "thinking_tokens": history.tokens("thinking_tokens"),
            "cost_usd": history.cost_usd,
            **(partly_known if history.unknown_calls else {}),
            "error": self.detail if self.status == "error" else None,
            "detail": self.detail,
            "elapsed_seconds": round(self.elapsed, 3),
            "cache_id": history.cache_id,
            "version": __version__,
        }
        return json.dumps(record, indent=2) + "\n"


# Reads a result file back, whether this program wrote it or the Ruby gem did.

_TOKEN_TOTALS = {
    "prompt_tokens": "input_tokens",
    "completion_tokens": "output_tokens",
    "cached_tokens": "cached_tokens",
    "thinking_tokens": "thinking_tokens",
}
_METRICS = (*_TOKEN_TOTALS, "cost_usd")


def read_result(text: str) -> Result:
    """Raises `ValueError`, which says what is wrong with `text`."""
    try:
        record = json.loads(text.removeprefix("\ufeff"), parse_constant=_not_json)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    history = History(journal=lambda message: None)
    for number, message in enumerate(_field(record, "messages", list), 1):
        try:
            history.add(_message(message, history.messages))
        except ValueError as error:
            raise ValueError(f"in message {number}, {error}") from None
    history.cost_source = _optional(record, "cost_source", dict)
    history.cache_id = _optional(record, "cache_id", str) or history.cache_id
    _add_dropped_turns(history, record)
    seconds = _amount(record, "elapsed_seconds")
    return Result(
        status=_field(record, "status", str),
        history=history,
        submission=_optional(record, "submission", str),
        detail=_optional(record, "error", str) or _optional(record, "detail", str),
        elapsed=_span(history.turns) if seconds is None else seconds,
    )


def _message(saved: Any, earlier: list[Message]) -> Message:
    role = _field(saved, "role", str)
    message = {key: value for key, value in saved.items() if value not in (None, [])}
    message["content"] = _optional(saved, "content", str) or ""
    if role == "assistant":
        _moment(message)
        _optional(message, "thinking", str)
        _amount(message, "lost_replies")
        _optional(message, "provider_error", str)
        metrics = _field(message, "metrics", dict)
        message["metrics"] = {name: _amount(metrics, name) for name in _METRICS}
        for call in _optional(message, "tool_calls", list) or ():
            for key, kind in (("id", str), ("name", str), ("arguments", dict)):
                _field(call, key, kind)
    elif "tool_calls" in message:
        raise ValueError("only the assistant may make calls")
    elif role == "tool":
        _field(_field(message, "observation", dict), "exit_code", int)
        asker = next((other for other in reversed(earlier) if other["role"] != "tool"), {})
        if message.get("tool_call_id") not in [call["id"] for call in asker.get("tool_calls", ())]:
            raise ValueError('"tool_call_id" names no call of the turn before it')
    elif role not in ("system", "user"):
        raise ValueError('"role" is not system, user, assistant or tool')
    return message


def _add_dropped_turns(history: History, record: dict[str, Any]) -> None:
    """After a recovery or a failed call, the totals are larger than the messages add up to."""
    history.dropped_steps = max(0, int(_amount(record, "steps") or 0) - history.steps)
    dropped = {
        metric: max(0, (_amount(record, total) or 0) - history.tokens(metric))
        for metric, total in _TOKEN_TOTALS.items()
    }
    cost = _amount(record, "cost_usd")
    dropped["cost_usd"] = max(0, (cost or _amount(record, "known_cost_usd") or 0) - history.known_cost_usd)
    unknown_calls = int(_amount(record, "unknown_calls") or (cost is None and history.dropped_steps > 0))
    history.dropped_unknown_calls = max(0, unknown_calls - history.unknown_calls)
    history.dropped_metrics = dropped


def _span(turns: list[Message]) -> float:
    return max(0, (_moment(turns[-1]) - _moment(turns[0])).total_seconds()) if turns else 0


def _moment(turn: Message) -> datetime:
    moment = datetime.fromisoformat(_field(turn, "timestamp", str).replace("Z", "+00:00"))
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def _field(record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(key), kind):
        raise ValueError(f'"{key}" is missing or of the wrong type')
    return record[key]


def _optional(record: dict[str, Any], key: str, kind: type) -> Any:
    return None if record.get(key) is None else _field(record, key, kind)


def _amount(record: dict[str, Any], key: str) -> Any:
    value = record.get(key)
    if value is not None and not (isinstance(value, (int, float)) and 0 <= value < 2**53):
        raise ValueError(f'"{key}" is not a number from 0 up')
    return value


def _not_json(constant: str) -> None:
    raise ValueError(f"it holds {constant}")
