"""The way out of the host: straight to an address, or through the host's own proxy."""

import base64
import ipaddress
import os
import socket
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from pytest_lemans.sandboxes.egress.link import Link
from pytest_lemans.sandboxes.egress.messages import Target
from pytest_lemans.sandboxes.egress.rules import Address, unmapped

_CONNECT_TIMEOUT = 30.0
_FALLBACK_TIMEOUT = 4.0
_MOST_ADDRESSES = 8


@dataclass(frozen=True)
class HostProxy:
    host: str
    port: int
    fields: tuple[tuple[str, str], ...]
    """The headers that log in to it."""


def resolve_name(name: str) -> list[Address]:
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(unmapped(ipaddress.ip_address(entry[4][0])) for entry in found))


def dial(link: Link, addresses: list[Address], port: int) -> tuple[socket.socket, Address]:
    """Connect to the first address that answers."""
    *others, last = addresses[:_MOST_ADDRESSES]
    for address in others:
        try:
            return _connect(link, address, port, _FALLBACK_TIMEOUT), address
        except OSError:
            continue
    return _connect(link, last, port, _CONNECT_TIMEOUT), last


def host_proxy_for(target: Target) -> HostProxy | None:
    variable = "https_proxy" if target.path is None else "http_proxy"
    url = os.environ.get(variable, os.environ.get(variable.upper()))
    if not url:
        return None
    # Slow to import, and few hosts need it.
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    if proxy_bypass_environment(target.authority()):
        return None
    # The sandbox reads the message, so it quotes nothing of a URL that may hold a password.
    unusable = ConnectionError(f"the host's {variable} is not of the form http://HOST:PORT")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or 80
    except ValueError:
        raise unusable from None
    if parts.scheme != "http" or not parts.hostname:
        raise unusable
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    return HostProxy(parts.hostname, port, (("Proxy-Authorization", f"Basic {login}"),) if parts.username else ())


def _connect(link: Link, address: Address, port: int, timeout: float) -> socket.socket:
    server = link.new_socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    server.settimeout(timeout)
    server.connect((str(address), port))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server
