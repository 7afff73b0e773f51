"""The conversation so far, and what it cost."""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Callable
from typing import Any

from miniswen import reasoning
from miniswen.protocols import Message


class History:
    def __init__(self, journal: Callable[[Message], None]) -> None:
        self.messages: list[Message] = []
        self.turns: list[Message] = []
        # These grow with `messages`, since the loop needs them at every turn.
        self._chat: list[dict[str, Any]] = []
        self._known_costs: list[float] = []
        self.cost_source: dict[str, Any] | None = None
        self.cache_id = str(uuid.uuid4())
        self.dropped_steps = 0
        self.dropped_metrics: dict[str, Any] = {}
        """The totals of turns that a recovery took out of `messages`. They were paid for all the same."""
        self._journal = journal

    def add(self, message: Message) -> None:
        self._keep(message)
        self._journal(message)

    def replace_messages(self, messages: list[Message]) -> None:
        """The journal does not hear of these."""
        self.messages, self.turns, self._chat, self._known_costs = [], [], [], []
        for message in messages:
            self._keep(message)

    def continue_from(self, earlier: History) -> None:
        """Take over its totals and its messages, but for a last turn that did not get all its answers."""
        kept = _settled(earlier.messages)
        for message in kept:
            self.add(message)
        self.cost_source, self.cache_id = earlier.cost_source, earlier.cache_id
        self.dropped_steps, self.dropped_metrics = earlier.dropped_steps, dict(earlier.dropped_metrics)
        for turn in _turns(earlier.messages[len(kept) :]):
            self.dropped_steps += 1
            for name, amount in turn["metrics"].items():
                so_far = self.dropped_metrics.get(name, 0)
                unknown = name == "cost_usd" and None in (so_far, amount)
                self.dropped_metrics[name] = None if unknown else so_far + (amount or 0)

    def note_cost_source(self, source: dict[str, Any] | None) -> None:
        """One billed turn makes the whole run `provider_reported`."""
        if source and (self.cost_source or {}).get("name") != "provider_reported":
            self.cost_source = source

    @property
    def steps(self) -> int:
        return len(self.turns) + self.dropped_steps

    @property
    def cost_usd(self) -> float | None:
        return None if None in self._metric("cost_usd") else self.known_cost_usd

    @property
    def known_cost_usd(self) -> float:
        return math.fsum([self.dropped_metrics.get("cost_usd") or 0, *self._known_costs])

    @property
    def ends_unpriced(self) -> bool:
        """A reply of unknown cost ends a run. One further back belongs to the run that this one recovers."""
        return any(turn["metrics"]["cost_usd"] is None for turn in _turns(self.messages[-1:]))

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
        if message["content"] or "tool_calls" in message:
            self._chat.append(_as_chat(message))

    def _metric(self, name: str) -> list[Any]:
        return [self.dropped_metrics.get(name, 0), *(turn["metrics"][name] for turn in self.turns)]


def _turns(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message["role"] == "assistant"]


def _settled(messages: list[Message]) -> list[Message]:
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not starts:
        return messages
    last, *answers = messages[starts[-1] :]
    return messages if answers and len(answers) >= len(last.get("tool_calls", ())) else messages[: starts[-1]]


def _as_chat(message: Message) -> dict[str, Any]:
    chat = {"role": message["role"], "content": message["content"] or None, **reasoning.to_send(message)}
    if "tool_call_id" in message:
        chat["tool_call_id"] = message["tool_call_id"]
    if "tool_calls" in message:
        chat["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)},
                **reasoning.call_signature_to_send(call),
            }
            for call in message["tool_calls"]
        ]
    return chat
