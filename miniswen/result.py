"""How a run ended, and the file that records it."""

from __future__ import annotations

import json
from dataclasses import dataclass

from miniswen import __version__
from miniswen.history import History


@dataclass(frozen=True)
class Result:
    status: str
    history: History
    submission: str | None = None
    detail: str | None = None
    elapsed: float = 0
    """Seconds that counted against the time limit."""

    def to_json(self) -> str:
        history = self.history
        partly_known = {"known_cost_usd": history.known_cost_usd, "unknown_calls": history.unknown_calls}
        record = {
            "status": self.status,
            "submission": self.submission,
            "messages": history.messages,
            "steps": history.steps,
            "cost_source": history.cost_source,
            "input_tokens": history.tokens("prompt_tokens"),
            "output_tokens": history.tokens("completion_tokens"),
            "cached_tokens": history.tokens("cached_tokens"),
            "thinking_tokens": history.tokens("thinking_tokens"),
            "cost_usd": history.cost_usd,
            **(partly_known if history.unknown_calls else {}),
            "error": self.detail if self.status == "error" else None,
            "detail": self.detail,
            "elapsed_seconds": round(self.elapsed, 3),
            "cache_id": history.cache_id,
            "version": __version__,
        }
        return json.dumps(record, indent=2) + "\n"
