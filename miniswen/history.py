"""The conversation so far, and what it cost."""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from miniswen import reasoning
from miniswen.protocols import Message, Spend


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
            self._drop(metrics_of(spend), spend.known_cost_usd or 0)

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
        if message["content"] or "tool_calls" in message:
            self._chat.append(_as_chat(message))

    def _metric(self, name: str) -> list[Any]:
        return [self.dropped_metrics.get(name, 0), *(turn["metrics"][name] for turn in self.turns)]


def metrics_of(spend: Spend) -> dict[str, Any]:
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
