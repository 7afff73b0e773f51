"""Failed calls: whose fault they are, and trying them again."""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import json
import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping
from typing import Any, Literal, TypeVar

from miniswen.protocols import Spend

# Whose fault a failed call is. Every route and every agent asks this one table.

Kind = Literal["overflow", "refusal", "malformed", "passing", "account", "setting", "unanswered", "unknown"]
"""`passing` is retried, `account` stops the run, the model's own are graded, and the rest make a trial invalid."""

MODELS_OWN: tuple[Kind, ...] = ("overflow", "refusal", "malformed")

_ANY = range(1000)
_BAD_REQUEST = (0, 400, 413, 422)
# Routers and local servers pass on a bad request as a failure of their own.
_BAD_REQUEST_OR_RELAYED = (*_BAD_REQUEST, 424, 500, 502)

# The first row whose statuses and words fit decides. Providers agree on neither, so most rows need both.
# The status is 0 where there is none, as for an error inside a stream.
_ROWS: tuple[tuple[Kind, Container[int], str], ...] = (
    # These quote what the model wrote, which may hold the words of any later row.
    ("malformed", _BAD_REQUEST_OR_RELAYED, r"tool_use_failed|output_parse_failed|tool call validation failed"),
    ("malformed", _BAD_REQUEST_OR_RELAYED, r"(failed to parse|error parsing) (tool call|input at pos)"),
    ("malformed", _BAD_REQUEST_OR_RELAYED, r"model produced (invalid sequence|output that does not match)"),
    ("malformed", _BAD_REQUEST_OR_RELAYED, r"malformed_(function_call|response)"),
    # Limits that end by themselves, in the words of ones that do not: OpenRouter's and Qwen's.
    ("passing", _ANY, r"in_flight_budget_exhausted|openrouter_in_flight_budget|current in-flight requests"),
    ("passing", (429,), r"#token-limit|allocated quota exceeded"),
    ("account", _ANY, r"insufficient[ _](quota|balance|credits?|funds)|credit[ _]balance|more credits|arrearage"),
    ("account", _ANY, r"(spend|spending|usage|key|credit|monthly)[ _](limit|cap)|exceeded_current_quota"),
    ("account", _ANY, r"budget[ _](limit[ _]|has been )?exceeded|billing_(error|hard_limit|not_active)"),
    ("account", _ANY, r"used all available credits|hit your (\w+ )?limit|quota exceeded\. check your plan"),
    ("account", (429,), r"PerDay|models-per-day|limit: 0\b|request too large for"),
    ("account", (413,), r"tokens per minute"),
    (
        "account",
        _ANY,
        r"\b(account|resource|organization|project|workspace|key|access)( \S+){0,3} (is|was|been)( \w+)? "
        r"(blocked|suspended|disabled|deactivated|terminated|banned|locked|restricted|revoked)",
    ),
    ("account", _ANY, r"not a valid model|model_not_found|invalid model|model_decommissioned|not_found_error"),
    ("account", _ANY, r"api[ _]key (not valid|expired)|(incorrect|invalid)[ _]api[ _]key|authentication_error"),
    ("account", (0,), r"permission_error|no module named|invalid_grant|credentials (were|was) not found"),
    ("account", (0,), r"(locate|load|resolve|missing) (\w+ )?credentials|reauthentication"),
    # Moderation of one request, which OpenRouter and xAI answer with the status of a closed account.
    ("refusal", (403,), r"input was flagged|content violates usage guidelines"),
    ("account", (401, 402, 403, 404), r""),
    # A filter that is out of order has refused nothing.
    ("unknown", _BAD_REQUEST, r"(filter|moderation|safety)\w*( \w+){0,4} (unavailable|down|failed|timed out|error)"),
    ("unknown", _BAD_REQUEST, r"content_filter_error|temporarily unavailable"),
    ("setting", _BAD_REQUEST, r"max_(completion_)?tokens\W+must be (less than|at most)"),
    ("overflow", _BAD_REQUEST_OR_RELAYED, r"context_(length|window)_exceeded|exceed_context_size|request_too_large"),
    ("overflow", _BAD_REQUEST_OR_RELAYED, r"(maximum|max) (context|prompt|input|model) length"),
    ("overflow", _BAD_REQUEST_OR_RELAYED, r"(exceed\w*|than)( \S+){0,4} context (length|window|size|limit)"),
    ("overflow", _BAD_REQUEST_OR_RELAYED, r"(prompt|input) (is )?too long|prompt exceeds max length"),
    ("overflow", _BAD_REQUEST_OR_RELAYED, r"exceeded model token limit|range of input length|input token count"),
    ("overflow", _BAD_REQUEST, r"context[ _](length|window|size)|reduce the length of the messages"),
    ("overflow", _BAD_REQUEST, r"input tokens exceed|prompt token count|tokens \+ `max_new_tokens`|too many tokens"),
    ("overflow", _BAD_REQUEST, r"input length( \S+){0,3} exceeds|\"code\": \"?1261\b"),
    ("setting", _BAD_REQUEST, r"max_?(completion_?|output_?|new_?)?tokens|maximum tokens you requested"),
    ("refusal", _BAD_REQUEST, r"content_policy_violation|ResponsibleAIPolicyViolation|\"code\": \"content_filter\""),
    ("refusal", _BAD_REQUEST, r"(input|prompt|content|request) (was|has been) flagged|(cyber|bio)_policy"),
    ("refusal", _BAD_REQUEST, r"blocked by content filter|content management policy|of our safety system"),
    ("refusal", _BAD_REQUEST, r"data_?inspection_?failed|content exists risk|considered high risk"),
    ("refusal", _BAD_REQUEST, r"unsafe or sensitive content|violates? our usage polic"),
    ("passing", (408, 409, 424, 429, 498, *range(500, 600)), r""),
    ("passing", (0,), r"overloaded|rate_limit|server_error|api_error|timeout_error|slow_down|unavailable"),
)
_TABLE = [(kind, statuses, re.compile(words, re.IGNORECASE)) for kind, statuses, words in _ROWS]

