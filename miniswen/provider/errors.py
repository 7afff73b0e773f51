"""Sorts the failures of a provider by what should happen next."""

from __future__ import annotations

import math
import re
from typing import Any, Literal

from miniswen.provider.library import litellm

Kind = Literal["transient", "context_overflow", "content_policy", "fatal", "rejected"]

# Providers agree on no status or class for these, so their words decide.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|prompt is too long|input is too long|request_too_large", re.IGNORECASE
)
_HOPELESS = re.compile(
    r"not a valid model|model_not_found|invalid model|api key not valid|credit balance is too low", re.IGNORECASE
)
_POLICY = re.compile(
    r"content[ _](management[ _])?(policy|filter)|usage polic|(input|prompt|content) was flagged", re.IGNORECASE
)
# By name, since litellm's HTTP libraries are not ours to import.
_BROKEN_REPLIES = {
    "ClientPayloadError",
    "JSONDecodeError",
    "ReadError",
    "RemoteProtocolError",
    "ServerDisconnectedError",
}
_LIBRARY_PREFIX = re.compile(r"^(litellm\.\w+: |\w+Error: )+")


class UnusableModel(Exception):
    """The model cannot be called or priced as it is configured. The text names the fix."""


class ProviderError(Exception):
    """A call that gave no reply. Its text is the provider's, and may quote the key."""

    def __init__(self, message: str, kind: Kind, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after


def classify(error: Exception) -> ProviderError:
    text = _LIBRARY_PREFIX.sub("", str(error)) or type(error).__name__
    return ProviderError(text, _kind(error, text), _retry_after(error))


def lost_a_reply(error: Exception) -> bool:
    """Whether the provider took the request and its answer never came whole, so that it may have billed for it."""
    statuses = [getattr(cause, "status_code", None) for cause in _causes(error)]
    if any(status in range(400, 500) and status != 422 for status in statuses):
        return False
    return 200 in statuses or any(type(cause).__name__ in _BROKEN_REPLIES for cause in _causes(error))


def billed_completion(error: Exception) -> dict[str, Any] | None:
    """litellm raises for a reply that OpenRouter ended with an error, even if that reply states a bill."""
    for cause in _causes(error):
        body = getattr(cause, "body", None)
        if isinstance(body, dict) and isinstance(body.get("usage"), dict) and body["usage"].get("cost"):
            return body
    return None


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _kind(error: Exception, text: str) -> Kind:
    status = getattr(error, "status_code", None)
    if not isinstance(status, int):
        return "rejected"
    # A success status on an error means that the reply's body was cut off or garbled.
    if status in (200, 408, 409, 429) or status >= 500:
        return "transient"
    if status in (401, 402, 404) or isinstance(error, litellm().UnsupportedParamsError) or _HOPELESS.search(text):
        return "fatal"
    if isinstance(error, litellm().ContextWindowExceededError) or _OVERFLOW.search(text):
        return "context_overflow"
    codes = " ".join(str(getattr(cause, "code", "")) for cause in _causes(error))
    if isinstance(error, litellm().ContentPolicyViolationError) or _POLICY.search(f"{text} {codes}"):
        return "content_policy"
    return "rejected"


def _retry_after(error: Exception) -> float | None:
    headers = getattr(error, "litellm_response_headers", None) or {}
    try:
        seconds = float(headers.get("retry-after", ""))
    except ValueError:
        return None
    return seconds if 0 <= seconds < math.inf else None
