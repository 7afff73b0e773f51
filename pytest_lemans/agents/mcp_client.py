"""The tools of MCP servers, through the official SDK. Slow to import, so only a trial that has servers does.

The SDK starts no process and opens no connection to a server: bash does both in the sandbox, as the agent's user, and
calls back. All that a server says is hostile.
"""

import json
import logging
import re
import secrets
import shlex
import socket
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, Self
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.abc import ByteStream, SocketStream
from anyio.from_thread import BlockingPortal, start_blocking_portal
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp import Client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from mcp.shared.message import SessionMessage

from miniswen.protocols import Output
from pytest_lemans.agents.installed import AGENT_DIRECTORY, SERVER_START_TIMEOUT
from pytest_lemans.agents.protocol import AgentContext
from pytest_lemans.bench.task import McpServer
from pytest_lemans.errors import LemansError
from pytest_lemans.sandboxes.archive import MEGABYTE
from pytest_lemans.sandboxes.common import bash_script
from pytest_lemans.sandboxes.protocol import TIMEOUT_EXIT_CODE
from pytest_lemans.text import one_line

# It would print what a server sent. Each failure reaches the model or the result instead.
logging.getLogger("mcp").addHandler(logging.NullHandler())
logging.getLogger("mcp").propagate = False

LISTEN_PATIENCE = 30.0
"""Seconds for which an HTTP server that is still starting may refuse connections."""
_DIAL_TIMEOUT = 30
_MOST_BYTES = 16 * MEGABYTE
"""From one server, between one call and the next."""
_MOST_CONNECTIONS = 16
# OpenAI takes 128, and one is bash.
_MOST_TOOLS = 127
_LONGEST_SCHEMA = 64 * 1024
_LONGEST_TEXT = 8000
_LONGEST_NAME = 64
_PASSWORD_BYTES = 32
_LOOPBACK = re.compile(r"localhost|127\.0\.0\.1|0\.0\.0\.0|::1")


class ServerError(LemansError):
    """An MCP server cannot be used."""


# Connections that start inside the sandbox.


