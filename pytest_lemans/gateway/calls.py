"""Serves model calls to whoever holds a token, in whichever API they come."""

import asyncio
import functools
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

import aiohttp
from aiohttp import web

from miniswen.gateway_model import ROUTE
from miniswen.loop import MAX_FORMAT_ERRORS
from miniswen.protocols import Reply, Spend
from miniswen.provider.faults import ProviderError
from miniswen.provider.settings import litellm
from pytest_lemans.gateway.account import Account, T
from pytest_lemans.gateway.apis.chat import ChatCall, checked, remember_reasoning, with_reasoning
from pytest_lemans.gateway.apis.common import Call, Json, NativeCall, Refusal
from pytest_lemans.gateway.apis.gemini import GeminiCall
from pytest_lemans.gateway.apis.messages import MessagesCall
from pytest_lemans.gateway.apis.responses import ResponsesCall
from pytest_lemans.gateway.upstream import EVENT_STREAM, NoSuchRoute, Upstream, events_in
from pytest_lemans.results.files import json_object, read_json

# By how a path ends, since clients differ on whether the version is part of their base URL.
_APIS: dict[str, type[Call]] = {
    r"/chat/completions": ChatCall,
    r"/messages": MessagesCall,
    r"/responses": ResponsesCall,
    r"/models/.+:(generateContent|streamGenerateContent)": GeminiCall,
}
_COUNTERS: dict[str, type[Call]] = {
    r"/messages/count_tokens": MessagesCall,
    r"/responses/input_tokens": ResponsesCall,
    r"/models/.+:countTokens": GeminiCall,
}
_MODELS = re.compile(r"/models(/[^:]+)?/?$")
_JSON = "application/json"
# An outcome that comes sooner gets a status of its own, which programs heed better than an error in a stream.
_PING_SECONDS = 5


@dataclass(frozen=True)
class _Served:
    body: bytes
    content_type: str
    spend: Spend