# Why a reply that came with a good status ended. None is an ending that the agent deals with.
_ENDINGS: dict[Kind | None, str] = {
    None: "stop end_turn stop_sequence eos eos_token complete completed tool_calls tool_call tool_use function_call "
    "length max_tokens max_output_tokens model_length pause_turn compaction continuation "
    "content_filter content_filtered refusal sensitive safety recitation language blocklist prohibited_content spii "
    "error_toxic guardrail_intervened",
    "overflow": "model_context_window_exceeded",
    "malformed": "malformed_function_call malformed_response unexpected_tool_call too_many_tool_calls "
    "malformed_tool_use malformed_model_output",
    "passing": "error abort aborted cancelled timeout network_error insufficient_system_resource",
}
_KIND_OF_ENDING = {reason: kind for kind, reasons in _ENDINGS.items() for reason in reasons.split()}

# Fields in which an error repeats the conversation.
_QUOTATIONS = ("failed_generation", "flagged_input", "input")
# An error that comes after the provider did the work: a filter's verdict, or a proxy that tired of waiting.
_AFTER_THE_WORK = re.compile(r"output blocked|content management policy", re.IGNORECASE)
_PROXY_TIMEOUTS = (504, 524)
_LONGEST_READ = 20_000


class UnusableModel(Exception):
    """The model cannot be called or priced as it is configured. The text names the fix."""


class ProviderError(Exception):
    """A call that gave no reply to act on. Its text is the provider's, and may quote the key."""

    def __init__(self, message: str, kind: Kind, spend: Spend | None = None, retry_after: float | None = None) -> None:
        """`spend` is None if the call cannot have been billed."""
        super().__init__(message)
        self.kind = kind
        self.spend = spend
        self.retry_after = retry_after


def kind_of_error(status: int, words: str) -> Kind:
    words = words[:_LONGEST_READ]
    return next((kind for kind, statuses, row in _TABLE if status in statuses and row.search(words)), "unknown")


def kind_of_ending(reason: object) -> Kind | None:
    return _KIND_OF_ENDING.get(str(reason or "stop").lower(), "unknown")


def failure(status: int, error: Any, headers: Mapping[str, str], unknown_spend: Spend) -> ProviderError:
    """From a provider's error, as text or as parsed JSON. `unknown_spend` is for one that may be billed."""
    code = error.get("code") if isinstance(error, dict) else None
    # OpenRouter sends the true status inside an error that comes late.
    if not status and isinstance(code, int) and 400 <= code < 600:
        status = code
    words = error if isinstance(error, str) else json.dumps(_without_quotations(error), ensure_ascii=False)
    kind, pause = kind_of_error(status, words), _retry_after(headers)
    if status == 402 and pause and kind_of_error(429, words) == "passing":
        kind = "passing"
    billed = kind == "malformed" or status in _PROXY_TIMEOUTS or (kind == "refusal" and _AFTER_THE_WORK.search(words))
    return ProviderError(
        f"status {status}: {words}" if status else words, kind, unknown_spend if billed else None, pause
    )


def explained(error: ProviderError, model: str, *, first_call: bool) -> tuple[Kind, str]:
    """The last word on a call that is not tried again, and what the user is told."""
    if error.kind == "overflow" and first_call:
        return "setting", (
            f"the very first request does not fit the context window of {model}; give its server a larger context, "
            f"or lower agent.max_output_tokens: {error}"
        )
    openings: dict[Kind, str] = {
        "overflow": "the conversation outgrew the model's context window",
        "refusal": "the provider's content filter refused the conversation",
        "malformed": "the provider could not read the model's reply",
        "account": f"model {model} cannot be used; check its name, its key and the account",
        "setting": f"the provider of {model} rejects the cap on its output; set agent.max_output_tokens lower",
        "unanswered": "the cost of a call is unknown",
    }
    return error.kind, f"{openings.get(error.kind, f'the call to {model} failed')}: {error}"