class _Switchboard:
    def __init__(self, context: AgentContext) -> None:
        self.context = context
        self._expected: dict[bytes, Future[socket.socket]] = {}
        self._greeters = threading.Semaphore(_MOST_CONNECTIONS)
        self._port = context.sandbox.listen(self._accept)

    def dial(self, function: str, arguments: str, env: Mapping[str, str]) -> socket.socket:
        """Runs a function of mcp.sh, and waits for its call."""
        password = secrets.token_hex(_PASSWORD_BYTES // 2)
        connection = self._expected[password.encode()] = Future()
        command = f"{bash_script(__file__, 'mcp')}{function} {self._port} {password} {arguments}"
        try:
            workdir = self.context.task.environment.workdir
            ran = self.context.sandbox.exec(command, timeout=_DIAL_TIMEOUT, env=env, cwd=workdir)
            if ran.exit_code == 0 and wait([connection], _DIAL_TIMEOUT).done:
                return connection.result()
        finally:
            self._expected.pop(password.encode(), None)
        raise ServerError(ran.output.strip().rpartition("\n")[2] or "it could not be reached in time")

    def _accept(self, connection: socket.socket) -> None:
        if self._expected and self._greeters.acquire(blocking=False):
            threading.Thread(target=self._greet, args=(connection,), daemon=True).start()
        else:
            connection.close()

    def _greet(self, connection: socket.socket) -> None:
        password = b""
        with suppress(OSError):
            connection.settimeout(_DIAL_TIMEOUT)
            while (missing := _PASSWORD_BYTES - len(password)) and (part := connection.recv(missing)):
                password += part
        self._greeters.release()
        if waiting := self._expected.pop(password, None):
            waiting.set_result(connection)
        else:
            connection.close()


# One server.


class _Connection:
    def __init__(self, server: McpServer, board: _Switchboard, portal: BlockingPortal) -> None:
        self.tools: list[types.Tool] = []
        self.instructions = ""
        self._server, self._board, self._portal = server, board, portal
        self._log = f"{AGENT_DIRECTORY}/mcp-{secrets.token_hex(4)}.log"
        self._client: Client | None = None
        self._holder: Future[None] | None = None
        self._room = _MOST_BYTES
        self._trouble = ""

    def open(self, timeout: float) -> None:
        self.close()
        ready: Future[Client] = Future()
        self._room, self._trouble = _MOST_BYTES, ""
        holder = self._holder = self._portal.start_task_soon(self._hold, ready)
        _wait_for_either(ready, holder, timeout)
        if not ready.done():
            cause = self._cause(holder.exception()) if holder.done() else f"it did not answer within {timeout:.0f} s"
            self.close()
            raise ServerError(cause)
        self._client = ready.result()

    def call(self, tool: str, arguments: dict[str, Any], timeout: float) -> Output:
        """A connection that has failed a call is made anew for the next."""
        deadline = time.monotonic() + timeout
        try:
            if not self._client:
                self.open(timeout)
            assert self._client
            assert self._holder
            self._room = _MOST_BYTES
            answer = self._portal.start_task_soon(self._client.call_tool, tool, arguments)
            _wait_for_either(answer, self._holder, deadline - time.monotonic())
            if not answer.cancel():
                return _output_of(answer.result())
            if not self._holder.done():
                return Output(TIMEOUT_EXIT_CODE, "", timed_out=True)
            raise self._holder.exception() or ServerError("the connection was closed")
        except Exception as error:
            said = self._cause(error)
            if self._trouble or not isinstance(error, MCPError) or error.code == types.CONNECTION_CLOSED:
                self.close()
            return Output(1, f"The tool's server failed: {said}")

    def last_words(self) -> str:
        if self._server.transport != "stdio":
            return ""
        return self._board.context.sandbox.exec(f"tail -c 1000 {self._log} 2>/dev/null", cwd="/").output

    def close(self) -> None:
        if self._holder:
            self._holder.cancel()
        self._client = self._holder = None

    def _cause(self, error: BaseException | None) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return one_line(self._trouble or str(error) or type(error).__name__, 1000)

    async def _hold(self, ready: Future[Client]) -> None:
        transport = self._over_stdio() if self._server.transport == "stdio" else self._over_http()
        # To check a result would be to run a stranger's schema, with its patterns and its links, on the host.
        async with Client(transport, validate_tool_results=False) as client:
            tools: list[types.Tool] = []
            cursor = None
            while client.server_capabilities.tools is not None and len(tools) <= _MOST_TOOLS:
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    break
            self.tools, self.instructions = tools, client.instructions or ""
            ready.set_result(client)
            await anyio.sleep_forever()

    async def _dial(self, function: str, arguments: str) -> SocketStream:
        dial = partial(self._board.dial, function, arguments, self._server.env)
        return await _stream_of(await anyio.to_thread.run_sync(dial, abandon_on_cancel=True))

    def _count(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            self._trouble = f"it sent more than {_MOST_BYTES // MEGABYTE} MB"
            raise ServerError(self._trouble)

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        incoming, to_read = anyio.create_memory_object_stream[SessionMessage | Exception]()
        to_write, outgoing = anyio.create_memory_object_stream[SessionMessage]()

        async def read(stream: SocketStream) -> None:
            lines = BufferedByteReceiveStream(stream)
            with incoming, suppress(anyio.IncompleteRead, anyio.BrokenResourceError):
                while True:
                    try:
                        line = await lines.receive_until(b"\n", _MOST_BYTES)
                    except anyio.DelimiterNotFound:
                        self._count(_MOST_BYTES + 1)
                    self._count(len(line) + 1)
                    await anyio.lowlevel.checkpoint()
                    # Many a server prints a banner there.
                    with suppress(ValueError):
                        await incoming.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))

        async def write(stream: SocketStream) -> None:
            async for each in outgoing:
                with suppress(anyio.BrokenResourceError):
                    await stream.send(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

        arguments = shlex.join([self._log, self._server.command or "", *self._server.args])
        with incoming, to_read, to_write, outgoing:
            async with await self._dial("serve_stdio", arguments) as stream, anyio.create_task_group() as tasks:
                tasks.start_soon(read, stream)
                tasks.start_soon(write, stream)
                yield to_read, to_write
                tasks.cancel_scope.cancel()

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        """Whatever address a request names, it goes to a unix socket that leads to this one server."""
        url = self._server.url or ""
        parts = urlsplit(url)
        arguments = shlex.join([parts.hostname or "", str(parts.port or (443 if parts.scheme == "https" else 80))])
        arguments += "" if _LOOPBACK.fullmatch(parts.hostname or "") else ' "$https_proxy"'
        patient_until = time.monotonic() + (0 if self.tools else LISTEN_PATIENCE)

        async def reach() -> SocketStream:
            while time.monotonic() < patient_until:
                with suppress(ServerError):
                    return await self._dial("join_port", arguments)
                await anyio.sleep(0.5)
            return await self._dial("join_port", arguments)

        async def join(outer: SocketStream) -> None:
            async with outer:
                try:
                    inner = await reach()
                except LemansError as error:
                    self._trouble = str(error)
                    return
                async with inner, anyio.create_task_group() as tasks:
                    tasks.start_soon(_copy, outer, inner, lambda size: None, tasks.cancel_scope)
                    tasks.start_soon(_copy, inner, outer, self._count, tasks.cancel_scope)

        async with AsyncExitStack() as stack:
            path = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='lemans-mcp-', dir='/tmp'))}/socket"
            listener = await stack.enter_async_context(await anyio.create_unix_listener(path))
            tasks = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(tasks.cancel_scope.cancel)
            tasks.start_soon(listener.serve, join)
            client = httpx2.AsyncClient(
                transport=httpx2.AsyncHTTPTransport(uds=path, limits=httpx2.Limits(max_connections=_MOST_CONNECTIONS)),
                headers={**self._server.headers, "Accept-Encoding": "identity"},
                event_hooks={"response": [_refuse_compression]},
                timeout=None,
                trust_env=False,
            )
            if self._server.transport == "sse":
                streams = sse_client(url, httpx_client_factory=lambda *_, **__: client)
            else:
                await stack.enter_async_context(client)
                streams = streamable_http_client(url, http_client=client, terminate_on_close=False)
            yield await stack.enter_async_context(streams)