class Calls:
    def __init__(self, account_of: Callable[[str], Account], explain: Callable[[Exception], Refusal]) -> None:
        """`explain` gives a refusal whose text is safe to show."""
        self._account_of = account_of
        self._explain = explain

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        # A kept connection that the provider has since closed would look like a failed call.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), trust_env=True)

    async def serve(self, request: web.Request) -> web.StreamResponse:
        if request.path == ROUTE:
            return await self._serve_miniswen(request)
        api, counter = (_api_of(request, table) for table in (_APIS, _COUNTERS))
        try:
            account = self._account(request)
            if api or counter:
                # Any program's request may need its adapters, or its word on a setting.
                await account.load_litellm()
            if api:
                return await self._serve_client(api, request, account)
            if counter:
                return await self._count_tokens(counter, request, account)
            if request.method == "GET" and (listing := _MODELS.search(request.path)):
                return web.json_response(_models(account, one=bool(listing[1])))
            unknown = self._explain(Refusal("invalid_request", f"the gateway does not serve {request.path}"))
            # Clients probe for much that they can do without, so this must not hide why a real call failed.
            if request.method == "POST" and not account.ending:
                account.end(unknown)
            return web.json_response(Call.error(unknown), status=404)
        except Exception as error:
            return _error_response(api or counter or Call, self._explain(error))

    def _account(self, request: web.Request) -> Account:
        names = ("x-api-key", "x-goog-api-key", "api-key", "Authorization")
        given = [request.headers.get(name, "").removeprefix("Bearer ") for name in names]
        # A client may also send a key that its image has set.
        for token in filter(None, given):
            with suppress(Refusal):
                return self._account_of(token)
        return self._account_of(request.query.get("key", ""))

    async def _serve_miniswen(self, request: web.Request) -> web.Response:
        """Its loop keeps its own books, so it is told what each call cost and why one failed."""
        lost: list[Spend] = []
        try:
            account = self._account(request)
            fields = checked((await _read(ChatCall, request, account)).as_chat())
            began = datetime.now(UTC)
            try:
                reply = await _metered(account, request, account.complete, fields, lost)
            except Refusal as refusal:
                if refusal.reason == "provider":
                    account.end(self._explain(refusal))
                if refusal.reason not in ("refusal", "malformed") or not isinstance(refusal.__cause__, ProviderError):
                    raise
                words = str(self._explain(Refusal(refusal.reason, str(refusal.__cause__))))
                reply = Reply.of_error(words, refusal.__cause__.spend, refused=refusal.reason == "refusal")
        except Exception as error:
            why = self._explain(error)
            body = {"error": {"type": why.reason, "message": str(why)}, "lost": list(map(asdict, lost))}
            return web.json_response(body, status=why.status)
        account.ending = None
        _record_completion(account, fields, reply, began)
        return web.json_response({**reply.completion, "spend": asdict(reply.spend), "lost": list(map(asdict, lost))})

    async def _serve_client(self, api: type[Call], request: web.Request, account: Account) -> web.StreamResponse:
        try:
            call = await _read(api, request, account)
        except Exception as error:
            return _error_response(api, await self._ended(account, request, error))
        answering = asyncio.create_task(self._answer(call, request, account))
        await asyncio.wait([answering], timeout=_PING_SECONDS if call.streaming else None)
        if not answering.done():
            return await _reply_late(call, request, answering)
        if isinstance(outcome := answering.result(), Refusal):
            return _error_response(api, outcome)
        return web.Response(body=outcome.body, content_type=outcome.content_type)

    async def _answer(self, call: Call, request: web.Request, account: Account) -> _Served | Refusal:
        if account.given_up:
            return account.given_up
        earlier, turns = account.ending, account.turns
        try:
            served = await _until_well_formed(lambda: self._ask(call, request, account))
        except Exception as error:
            kind = error.__cause__.kind if isinstance(error.__cause__, ProviderError) else None
            # The program's own retries would multiply ours, and a later success could hide the failure.
            hopeless = kind == "account" or (kind == "passing" and request.transport is not None)
            return await self._ended(account, request, error, give_up=hopeless)
        if account.stalled and request.transport is None and account.turns == turns + 1:
            await self._ended(account, request, Refusal("provider", "the program gave up while the provider stalled"))
        elif account.ending is earlier and not account.given_up:
            # A call that failed while this one was in flight is not made good by it.
            account.ending = None
        return served

    async def _ask(self, call: Call, request: web.Request, account: Account) -> _Served:
        if isinstance(call, NativeCall) and (native := _native(call, account)):
            try:
                return await self._pass_on(call, native, request, account)
            except NoSuchRoute:
                # Many a server of the user's own speaks only chat completions.
                account.missing_routes.add(call.route)
        fields = account.fitted(_as_chat(call))
        fields["messages"] = with_reasoning(fields["messages"], account.memory)

        async def translate(fields: Json) -> _Served:
            reply = await account.complete(fields)
            if not reply.completion.get("choices") or not (reply.spend.output_tokens or _says_anything(reply)):
                raise ProviderError("the provider sent an empty completion", "unknown", reply.spend)
            _record_completion(account, fields, reply, began)
            try:
                own = call.reply(reply.completion)
            except ValueError as error:
                raise ProviderError(f"its tool call is not valid: {error}", "malformed", reply.spend) from error
            remember_reasoning(reply.completion["choices"][0]["message"], account.memory)
            if isinstance(call, NativeCall):
                call.remember(own)
            if call.streaming:
                return _Served(b"".join(call.events(own)), EVENT_STREAM, reply.spend)
            return _Served(json.dumps(own).encode(), _JSON, reply.spend)

        began = datetime.now(UTC)
        return await _metered(account, request, translate, fields, [])

    async def _pass_on(self, call: NativeCall, native: Json, request: web.Request, account: Account) -> _Served:
        began = datetime.now(UTC)
        upstream = Upstream(self._session, account.endpoint, call.route, request.headers)
        answer = await _metered(account, request, upstream.call, native, [])
        streamed = answer.content_type == EVENT_STREAM
        reply = call.whole(list(events_in(answer.body))) if streamed else json_object(answer.body)
        call.remember(reply)
        account.replies.add(said := call.said(reply))
        if account.traffic:
            try:
                asked = _as_chat(call)
            except Refusal:
                asked = {"messages": [{"role": "user", "content": json.dumps(native, ensure_ascii=False)}]}
            account.traffic.add(asked, said, answer.stop_reason, answer.spend, began)
        return _Served(answer.body, answer.content_type, answer.spend)

    async def _count_tokens(self, api: type[Call], request: web.Request, account: Account) -> web.Response:
        """Counting is free, and programs do without it when it fails: so it is neither metered nor retried."""
        call = await _read(api, request, account)
        account.admit()
        if isinstance(call, MessagesCall) and (native := _native(call, account)):
            upstream = Upstream(self._session, account.endpoint, "messages/count_tokens", request.headers)
            answer = await upstream.exchange(native)
            if answer.status == 200 and not answer.fault:
                return web.Response(body=answer.body, content_type=answer.content_type)
        fields = _as_chat(call)
        count = functools.partial(litellm().token_counter, use_default_image_token_count=True)
        tokens = await asyncio.to_thread(count, messages=fields["messages"], tools=fields.get("tools"))
        return web.json_response({"totalTokens" if isinstance(call, GeminiCall) else "input_tokens": tokens})

    async def _ended(
        self, account: Account, request: web.Request, error: Exception, *, give_up: bool = False
    ) -> Refusal:
        refusal = self._explain(error)
        if refusal.reason != "invalid_token" and not account.given_up:
            too_large = isinstance(error, web.HTTPRequestEntityTooLarge)
            account.given_up = refusal if give_up else None
            account.end(refusal, is_own=too_large or _is_own(await request.read(), account))
        return refusal


