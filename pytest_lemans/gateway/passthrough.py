"""The Messages and Responses APIs, passed through to their provider."""

import asyncio
import functools
import json
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from miniswen.loop import MAX_FORMAT_ERRORS
from miniswen.protocols import Spend
from miniswen.provider.endpoint import Endpoint
from miniswen.provider.faults import ProviderError, failure, kind_of_ending
from miniswen.provider.settings import USUAL_URLS, base_url
from pytest_lemans.gateway.account import Account
from pytest_lemans.gateway.requests import Api, Json, Refusal, read_request, with_output_cap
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
        value = read_json(text, nan_as_null=True)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


# One attempt at the provider. The reply is held until it is whole, so that a broken one can be retried unseen.

_EVENT_STREAM = "text/event-stream"

_LARGEST_REPLY = 128 * 2**20
_CONNECT_TIMEOUT = 60
_PASSED_HEADERS = ("anthropic-version", "anthropic-beta", "x-openai-internal-codex-responses-lite")


@dataclass
class Answer:
    body: bytes = b""
    status: int | None = None
    content_type: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    spend: Spend = field(default_factory=Spend)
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
        answer = await self.exchange(request)
        if answer.status not in (200, None):
            said = read_document(answer.body).error or answer.body.decode(errors="replace")
            raise failure(answer.status, said, answer.headers, self._pricing.unknown())
        transcript = (_read_stream if answer.content_type == _EVENT_STREAM else read_document)(answer.body)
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
        if request.get("stream") and answer.content_type != _EVENT_STREAM:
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


# Serves `/v1/messages` and `/v1/responses`, keeps their clients waiting, and notes why calls ended.

# An outcome that comes sooner gets a status of its own, which programs heed better than an error in a stream.
_PING_SECONDS = 5
# An event, since programs do not count a comment as a sign of life.
_PING = b'event: ping\ndata: {"type": "ping"}\n\n'


class Passthrough:
    def __init__(self, account_of: Callable[[str], Account], explain: Callable[[Exception], Refusal]) -> None:
        """`explain` gives a refusal whose text is safe to show."""
        self._account_of = account_of
        self._explain = explain

    @property
    def routes(self) -> dict[str, Handler]:
        return {
            "/v1/messages": functools.partial(self._serve, "messages"),
            "/v1/messages/count_tokens": self._count_tokens,
            "/v1/responses": functools.partial(self._serve, "responses"),
        }

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        # A kept connection that the provider has since closed would look like a failed call.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), trust_env=True)

    async def _serve(self, api: Api, request: web.Request) -> web.StreamResponse:
        try:
            account = self._account(request)
        except Refusal as refusal:
            return _error_response(api, refusal)
        try:
            fields = read_request(await request.read(), api, account.endpoint)
        except Exception as error:
            return _error_response(api, self._ended(account, error))

        call = asyncio.create_task(self._call(api, request, account, fields))
        streaming = bool(fields.get("stream"))
        await asyncio.wait([call], timeout=_PING_SECONDS if streaming else None)
        if not call.done():
            return await _reply_late(api, request, call)
        if isinstance(outcome := call.result(), Refusal):
            return _error_response(api, outcome)
        return web.Response(body=outcome.body, content_type=outcome.content_type)

    async def _call(self, api: Api, request: web.Request, account: Account, fields: Json) -> Answer | Refusal:
        if account.given_up:
            return account.given_up

        def wanted() -> bool:
            return request.transport is not None

        try:
            upstream = Upstream(self._session, account.endpoint, api, request.headers)
            capped = with_output_cap(fields, api, account.endpoint.output_cap)
            size = len(await request.read())
            answer = await _until_well_formed(
                functools.partial(account.metered, upstream.call, capped, size=size, wanted=wanted, lost=[])
            )
        except Exception as error:
            refusal = self._ended(account, error)
            # The program's own retries would multiply ours, and a later success could hide the failure.
            if _kind(error) == "account" or (_kind(error) == "passing" and wanted()):
                account.given_up = refusal
            return refusal
        if not account.given_up:
            account.ending = None
        return answer

    async def _count_tokens(self, request: web.Request) -> web.Response:
        """Counting is free, and programs do without it when it fails: so it is neither metered nor retried."""
        try:
            account = self._account(request)
            fields = read_request(await request.read(), "messages", account.endpoint)
            account.admit()
            upstream = Upstream(self._session, account.endpoint, "messages/count_tokens", request.headers)
            answer = await upstream.exchange(fields)
            if answer.status != 200 or answer.fault:
                raise Refusal("provider", f"the provider did not count the tokens (status {answer.status})")
        except Exception as error:
            return _error_response("messages", self._explain(error))
        return web.Response(body=answer.body, content_type=answer.content_type)

    def _account(self, request: web.Request) -> Account:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        return self._account_of(request.headers.get("x-api-key") or bearer)

    def _ended(self, account: Account, error: Exception) -> Refusal:
        refusal = self._explain(error)
        if refusal.reason != "invalid_token" and not account.given_up:
            account.ending = {"reason": refusal.reason, "message": str(refusal)}
        return refusal


async def _until_well_formed(call: Callable[[], Awaitable[Answer]]) -> Answer:
    """A program would stop at the first malformed reply that comes as an error. It gets the tries that miniswen has."""
    for _ in range(MAX_FORMAT_ERRORS - 1):
        try:
            return await call()
        except Refusal as refusal:
            if refusal.reason != "malformed":
                raise
    return await call()


def _kind(error: Exception) -> str | None:
    return error.__cause__.kind if isinstance(error.__cause__, ProviderError) else None


async def _reply_late(api: Api, request: web.Request, call: asyncio.Task[Answer | Refusal]) -> web.StreamResponse:
    stream = web.StreamResponse(headers={"Content-Type": _EVENT_STREAM, "Cache-Control": "no-cache"})
    with suppress(ConnectionError):
        await stream.prepare(request)
        while not call.done():
            await stream.write(_PING)
            await asyncio.wait([call], timeout=_PING_SECONDS)
        outcome = call.result()
        await stream.write(_error_event(api, outcome) if isinstance(outcome, Refusal) else outcome.body)
    # The client may have hung up, but its call is billed all the same.
    await call
    return stream


def _error_response(api: Api, refusal: Refusal) -> web.Response:
    """400 is the one status that neither program retries, and the gateway has done all the retrying that is due."""
    return web.json_response(_error_body(api, refusal), status=400, headers={"x-should-retry": "false"})


def _error_event(api: Api, refusal: Refusal) -> bytes:
    event = _error_body(api, refusal)
    if api == "responses":
        # Likewise, these are codes at which a program stops.
        code = "context_length_exceeded" if refusal.reason == "context_overflow" else "invalid_prompt"
        event = {"type": "response.failed", "response": {"status": "failed", "error": event["error"] | {"code": code}}}
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()


def _error_body(api: Api, refusal: Refusal) -> Json:
    error = {"type": "invalid_request_error", "message": str(refusal)}
    if api == "messages":
        return {"type": "error", "error": error}
    code = "context_length_exceeded" if refusal.reason == "context_overflow" else refusal.reason
    return {"error": error | {"code": code, "param": None}}
