"""Which of Daytona's failures pass, and how long to wait for that."""

import json
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import httpx
import urllib3

from pytest_lemans.errors import LemansError, SandboxError
from pytest_lemans.text import one_line

RETRY_PAUSES = (0.1, 0.5, 2.0, 4.0, 8.0, 16.0)
FIRST_POLL = 0.05
SLOWEST_POLL = 2.0

_TRANSPORT_FAILURES = (urllib3.exceptions.HTTPError, httpx.TransportError, ConnectionError, TimeoutError)

T = TypeVar("T")


class CallError(SandboxError):
    """One call to Daytona failed."""

    def __init__(self, action: str, error: BaseException) -> None:
        chain = list(_causes(error))
        self.status = next(filter(None, map(_status, chain)), None)
        self.reason = one_line(_reason(error), 600)
        self.unsent = any(isinstance(cause, urllib3.exceptions.ConnectTimeoutError) for cause in chain)
        self.broken = any(isinstance(cause, _TRANSPORT_FAILURES) for cause in chain)
        status = f" (HTTP {self.status})" if self.status else ""
        super().__init__(f"Daytona could not {action}: {self.reason}{status}")


def is_passing(error: CallError) -> bool:
    if error.status is None:
        # The SDK reports a download that was cut short with neither a status nor a cause.
        return error.broken or "truncated" in error.reason.lower()
    return error.status in (408, 429) or error.status >= 500


def is_passing_or_busy(error: CallError) -> bool:
    """Daytona answers 409 while a sandbox is between two states."""
    return error.status == 409 or is_passing(error)


def never_began(error: CallError) -> bool:
    return error.unsent or error.status == 429


def once(action: str, request: Callable[[], T]) -> T:
    try:
        return request()
    except LemansError:
        raise
    except Exception as error:
        # The SDK and the three HTTP clients below it share no base class.
        raise CallError(action, error) from error


def retrying(action: str, request: Callable[[], T], when: Callable[[CallError], bool] = is_passing) -> T:
    for pause in RETRY_PAUSES:
        try:
            return once(action, request)
        except CallError as error:
            if not when(error):
                raise
        # Workers that were refused together should not come back together.
        time.sleep(pause * random.uniform(1, 1.25))
    return once(action, request)


def if_present(action: str, request: Callable[[], T], when: Callable[[CallError], bool] = is_passing) -> T | None:
    """Like `retrying`, but None if the thing asked about does not exist."""
    try:
        return retrying(action, request, when)
    except CallError as error:
        if error.status == 404:
            return None
        raise


def polls(timeout: float, slowest: float = SLOWEST_POLL) -> Iterator[float]:
    """Yields the seconds waited: at once, then ever more slowly, and for the last time when `timeout` is up."""
    start = time.monotonic()
    pause = FIRST_POLL
    yield 0.0
    while (left := start + timeout - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, slowest)
        yield time.monotonic() - start


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code
    status = getattr(error, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None


def _reason(error: BaseException) -> str:
    body = getattr(error, "body", None)
    if not body:
        return str(error) or type(error).__name__
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return str(body)