def _is_own(body: bytes, account: Account) -> bool:
    named = str(json_object(body).get("previous_response_id"))
    return named in account.memory.responses or account.replies.lead_to(body)


def _api_of(request: web.Request, table: dict[str, type[Call]]) -> type[Call] | None:
    fitting = (api for ending, api in table.items() if re.search(f"{ending}/?$", request.path))
    return next(fitting, None) if request.method == "POST" else None


async def _read(api: type[Call], request: web.Request, account: Account) -> Call:
    try:
        fields = read_json(await request.read())
    except ValueError as error:
        raise Refusal("invalid_request", f"the request is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal("invalid_request", "the request is not a JSON object")
    call = api(fields, request.path, account.memory)
    account.note(call.model, call.ignored)
    return call


def _native(call: NativeCall, account: Account) -> Json | None:
    return None if call.route in account.missing_routes else call.native(account.endpoint)


def _as_chat(call: Call) -> Json:
    try:
        chat = call.as_chat()
    except Refusal:
        raise
    except Exception as error:  # litellm's adapters raise whatever a request of the wrong shape leads them to.
        raise Refusal("invalid_request", f"the request cannot be read: {type(error).__name__}: {error}") from None
    return checked(chat)


async def _metered(
    account: Account, request: web.Request, ask: Callable[[Json], Awaitable[T]], fields: Json, lost: list[Spend]
) -> T:
    size = len(await request.read())
    # A request that names an earlier response is far smaller than what the provider gets.
    size = len(json.dumps(fields)) if account.memory.responses else size
    return await account.metered(ask, fields, size=size, wanted=lambda: request.transport is not None, lost=lost)


def _says_anything(reply: Reply) -> bool:
    choice = reply.completion["choices"][0]
    return choice.get("finish_reason") != "stop" or any(map(choice["message"].get, ("content", "tool_calls")))


def _record_completion(account: Account, fields: Json, reply: Reply, began: datetime) -> None:
    choice: Json = next(iter(reply.completion.get("choices") or ()), {})
    account.replies.add(message := choice.get("message") or {})
    if account.traffic:
        account.traffic.add(fields, message, choice.get("finish_reason"), reply.spend, began)


def _models(account: Account, *, one: bool) -> Json:
    """One answer holds what the clients of all three makers look for."""
    name = account.endpoint.name.partition("/")[2] or account.endpoint.name
    model = {"id": name, "object": "model", "type": "model", "created": 0, "owned_by": "lemans", "display_name": name}
    model |= {"created_at": "1970-01-01T00:00:00Z", "name": f"models/{name}"}
    model |= {"supportedGenerationMethods": ["generateContent", "countTokens"]}
    return model if one else {"object": "list", "data": [model], "has_more": False, "models": [model]}


async def _until_well_formed(call: Callable[[], Awaitable[_Served]]) -> _Served:
    """A program would stop at the first malformed reply that comes as an error. It gets the tries that miniswen has."""
    for _ in range(MAX_FORMAT_ERRORS - 1):
        try:
            return await call()
        except Refusal as refusal:
            if refusal.reason != "malformed":
                raise
    return await call()


async def _reply_late(
    call: Call, request: web.Request, answering: asyncio.Task[_Served | Refusal]
) -> web.StreamResponse:
    stream = web.StreamResponse(headers={"Content-Type": EVENT_STREAM, "Cache-Control": "no-cache"})
    with suppress(ConnectionError):
        await stream.prepare(request)
        while not answering.done():
            await stream.write(call.ping)
            await asyncio.wait([answering], timeout=_PING_SECONDS)
        outcome = answering.result()
        await stream.write(call.error_event(outcome) if isinstance(outcome, Refusal) else outcome.body)
    # The client may have hung up, but its call is billed all the same.
    await answering
    return stream


def _error_response(api: type[Call], refusal: Refusal) -> web.Response:
    """400 is the one status that no client retries, and the gateway has done all the retrying that is due."""
    return web.json_response(api.error(refusal), status=400, headers={"x-should-retry": "false"})
