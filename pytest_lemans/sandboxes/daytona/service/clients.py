"""The SDK's clients, which an account and its sandboxes share, and what holds for their calls and records."""

from dataclasses import dataclass
from typing import Any

CALL_TIMEOUT = 150.0
REPLY_GRACE = 30.0
STATE_TIMEOUT = 300.0


@dataclass(frozen=True)
class Clients:
    api: Any
    """It holds the credentials, as its default headers."""
    http: Any
    """For streams."""
    sandboxes: Any


def state_of(record: Any) -> str:
    return str(record.state.value) if record.state else "unknown"
