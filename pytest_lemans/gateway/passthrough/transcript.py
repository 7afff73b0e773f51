"""Reads what a provider sent, whole or not: whether it ended, how it failed and the usage that it stated."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_lemans.gateway.passthrough.allowed import Json

_FINAL_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_FAILURES = ("error", "response.error", "response.failed")
_OPENING_EVENTS = ("message_start", "response.created", "response.queued", "response.in_progress")
_OUTPUT_EVENTS = ("content_block_", "response.output_", "response.reasoning_", "response.content_part")


@dataclass
class Transcript:
    usage: Json = field(default_factory=dict)
    service_tier: str | None = None
    error: Json | None = None
    stop_reason: str | None = None
    counted: bool = False
    """`usage` covers all that the model wrote."""
    wrote: bool = False
    """The model is known to have run."""
    whole: bool = False

    def absorb(self, reply: Any) -> None:
        if not isinstance(reply, dict):
            return
        if isinstance(usage := reply.get("usage"), dict):
            # Counts are running totals, and a later event may give null or 0 for what it does not repeat.
            self.usage |= {name: value for name, value in usage.items() if value or not self.usage.get(name)}
        self.service_tier = reply.get("service_tier") or self.service_tier
        stop = reply.get("incomplete_details")
        stop = stop.get("reason") if isinstance(stop, dict) else reply.get("stop_reason")
        self.stop_reason = stop or ("cancelled" if reply.get("status") == "cancelled" else self.stop_reason)
        self.wrote |= bool(reply.get("content") or reply.get("output"))
        if error := reply.get("error"):
            self.error = error if isinstance(error, dict) else {"message": error}


def read_stream(body: bytes) -> Transcript:
    transcript = Transcript()
    for event in _events(body):
        kind = event.get("type")
        for part in (event, event.get("message"), event.get("response"), event.get("delta")):
            transcript.absorb(part)
            transcript.counted |= kind not in _OPENING_EVENTS and isinstance(part, dict) and bool(part.get("usage"))
        if kind in _FAILURES:
            transcript.error = transcript.error or event
        transcript.wrote |= str(kind).startswith(_OUTPUT_EVENTS)
        transcript.whole |= kind in _FINAL_EVENTS
    return transcript


def read_document(body: bytes) -> Transcript:
    transcript = Transcript()
    if (reply := _object(body)) is not None:
        transcript.absorb(reply)
        transcript.whole = transcript.counted = True
    return transcript


def _events(body: bytes) -> Iterator[Json]:
    # What follows the last blank line is an event that was cut off.
    for block in re.split(rb"\r?\n\r?\n", body)[:-1]:
        data = b"\n".join(line[5:] for line in block.splitlines() if line.startswith(b"data:"))
        if (event := _object(data)) is not None:
            yield event


def _object(text: bytes) -> Json | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