def is_first_call(request: Mapping[str, Any]) -> bool:
    """Whether nothing that the model wrote is in a request of any API."""
    history = request.get("messages") or request.get("input") or request.get("contents")
    items = [item for item in history if isinstance(item, dict)] if isinstance(history, list) else []
    return not request.get("previous_response_id") and not any(
        item.get("role") in ("assistant", "model") or str(item.get("type")).endswith("_call") for item in items
    )


def _without_quotations(error: Any) -> Any:
    if isinstance(error, list):
        return [_without_quotations(item) for item in error]
    if isinstance(error, dict):
        return {name: _without_quotations(value) for name, value in error.items() if value and name not in _QUOTATIONS}
    return error


def _retry_after(headers: Mapping[str, str]) -> float | None:
    text = headers.get("retry-after", "")
    try:
        date = email.utils.parsedate_tz(text)
        seconds = max(email.utils.mktime_tz(date) - time.time(), 0) if date else float(text)
    except (ValueError, OverflowError):
        return None
    return seconds if 0 <= seconds < math.inf else None


# Tries a call again while its provider is in trouble, and counts the time that this takes.

_RETRIES = 9
_BILLED_RETRIES = 5
_WINDOW = 600
_SHORTEST_PAUSE = 0.1

T = TypeVar("T")


class Backoff:
    """The pause that a provider has asked for. All who call one model share it."""

    def __init__(self) -> None:
        self._until = 0.0

    @property
    def remaining(self) -> float:
        return max(self._until - time.monotonic(), 0)

    def extend(self, seconds: float) -> None:
        self._until = max(self._until, time.monotonic() + seconds)


class Retrier:
    """Time that overlapping calls lose together counts once. Build it inside the event loop."""

    def __init__(self, backoff: Backoff | None = None) -> None:
        self._backoff = backoff or Backoff()
        self._lost = 0.0
        self._counted_until = 0.0
        self._losing_since: list[float] = []
        self._stopped = asyncio.Event()

    @property
    def waited(self) -> float:
        """Seconds spent on failed attempts and on pauses, a pause in progress included."""
        now = time.monotonic()
        return self._lost + now - max(min(self._losing_since, default=now), self._counted_until)

    def excuse(self, since: float) -> None:
        """Count the time from then until now as the provider's."""
        now = time.monotonic()
        self._lost += now - max(min([since, *self._losing_since]), self._counted_until)
        self._counted_until = now

    @contextlib.contextmanager
    def excused(self, since: float | None = None) -> Iterator[None]:
        """Count the time until the end of the block as the provider's, while it passes."""
        since = time.monotonic() if since is None else since
        self._losing_since.append(since)
        try:
            yield
        finally:
            self._losing_since.remove(since)
            self.excuse(since)

    def stop(self) -> None:
        """End a pause at once and retry no more. An attempt in flight goes on."""
        self._stopped.set()

    async def call(self, attempt: Callable[[], Awaitable[T]], wanted: Callable[[], bool]) -> T:
        """`wanted` says whether anyone still waits for the reply."""
        deadline = time.monotonic() + _WINDOW
        retries = billed = number = 0
        while True:
            number += 1
            await self._sit_out_backoff(deadline, wanted)
            started = time.monotonic()
            try:
                return await attempt()
            except ProviderError as error:
                if error.kind != "passing":
                    raise
                pause = 2**retries * random.uniform(1, 1.1) if error.retry_after is None else error.retry_after
                pause = pause and max(pause, _SHORTEST_PAUSE)
                # A longer pause would fail every other call unasked, though it may apply to this request alone.
                if error.retry_after and error.retry_after < _WINDOW:
                    self._backoff.extend(error.retry_after)
                # A provider that says when to come back is believed for the whole window, as long as that is free.
                retries += not error.retry_after or error.spend is not None
                billed += error.spend is not None
                hopeless = retries > _RETRIES or billed > _BILLED_RETRIES or time.monotonic() + pause > deadline
                await self._pause(0 if hopeless else pause, since=started)
                if hopeless or self._stopped.is_set() or not wanted():
                    raise ProviderError(f"gave up at attempt {number}: {error}", "passing") from error

    async def _sit_out_backoff(self, deadline: float, wanted: Callable[[], bool]) -> None:
        while pause := self._backoff.remaining:
            hopeless = time.monotonic() + pause > deadline
            await self._pause(0 if hopeless else pause, since=time.monotonic())
            if hopeless or self._stopped.is_set() or not wanted():
                raise ProviderError("gave up waiting for the provider's rate limit to end", "passing")

    async def _pause(self, seconds: float, since: float) -> None:
        with self.excused(since), contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), seconds)
