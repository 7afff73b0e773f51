"""Claude Code's event stream as ATIF. The agent can write to that stream, so no field's type is taken on trust."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_lemans.results.model import Usage

Event = Mapping[str, Any]

_SYNTHETIC_MODEL = "<synthetic>"
_NOTES = (
    "Steps have no completion tokens, since Claude Code logs a reply before its length is known. "
    "The totals are the program's own; result.json holds the trial's cost."
)


def trajectory(
    events: Sequence[Event], *, instruction: str, session_id: str, version: str, model: str, usage: Usage | None
) -> dict[str, Any]:
    """Each subagent becomes a trajectory of its own, named after the tool call that started it."""
    main = _Conversation()
    main.add("user", instruction)
    subagents: dict[str, _Conversation] = {}
    for event in events:
        parent = _field(event, "parent_tool_use_id", str)
        (subagents.setdefault(parent, _Conversation()) if parent else main).take(event)
    subagents = {name: conversation for name, conversation in subagents.items() if conversation.steps}
    for conversation in (main, *subagents.values()):
        for name in conversation.calls.keys() & subagents.keys():
            conversation.result_of(name)["subagent_trajectory_ref"] = [{"trajectory_id": name}]

    head = {"schema_version": "ATIF-v1.7", "agent": {"name": "claude-code", "version": version, "model_name": model}}
    usage = usage or Usage()
    totals = {
        "total_prompt_tokens": usage.input_tokens,
        "total_completion_tokens": usage.output_tokens,
        "total_cached_tokens": usage.cached_tokens,
        "total_cost_usd": usage.cost_usd,
        "total_steps": len(main.steps),
    }
    embedded = [{**head, "trajectory_id": name, "steps": each.steps} for name, each in subagents.items()]
    return {
        **head,
        "session_id": session_id,
        "notes": _NOTES,
        "steps": main.steps,
        "final_metrics": {name: total for name, total in totals.items() if total is not None},
        **({"subagent_trajectories": embedded} if embedded else {}),
    }


def reported_usage(result: Event) -> Usage:
    """The figures of a `result` event, which cover subagents too."""
    models = list(_field(result, "modelUsage", dict).values())

    def total(*names: str) -> int:
        return sum(_count(model, name) for model in models for name in names)

    cost: Any = result.get("total_cost_usd")
    return Usage(
        input_tokens=total("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"),
        output_tokens=total("outputTokens"),
        cached_tokens=total("cacheReadInputTokens"),
        steps=_count(result, "num_turns"),
        cost_usd=cost if type(cost) in (int, float) and 0 <= cost < 1e9 else None,
    )


class _Conversation:
    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.calls: dict[str, dict[str, Any]] = {}
        self._replies: dict[str, dict[str, Any]] = {}
        self._results: dict[str, dict[str, Any]] = {}

    def add(self, source: str, message: str) -> dict[str, Any]:
        self.steps.append({"step_id": len(self.steps) + 1, "source": source, "message": message})
        return self.steps[-1]

    def take(self, event: Event) -> None:
        message = _field(event, "message", dict)
        if event.get("type") == "assistant":
            if message.get("model") == _SYNTHETIC_MODEL:
                self.add("system", _text(message.get("content")))
            else:
                self._take_reply(message)
        elif event.get("type") == "user":
            self._take_input(message)
        elif event.get("subtype") == "compact_boundary":
            self.add("system", "Claude Code replaced the conversation so far with a summary.")

    def result_of(self, call: str) -> dict[str, Any]:
        if call not in self._results:
            self._results[call] = {"source_call_id": call}
            self.calls[call].setdefault("observation", {"results": []})["results"].append(self._results[call])
        return self._results[call]

    def _take_reply(self, message: Event) -> None:
        """A reply comes as one event for each block, all with its id."""
        name = _field(message, "id", str)
        if not (name and name in self._replies):
            self._replies[name] = self.add("agent", "")
        step = self._replies[name]
        if model := _field(message, "model", str):
            step["model_name"] = model
        if usage := _field(message, "usage", dict):
            cached = _count(usage, "cache_read_input_tokens")
            prompt = _count(usage, "input_tokens") + _count(usage, "cache_creation_input_tokens") + cached
            step["metrics"] = {"prompt_tokens": prompt, "cached_tokens": cached}
        for block in _field(message, "content", list):
            for source, target in (("text", "message"), ("thinking", "reasoning_content")):
                if text := _field(block, source, str):
                    step[target] = f"{step[target]}\n\n{text}" if step.get(target) else text
            if _field(block, "type", str) == "tool_use":
                call, function = _field(block, "id", str), _field(block, "name", str)
                entry = {"tool_call_id": call, "function_name": function, "arguments": _field(block, "input", dict)}
                step.setdefault("tool_calls", []).append(entry)
                self.calls[call] = step

    def _take_input(self, message: Event) -> None:
        for block in _field(message, "content", list):
            if (call := _field(block, "tool_use_id", str)) and call in self.calls:
                result = self.result_of(call)
                result["content"] = _text(block.get("content"))
                if block.get("is_error"):
                    result["extra"] = {"is_error": True}
        if text := _text(message.get("content")):
            self.add("user", text)


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    parts = ("[image]" if _field(part, "type", str) == "image" else _field(part, "text", str) for part in content)
    return "\n".join(filter(None, parts))


def _field(record: Any, name: str, kind: type) -> Any:
    """The value if it is of that kind, else the kind's empty value."""
    value = record.get(name) if isinstance(record, dict) else None
    return value if type(value) is kind else kind()


def _count(record: Any, name: str) -> int:
    count: int = _field(record, name, int)
    return count if 0 <= count < 2**53 else 0
