"""Codex's event stream as an ATIF trajectory."""

import json
from collections.abc import Iterable
from typing import Any

from pytest_lemans.agents.codex_thread import Thread, table
from pytest_lemans.results.model import Usage

_RESULT_FIELDS = ("aggregated_output", "result", "error", "exit_code", "status")


def trajectory(thread: Thread, instruction: str, usage: Usage) -> dict[str, Any]:
    """The stream does not mark model calls, so a step is one action, with the thoughts and words before it."""
    steps: list[dict[str, Any]] = [{"source": "user", "message": instruction}]
    for item in _items(thread.events):
        kind = str(item.get("type"))
        if kind == "error":
            steps.append({"source": "system", "message": _text(item.get("message"))})
            continue
        last = steps[-1]
        spoke = bool(last["message"]) and kind in ("reasoning", "agent_message")
        if last["source"] != "agent" or "tool_calls" in last or spoke:
            steps.append(last := {"source": "agent", "message": ""})
        if kind == "reasoning":
            last["reasoning_content"] = f"{last.get('reasoning_content', '')}\n\n{_text(item.get('text'))}".strip()
        elif kind == "agent_message":
            last["message"] = _text(item.get("text"))
        else:
            last.update(_action(kind, item, f"call_{len(steps)}"))
    totals = {
        "total_prompt_tokens": usage.input_tokens,
        "total_completion_tokens": usage.output_tokens,
        "total_cached_tokens": usage.cached_tokens,
        "total_cost_usd": usage.cost_usd,
        "total_steps": len(steps),
    }
    return {
        "schema_version": "ATIF-v1.7",
        "agent": {"name": "codex", "version": thread.version, "model_name": thread.model},
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "final_metrics": {name: value for name, value in totals.items() if value is not None},
    }


def _items(events: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each item's last state, in the order of their starts. So a command that never ended is there too."""
    items: dict[tuple[int, str], dict[str, Any]] = {}
    start = 0
    for position, event in enumerate(events):
        kind = str(event.get("type"))
        if kind == "thread.started":  # A resumed thread numbers its items anew.
            start = position
        elif kind == "error":
            items[position, kind] = event
        elif kind.startswith("item.") and (item := table(event.get("item"))):
            items[start, str(item.get("id"))] = item
    return list(items.values())


def _action(kind: str, item: dict[str, Any], call_id: str) -> dict[str, Any]:
    arguments = {name: value for name, value in item.items() if name not in ("id", "type", *_RESULT_FIELDS)}
    result = {
        "source_call_id": call_id,
        "content": _text(item.get("aggregated_output") or item.get("result") or item.get("error")),
        "extra": {name: item[name] for name in ("exit_code", "status") if item.get(name) is not None},
    }
    return {
        "tool_calls": [{"tool_call_id": call_id, "function_name": kind, "arguments": arguments}],
        "observation": {"results": [result]},
    }


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)
