"""What the viewer and the audit share in reading a trajectory or a journal, in which any value may be of any type."""

import json
from collections.abc import Iterator
from typing import Any

_MOST_LINES = 32_000


def journal_steps(journal: bytes, notes: list[str]) -> Iterator[dict[str, Any]]:
    """miniswen's messages in the shape of ATIF steps."""
    step: dict[str, Any] = {}
    damaged = 0
    for line in filter(bytes.strip, journal.split(b"\n", _MOST_LINES)):
        message = as_dict(parsed(line))
        if not message:
            damaged += 1
        elif message.get("role") == "tool":
            result = {"source_call_id": message.get("tool_call_id"), "content": message.get("content")}
            step.setdefault("observation", {"results": []})["results"].append(result)
        else:
            if step:
                yield step
            calls = map(as_dict, as_list(message.get("tool_calls")))
            step = {
                "source": message.get("role"),
                "message": message.get("content") if "role" in message else message,
                "reasoning_content": message.get("thinking"),
                "tool_calls": [
                    {**call, "tool_call_id": call.get("id"), "function_name": call.get("name")} for call in calls
                ],
                "metrics": message.get("metrics"),
                "extra": message,
            }
    if step:
        yield step
    if damaged:
        notes.append(f"Lines of the journal that cannot be read: {damaged:,}.")


def parsed(data: bytes | str) -> Any:
    try:
        return json.loads(data.decode("utf-8-sig", "replace") if isinstance(data, bytes) else data)
    except (ValueError, RecursionError):
        return None


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
