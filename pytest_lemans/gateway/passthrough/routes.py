"""Serves `/v1/messages` and `/v1/responses`, keeps their clients waiting, and notes why calls ended."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from miniswen.loop import MAX_FORMAT_ERRORS
from miniswen.provider.faults import ProviderError
from pytest_lemans.gateway.account import Account
from pytest_lemans.gateway.passthrough.allowed import Json
from pytest_lemans.gateway.passthrough.pairing import Api
from pytest_lemans.gateway.passthrough.request import read_request, with_output_cap
from pytest_lemans.gateway.passthrough.upstream import EVENT_STREAM, Answer, Upstream
from pytest_lemans.gateway.refusal import Refusal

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
    stream = web.StreamResponse(headers={"Content-Type": EVENT_STREAM, "Cache-Control": "no-cache"})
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
