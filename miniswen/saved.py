"""Reads a result file back, whether this program wrote it or the Ruby gem did."""

from __future__ import annotations

import json
from datetime import datetime, timezone
from typing import Any

from miniswen.history import History
from miniswen.protocols import Message
from miniswen.result import Result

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
