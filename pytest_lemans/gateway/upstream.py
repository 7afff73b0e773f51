"""A call passed on, as it came, to a provider that speaks its API."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from miniswen.protocols import Spend
from miniswen.provider.endpoint import Endpoint
from miniswen.provider.faults import ProviderError, failure, kind_of_ending
from miniswen.provider.settings import USUAL_URLS, base_url, host_of, routing
from pytest_lemans.gateway.account import NotCalled
from pytest_lemans.gateway.apis.common import Json
from pytest_lemans.results.files import read_json

# Reads what a provider sent, whole or not: whether it ended, how it failed and the usage that it stated.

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


def _read_stream(body: bytes) -> Transcript:
    transcript = Transcript()
    for event in events_in(body):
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


def events_in(body: bytes) -> Iterator[Json]:
    # What follows the last blank line is an event that was cut off.
    for block in re.split(rb"\r?\n\r?\n", body)[:-1]:
        data = b"\n".join(line[5:] for line in block.splitlines() if line.startswith(b"data:"))
        if (event := _object(data)) is not None:
            yield event


def _object(text: bytes) -> Json | None:
    try:
        value = read_json(text, nan_as_null=True)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


# One attempt at the provider. The reply is held until it is whole, so that a broken one can be retried unseen.

EVENT_STREAM = "text/event-stream"

_LARGEST_REPLY = 128 * 2**20
_CONNECT_TIMEOUT = 60
_PASSED_HEADERS = ("anthropic-version", "anthropic-beta", "x-openai-internal-codex-responses-lite")


class NoSuchRoute(NotCalled):
    """The server does not speak this API."""


@dataclass
class Answer:
    body: bytes = b""
    status: int | None = None
    content_type: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    spend: Spend = field(default_factory=Spend)
    stop_reason: str | None = None
    fault: Exception | None = None
    """What ended the exchange early."""


class Upstream:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, path: str, sent: Mapping[str, str]) -> None:
        """`path` is what follows `/v1/`, and `sent` the client's headers."""
        self._session = session
        self._endpoint = endpoint
        self._pricing = endpoint.pricing
        self._timeout = aiohttp.ClientTimeout(total=endpoint.timeout, sock_connect=_CONNECT_TIMEOUT)
        self._url = f"{_base_url(self._pricing.provider)}/{path}"
        passed = {name: sent[name] for name in _PASSED_HEADERS if name in sent}
        self._headers = passed | _credentials(self._pricing.provider)

    async def call(self, request: Json) -> Answer:
        """Raises `ProviderError`."""
        order = routing() if self._pricing.provider == "openrouter" else None
        answer = await self.exchange(request | {"provider": order} if order else request)
        if answer.status in (404, 405, 501) and host_of(self._url) not in map(host_of, USUAL_URLS.values()):
            raise NoSuchRoute
        if answer.status not in (200, None):
            said = read_document(answer.body).error or answer.body.decode(errors="replace")
            raise failure(answer.status, said, answer.headers, self._pricing.unknown())
        transcript = (_read_stream if answer.content_type == EVENT_STREAM else read_document)(answer.body)
        answer.stop_reason = transcript.stop_reason
        # An error before the model's first word adds nothing to what was stated.
        counted = transcript.counted or bool(transcript.error and not transcript.wrote)
        answer.spend = self._pricing.spend(
            transcript.usage, transcript.service_tier, wrote=transcript.wrote, whole=counted
        )
        if transcript.error or not transcript.whole:
            raise self._broken(transcript, answer)
        # The programs deal with a reply that has filled the context.
        if (kind := kind_of_ending(transcript.stop_reason)) and kind != "overflow":
            raise ProviderError(f"the reply ended with {transcript.stop_reason}", kind, answer.spend)
        if not (transcript.wrote or answer.spend.output_tokens) and transcript.stop_reason in (None, "end_turn"):
            raise ProviderError("the provider sent an empty completion", "unknown", answer.spend)
        if answer.content_type != EVENT_STREAM and not transcript.wrote and b'"choices"' in answer.body:
            raise ProviderError("the provider answered in another API than it was asked in", "unknown", answer.spend)
        if request.get("stream") and answer.content_type != EVENT_STREAM:
            raise ProviderError("the provider did not stream its reply", "unknown", answer.spend)
        return answer

    async def exchange(self, request: Json) -> Answer:
        answer, body = Answer(), bytearray()
        try:
            # A redirect would carry the key elsewhere.
            async with self._session.post(
                self._url, json=request, headers=self._headers, timeout=self._timeout, allow_redirects=False
            ) as response:
                answer.status, answer.content_type = response.status, response.content_type
                answer.headers = response.headers
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _LARGEST_REPLY:
                        break
        except (aiohttp.ClientError, OSError) as error:
            answer.fault = error
        answer.body = bytes(body)
        return answer

    def _broken(self, transcript: Transcript, answer: Answer) -> ProviderError:
        if transcript.error:
            error = failure(0, transcript.error, answer.headers, self._pricing.unknown())
            if transcript.usage or transcript.wrote:
                error.spend = answer.spend
            return error
        if isinstance(answer.fault, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return ProviderError(str(answer.fault), "passing")
        if isinstance(answer.fault, TimeoutError):
            error = self._endpoint.unanswered()
        else:
            error = ProviderError(f"no whole reply came: {answer.fault or 'it was cut off'}", "passing")
        error.spend = answer.spend
        return error


def _base_url(provider: str) -> str:
    base = (base_url(provider) or USUAL_URLS[provider]).rstrip("/")
    return base.removesuffix("/v1/messages").removesuffix("/v1") + "/v1" if provider == "anthropic" else base


def _credentials(provider: str) -> dict[str, str]:
    key = os.environ.get(f"{provider.upper()}_API_KEY", "").strip()
    if provider != "anthropic":
        return {"Authorization": f"Bearer {key}"}
    if key:
        return {"x-api-key": key}
    return {"Authorization": f"Bearer {os.environ.get('ANTHROPIC_AUTH_TOKEN', '').strip()}"}