def _wait_for_either(first: Future[Any], second: Future[Any], seconds: float) -> None:
    wait([first, second], max(seconds, 0), FIRST_COMPLETED)


async def _stream_of(connection: socket.socket) -> SocketStream:
    kind = anyio.abc.UNIXSocketStream if connection.family == socket.AF_UNIX else SocketStream
    return await kind.from_socket(connection)


async def _copy(source: ByteStream, target: ByteStream, count: Callable[[int], None], both: anyio.CancelScope) -> None:
    with suppress(anyio.BrokenResourceError, ServerError):
        async for chunk in source:
            count(len(chunk))
            await target.send(chunk)
    both.cancel()


async def _refuse_compression(response: httpx2.Response) -> None:
    """It would get round the limit on bytes."""
    if response.headers.get("Content-Encoding", "identity") != "identity":
        raise ServerError("it compressed a reply unasked")


def _output_of(result: types.CallToolResult) -> Output:
    parts = [
        getattr(getattr(part, "resource", part), "text", None) or str(getattr(part, "uri", f"[{part.type}]"))
        for part in result.content
        if getattr(part, "text", None) != ""
    ]
    if not parts and result.structured_content is not None:
        parts = [json.dumps(result.structured_content, ensure_ascii=False)]
    return Output(int(bool(result.is_error)), "\n".join(parts).encode(errors="replace").decode())


# All servers of one step.


class Toolbox:
    """miniswen's `Tools`. Entering it starts the servers.

    With `required`, one that does not come up raises `ServerError`. Otherwise the agent may have broken it in an
    earlier step, and goes on without it. `bounded` is for a loop that sends every definition with each model call.
    """

    def __init__(self, context: AgentContext, *, required: bool, bounded: bool = False) -> None:
        self.definitions: list[dict[str, Any]] = []
        self.instructions: dict[str, str] = {}
        self.notes: dict[str, str] = {}
        self._context, self._required, self._bounded = context, required, bounded
        self._routes: dict[str, tuple[_Connection, str]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            portal, board = stack.enter_context(start_blocking_portal()), _Switchboard(self._context)
            for name, server in self._context.task.agent.mcp_servers.items():
                connection = _Connection(server, board, portal)
                stack.callback(connection.close)
                try:
                    connection.open(self._within_the_limit(SERVER_START_TIMEOUT))
                    self._offer(name, connection)
                except ServerError as error:
                    failure = self.notes["mcp"] = f"the MCP server `{one_line(name, 80)}` did not come up: {error}"
                    if self._required:
                        raise ServerError(f"{failure}\n{connection.last_words()}".strip()) from None
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def call(self, name: str, arguments: dict[str, Any], timeout: float) -> Output:
        if name not in self._routes:
            return Output(1, "There is no such tool.")
        connection, tool = self._routes[name]
        return connection.call(tool, arguments, self._within_the_limit(timeout))

    def _within_the_limit(self, seconds: float) -> float:
        limit = self._context.task.agent.timeout
        return max(min(seconds, limit - self._context.elapsed()), 0) if limit else seconds

    def _offer(self, server: str, connection: _Connection) -> None:
        largest = max((len(json.dumps(tool.input_schema)) for tool in connection.tools), default=0)
        if self._bounded and (len(self._routes) + len(connection.tools) > _MOST_TOOLS or largest > _LONGEST_SCHEMA):
            raise ServerError(f"miniswen takes {_MOST_TOOLS} tools, each with {_LONGEST_SCHEMA} bytes of schema")
        if connection.instructions.strip():
            self.instructions[server] = connection.instructions.strip()[:_LONGEST_TEXT]
        for tool in connection.tools:
            name = re.sub(r"[^A-Za-z0-9_-]", "_", f"mcp__{server}__{tool.name}"[:_LONGEST_NAME])
            if name in self._routes:
                name = f"{name[: _LONGEST_NAME - 8]}_{len(self._routes)}"
            self._routes[name] = connection, tool.name
            description = (tool.description or "")[:_LONGEST_TEXT]
            function = {"name": name, "description": description, "parameters": {"properties": {}, **tool.input_schema}}
            self.definitions.append({"type": "function", "function": function})
