"""The gateway's process."""

import asyncio
import contextlib
import functools
import gc
import os
import secrets
import shutil
import signal
import socket
import sys
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any, NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler

from miniswen.provider.endpoint import SLOW_WORK, Endpoint, load_litellm
from miniswen.provider.faults import Backoff, UnusableModel
from miniswen.provider.pricing import Prices
from pytest_lemans.gateway.account import Account
from pytest_lemans.gateway.apis.common import Refusal
from pytest_lemans.gateway.calls import Calls
from pytest_lemans.gateway.client import SHUTDOWN_GRACE, SharedBudget
from pytest_lemans.gateway.traffic import Traffic
from pytest_lemans.results.redaction import Redactor, host_secrets
from pytest_lemans.text import one_line

# The gateway's two HTTP interfaces: one for the harness, one for whoever holds a token.

_LARGEST_REQUEST = 64 * 2**20
_LONGEST_MESSAGE = 1000


class Gateway:
    def __init__(self) -> None:
        self._accounts: dict[str, Account] = {}
        self._backoffs: dict[str, Backoff] = defaultdict(Backoff)
        self._endpoints: dict[tuple[str, Prices | None, int], Endpoint] = {}
        self._in_flight: list[float] = []
        self._redactor = Redactor.from_environment()

    async def listen(self, control: socket.socket, model: socket.socket) -> None:
        handlers: dict[str, Handler] = {"/check": self._check, "/throttled": self._throttled, "/grant": self._grant}
        handlers |= {"/waited": self._waited, "/ending": self._ending, "/close": self._close}
        await self._serve(control, [web.post(path, handler) for path, handler in handlers.items()])
        await self._serve(model, [web.route("*", "/{path:.*}", Calls(self._account, self._explain).serve)])

    async def drain(self, seconds: float) -> None:
        """Close every grant. A call that is still in flight after `seconds` stays in its ledger as it began."""
        closing = [asyncio.create_task(account.settle()) for account in self._accounts.values()]
        if closing:
            await asyncio.wait(closing, timeout=seconds)

    async def _serve(self, listener: socket.socket, routes: list[web.RouteDef]) -> None:
        @web.middleware
        async def explain_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
            try:
                return await handler(request)
            except Exception as error:
                refusal = self._explain(error)
                body = {"error": {"type": refusal.reason, "message": str(refusal)}}
                return web.json_response(body, status=refusal.status)

        application = web.Application(middlewares=[explain_failures], client_max_size=_LARGEST_REQUEST)
        application.add_routes(routes)
        # A call whose client has gone is billed all the same, so its handler must run to the end.
        runner = web.AppRunner(application, access_log=None, handler_cancellation=False)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()

    async def _check(self, request: web.Request) -> web.Response:
        await self._endpoint(await request.json())
        return web.json_response({})

    async def _endpoint(self, body: dict[str, Any]) -> Endpoint:
        key = (body["model"], body["prices"] and Prices(**body["prices"]), body.get("max_output_tokens", 0))
        if key not in self._endpoints:
            build = functools.partial(Endpoint, *key, look_up=True)
            self._endpoints[key] = await asyncio.get_running_loop().run_in_executor(SLOW_WORK, build)
        return self._endpoints[key]

    async def _throttled(self, request: web.Request) -> web.Response:
        models = (await request.json())["models"]
        return web.json_response([model for model in models if self._backoff(model).remaining])

    def _backoff(self, model: str) -> Backoff:
        """A provider's limit is the same at every `#effort`."""
        return self._backoffs[model.partition("#")[0]]

    async def _grant(self, request: web.Request) -> web.Response:
        body = await request.json()
        if body["traffic"]:
            # A program's first call will need it, and the program may have timeouts of its own.
            await load_litellm(contextlib.nullcontext)
        token = secrets.token_urlsafe(32)
        self._accounts[token] = Account(
            await self._endpoint(body),
            cost_limit=body["cost_limit"],
            ledger_file=Path(body["ledger"]),
            step=body["step"],
            step_limit=body["step_limit"],
            traffic=body["traffic"]
            and Traffic(Path(body["traffic"]), Redactor([token, *body["secrets"], *host_secrets()])),
            in_flight_in_the_run=self._in_flight,
            backoff=self._backoff(body["model"]),
            shared_budget=body["shared_budget"]
            and SharedBudget(Path(body["shared_budget"]["path"]), body["shared_budget"]["cap"]),
        )
        return web.json_response({"token": token})

    async def _waited(self, request: web.Request) -> web.Response:
        return web.json_response({"waited": self._account((await request.json())["token"]).waited})

    async def _ending(self, request: web.Request) -> web.Response:
        account = self._account((await request.json())["token"])
        return web.json_response({"ending": account.ending, "turns": account.turns, "act": account.replies.asks_to_act})

    async def _close(self, request: web.Request) -> web.Response:
        account = self._account((await request.json())["token"])
        await account.close()
        return web.json_response(
            {
                "waited": account.waited,
                "fatal": account.fatal and self._safe(account.fatal),
                "uncounted": account.uncounted and self._safe(account.uncounted),
                "over_budget": account.over_budget,
                "ending": account.ending,
                "turns": account.turns,
                "first_turn_after": account.first_turn_after,
                "stalled": account.stalled,
                "notes": {name: self._safe(", ".join(names)) for name, names in account.notes.items()},
            }
        )

    def _account(self, token: str) -> Account:
        if token not in self._accounts:
            raise Refusal("invalid_token", "this is not a token of this run")
        return self._accounts[token]

    def _explain(self, error: Exception) -> Refusal:
        refusal = _as_refusal(error)
        return Refusal(refusal.reason, self._safe(str(refusal)))

    def _safe(self, message: str) -> str:
        """Providers quote keys in their errors. Redacting comes first, as a cut could leave half a key."""
        return one_line(" ".join(self._redactor.text(message).split()), _LONGEST_MESSAGE)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UnusableModel):
        return Refusal("config", str(error))
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return Refusal("context_overflow", f"the conversation is larger than {_LARGEST_REQUEST // 2**20} MiB")
    if isinstance(error, web.HTTPException):
        return Refusal("invalid_request", f"the gateway does not serve this: {error.reason}")
    return Refusal("internal", f"the gateway failed: {type(error).__name__}: {error}")


# The life of the gateway's process: it serves until its standard input closes, or it is told to terminate.


async def _serve(folder: str, control: socket.socket, model: socket.socket) -> NoReturn:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()

    def watch_parent() -> None:
        os.read(0, 1)
        loop.call_soon_threadsafe(stopping.set)

    threading.Thread(target=watch_parent, daemon=True).start()
    # Otherwise a long conversation has the collector go through every module, every few calls.
    gc.freeze()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    gateway = Gateway()
    await gateway.listen(control, model)
    await stopping.wait()
    await gateway.drain(SHUTDOWN_GRACE)
    _exit(folder)


def _exit(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    # Every ledger is written, and an orderly exit would wait on litellm's threads.
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), socket.socket(fileno=int(sys.argv[3]))))
