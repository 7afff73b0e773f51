"""Turns a model's reply into a message of the history, and says what is wrong with it."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from typing import Any

from miniswen import prompts, reasoning
from miniswen.history import metrics_of
from miniswen.protocols import Message, Reply


@dataclass(frozen=True)
class Turn:
    message: Message
    fault: str | None = None
    """Why none of its calls may run."""
    refused: bool = False
    provider_fault: str | None = None
    """What is wrong with it that is not the model's doing."""

    @property
    def correction(self) -> str:
        """What the model is told about the fault."""
        reason = self.message.get("finish_reason")
        if reason == "length" or (reason == "tool_calls" and "invalid_tool_calls" not in self.message):
            return prompts.CUT_SHORT
        return prompts.FORMAT_ERROR.format(fault=self.fault)


class _BadCall(Exception):
    pass


def read_turn(reply: Reply) -> Turn:
    completion = _without_lone_surrogates(reply.completion)
    choice = (completion.get("choices") or [{}])[0]
    said = choice.get("message") or {}
    extras = {**(said.get("provider_specific_fields") or {}), **said}
    optional = {
        "finish_reason": choice.get("finish_reason"),
        "provider": completion.get("provider"),
        "lost_replies": len(reply.lost),
        "provider_error": completion.get("provider_error"),
        **reasoning.to_store(extras),
    }
    message = {
        "role": "assistant",
        "content": said.get("content") or extras.get("refusal") or "",
        "timestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "metrics": metrics_of(reply.spend),
        **{key: value for key, value in optional.items() if value},
    }
    refused = choice.get("finish_reason") == "content_filter" or bool(extras.get("refusal"))
    calls = [{**(call.get("function") or {}), **reasoning.call_identity(call)} for call in said.get("tool_calls") or ()]
    if "provider_error" in message:
        return Turn(message, "the reply was refused" if refused else "the tool call could not be read", refused)
    if not said or not (calls or refused or message["content"] or reply.spend.output_tokens):
        return Turn(message, provider_fault="the provider sent an empty completion")
    if not calls:
        return Turn(message, "the reply held no tool call", refused)
    try:
        return Turn({**message, "tool_calls": [_checked(call) for call in calls]})
    except _BadCall as fault:
        unsigned = [{key: call.get(key) for key in ("id", "name", "arguments")} for call in calls]
        return Turn({**message, "invalid_tool_calls": unsigned}, str(fault), refused)


def _checked(call: dict[str, Any]) -> dict[str, Any]:
    if call.get("name") != "bash":
        raise _BadCall(f"there is no tool named {str(call.get('name'))[:80]!r}")
    try:
        arguments = json.loads(call.get("arguments") or "")
        # Python's parser lets in NaN and half a character, which neither a shell nor a JSON file can take.
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise _BadCall("the arguments of a call were not valid JSON") from None
    if not isinstance(arguments, dict) or not isinstance(arguments.get("command"), str):
        raise _BadCall('a call had no "command" string')
    if "\0" in arguments["command"]:
        raise _BadCall("a command held a NUL byte")
    return {key: call[key] for key in ("id", "name", "thought_signature") if key in call} | {"arguments": arguments}


def _without_lone_surrogates(completion: dict[str, Any]) -> Any:
    return json.loads(json.dumps(completion, ensure_ascii=False).encode(errors="replace"))
