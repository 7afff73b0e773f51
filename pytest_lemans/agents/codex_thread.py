"""What Codex records of a conversation."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from pytest_lemans.agents.installed import ProgramRun
from pytest_lemans.errors import LemansError
from pytest_lemans.gateway.trajectory import final_metrics
from pytest_lemans.results.files import as_dict, json_object, read_json
from pytest_lemans.results.model import Usage

# A conversation as Codex recorded it. All of it was written inside the sandbox, so no shape is taken on trust.

_SESSION_FILE = re.compile(r"sessions/\d{4}/\d\d/\d\d/rollout-[\w-]{1,150}\.jsonl", re.ASCII)
_THREAD_ID = re.compile(r"[0-9a-f]{8}[0-9a-f-]{28}")
_MOST_TOKENS = 10**12


@dataclass(frozen=True)
class Thread:
    """Stored as the raw result. It holds all that `codex exec resume` needs."""

    model: str
    version: str
    events: list[dict[str, Any]] = field(default_factory=list)
    sessions: dict[str, str] = field(default_factory=dict)
    """Codex's session files, by their path in its home. Each subagent has its own."""

    @classmethod
    def recovered(cls, saved: str, model: str, version: str) -> Self:
        try:
            thread = cls(**read_json(saved, nan_as_null=True))
            whole = all(isinstance(event, dict) for event in thread.events) and all(
                _SESSION_FILE.fullmatch(name) and isinstance(text, str) for name, text in thread.sessions.items()
            )
        except (ValueError, TypeError, AttributeError):
            whole = False
        if not whole or not thread.sessions or not thread.id:
            raise LemansError("the saved result holds no Codex session to continue; restart without --recover")
        if (thread.model, thread.version) != (model, version):
            raise LemansError(
                f"the saved session is of {thread.model} on Codex {thread.version}, and cannot continue with {model} "
                f"on Codex {version}; use the same model and version, or restart without --recover"
            )
        return thread

    @property
    def id(self) -> str | None:
        ids = (str(event.get("thread_id")) for event in self.events if event.get("type") == "thread.started")
        return next(filter(_THREAD_ID.fullmatch, ids), None)

    def after(self, run: ProgramRun) -> "Thread":
        files = {name: content for name, content in run.files.items() if _SESSION_FILE.fullmatch(name)}
        # A line that was cut off by a kill would swallow the first line that a recovery appends.
        sessions = {name: text[: text.rfind(b"\n") + 1].decode(errors="replace") for name, text in files.items()}
        return Thread(self.model, self.version, [*self.events, *run.events()], sessions)

    def usage(self, since: "Thread | None" = None) -> Usage:
        """Without a cost, and without counts if the session files are gone."""
        if not self.sessions:
            return Usage()
        counted = since._calls() if since else {}
        calls = [usage for call, usage in self._calls().items() if call not in counted]
        inputs = _total(calls, "input_tokens")
        return Usage(
            input_tokens=inputs,
            cached_tokens=min(inputs, _total(calls, "cached_input_tokens")),
            output_tokens=_total(calls, "output_tokens"),
            steps=len(calls),
        )

    def to_json(self) -> str:
        return json.dumps(vars(self))

    def _calls(self) -> dict[str, dict[str, Any]]:
        """The usage of each model call. The event stream has only a total, and only once the work has ended well."""
        records: dict[str, dict[str, Any]] = {}
        counts: dict[str, dict[str, Any]] = {}
        for name, text in self.sessions.items():
            for line in filter(lambda line: "token_usage" in line, text.split("\n")):
                entry = json_object(line)
                payload = as_dict(entry.get("payload"))
                if entry.get("type") == "token_usage_record":
                    records[str(payload.get("response_id"))] = as_dict(payload.get("usage"))
                elif payload.get("type") == "token_count" and (info := as_dict(payload.get("info"))):
                    counts[f"{name}{info.get('total_token_usage')}"] = as_dict(info.get("last_token_usage"))
        # Older versions write only the counts, which repeat, and come only after the call's commands have ended.
        return records or counts


def _total(calls: Iterable[dict[str, Any]], name: str) -> int:
    return sum(count for call in calls if type(count := call.get(name)) is int and 0 <= count < _MOST_TOKENS)


# Codex's event stream as an ATIF trajectory, for a login, whose calls pass no gateway.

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
    return {
        "schema_version": "ATIF-v1.7",
        "agent": {"name": "codex", "version": thread.version, "model_name": thread.model},
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "final_metrics": final_metrics(usage, len(steps)),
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
        elif kind.startswith("item.") and (item := as_dict(event.get("item"))):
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
