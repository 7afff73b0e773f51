"""A conversation as Codex recorded it. All of it was written inside the sandbox, so no shape is taken on trust."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from pytest_lemans.agents.installed import ProgramRun
from pytest_lemans.errors import LemansError
from pytest_lemans.results.model import Usage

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
            thread = cls(**json.loads(saved))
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
                entry = _record(line)
                payload = table(entry.get("payload"))
                if entry.get("type") == "token_usage_record":
                    records[str(payload.get("response_id"))] = table(payload.get("usage"))
                elif payload.get("type") == "token_count" and (info := table(payload.get("info"))):
                    counts[f"{name}{info.get('total_token_usage')}"] = table(info.get("last_token_usage"))
        # Older versions write only the counts, which repeat, and come only after the call's commands have ended.
        return records or counts


def table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _record(line: str) -> dict[str, Any]:
    try:
        return table(json.loads(line))
    except (ValueError, RecursionError):
        return {}


def _total(calls: Iterable[dict[str, Any]], name: str) -> int:
    return sum(count for call in calls if type(count := call.get(name)) is int and 0 <= count < _MOST_TOKENS)
