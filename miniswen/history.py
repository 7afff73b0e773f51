"""The conversation so far, and what it cost."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

from miniswen.protocols import Message


class History:
    def __init__(self, journal: Callable[[Message], None]) -> None:
        self.messages: list[Message] = []
        self.cost_source: dict[str, Any] | None = None
        self._journal = journal

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self._journal(message)

    def note_cost_source(self, source: dict[str, Any] | None) -> None:
        """One billed turn makes the whole run `provider_reported`."""
        if source and (self.cost_source or {}).get("name") != "provider_reported":
            self.cost_source = source

    @property
    def steps(self) -> int:
        return len(self._metric("cost_usd"))

    @property
    def cost_usd(self) -> float | None:
        costs = self._metric("cost_usd")
        return None if None in costs else math.fsum(costs)

    def tokens(self, metric: str) -> int:
        return sum(count or 0 for count in self._metric(metric))

    def as_chat(self) -> list[dict[str, Any]]:
        """In the chat completions format. Rejected calls are left out, and so is a reply with nothing else in it."""
        return [_as_chat(message) for message in self.messages if message["content"] or "tool_calls" in message]

    def _metric(self, name: str) -> list[Any]:
        return [message["metrics"][name] for message in self.messages if message["role"] == "assistant"]


def _as_chat(message: Message) -> dict[str, Any]:
    chat = {"role": message["role"], "content": message["content"] or None}
    chat.update(
        {key: message[key] for key in ("tool_call_id", "thinking_blocks", "reasoning_details") if key in message}
    )
    if "thinking" in message:
        chat["reasoning_content"] = message["thinking"]
    if "tool_calls" in message:
        chat["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)},
            }
            for call in message["tool_calls"]
        ]
    return chat
