"""An MCP server as either task format states it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from urllib.parse import urlsplit

from pytest_lemans.bench.task import HostVariable, McpServer

_TEMPLATE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}$]*))?\}")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_NAME = re.compile(r"key|secret|token(?!s)|password|credential|auth|cookie", re.IGNORECASE)
_ONLY_VARIABLES = re.compile(r"\s*(?:[A-Za-z]+\s+)?(?:\$\{\w+(?::-)?\}[\s:-]*)+|\s*")


def check(server: McpServer) -> None:
    """Raises `ValueError`, with the cause and the fix."""
    if server.transport == "stdio":
        if not server.command:
            raise ValueError("a stdio server needs a `command`; add one")
        if server.headers:
            raise ValueError("a stdio server takes no `headers`; remove them")
    elif not _is_http(server.url or ""):
        raise ValueError(f"a server with transport {server.transport} needs a `url`, such as http://localhost:8000/mcp")
    elif server.env:
        raise ValueError("only a stdio server takes `env`; remove it")
    for name in server.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"`{name}` cannot name a variable; use letters, digits and `_`")
    for name, value in server.headers.items():
        if not _HEADER_NAME.fullmatch(name) or re.search(r"[\r\n]|\$\{", _TEMPLATE.sub("", value)):
            raise ValueError(f"the header `{name}` is malformed; write one line, with any variable as ${{NAME}}")
        if _SECRET_NAME.search(name) and not _ONLY_VARIABLES.fullmatch(value):
            raise ValueError(f"the header `{name}` would be stored with each result; write it as `Bearer ${{TOKEN}}`")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def host_variables(servers: Mapping[str, McpServer]) -> Iterator[HostVariable]:
    for server in servers.values():
        for value in (*server.headers.values(), *server.env.values()):
            yield from (HostVariable(match[1], match[2]) for match in _TEMPLATE.finditer(value))


def filled_in(server: McpServer, value_of: Callable[[HostVariable], str]) -> McpServer:
    def filled(table: Mapping[str, str]) -> dict[str, str]:
        return {
            name: _TEMPLATE.sub(lambda match: value_of(HostVariable(match[1], match[2])), text)
            for name, text in table.items()
        }

    headers = {name: value.strip() for name, value in filled(server.headers).items()}
    return replace(server, headers=headers, env=filled(server.env))
