"""The proxy through which a sandbox reaches the network."""

import base64
import ipaddress
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from pytest_lemans.bench.task import Network
from pytest_lemans.sandboxes.egress.rules import (
    Address,
    Head,
    Host,
    Link,
    Reader,
    Rules,
    Target,
    closing_response,
    error_response,
    read_head,
    request_body,
    screened,
    split_request,
    status_of,
    target_of,
    unmapped,
)

# The way out of the host: straight to an address, or through the host's own proxy.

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


def _host_proxy_for(target: Target) -> HostProxy | None:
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


# Serves one connection from a sandbox: a single plain request, or a tunnel.

_HEAD_TIMEOUT = 60.0
_MOST_SITES = 100


class RefusedError(Exception):
    def __init__(self, host: Host, reason: str) -> None:
        super().__init__(f"Blocked by the lemans network policy: {host}: {reason}")
        self.host = host


class Exchange:
    def __init__(
        self, link: Link, rules: Rules, resolve: Callable[[str], list[Address]], record: Callable[[Host], None]
    ) -> None:
        self.link = link
        self._client = Reader(link, link.client)
        self._resolve = resolve
        self._record = record
        # Held while the rules or what they admitted change, so that nothing slips between a check and a switch.
        self._lock = threading.Lock()
        self._rules = rules
        self._admitted: set[tuple[Host, Address | None]] = set()
        self._unscreened: list[Address | None] = []

    def switch(self, rules: Rules) -> None:
        with self._lock:
            self._rules = rules
            refused = any(rules.refusal(host, address) for host, address in self._admitted)
            if refused or not all(map(rules.allows_any_site_at, self._unscreened)):
                self.link.cut()

    def run(self) -> None:
        with suppress(OSError):
            try:
                self._serve()
            except RefusedError as error:
                self._record(error.host)
                self._fail(403, str(error))
            except ValueError as error:
                self._fail(400, f"Bad request to the lemans proxy: {error}")

    def _serve(self) -> None:
        self._client.deadline = time.monotonic() + _HEAD_TIMEOUT
        head = read_head(self._client)
        self._client.deadline = None
        target = target_of(head)
        self._admit(target.host)
        body = request_body(head, self._client)
        try:
            server, address, proxy = self._connect(target)
        except OSError as error:
            self._fail(502, f"The lemans proxy cannot reach {target.authority()}: {error.strerror or error}")
            return
        if target.path is None:
            self._tunnel(target, address, server)
        else:
            request = itertools.chain([_forwarded(head, target, proxy).encode()], body)
            self._relay(server.source, request, closing_response(server))

    def _admit(self, host: Host, address: Address | None = None) -> None:
        with self._lock:
            if reason := self._rules.refusal(host, address):
                raise RefusedError(host, reason)
            self._admitted.add((host, address))
            if address is None and len(self._admitted) > _MOST_SITES:
                raise ValueError("one tunnel names too many sites")

    def _connect(self, target: Target) -> tuple[Reader, Address | None, HostProxy | None]:
        proxy = _host_proxy_for(target)
        try:
            found = self._resolve(target.host) if isinstance(target.host, str) else [target.host]
        except OSError:
            # Behind a proxy, a host often cannot resolve outside names.
            if not proxy:
                raise
            found = []
        allowed = [address for address in found if not self._rules.refusal(target.host, address)]
        # The host's proxy picks the address itself, so there every one must pass.
        for candidate in found if proxy else allowed or found:
            self._admit(target.host, candidate)
        if proxy and not any(address.is_loopback for address in found):
            return self._connect_through(proxy, target), None if isinstance(target.host, str) else target.host, proxy
        server, address = dial(self.link, allowed or found, target.port)
        with self._lock:
            self._admitted = {(target.host, address)}
        return Reader(self.link, server), address, None

    def _connect_through(self, proxy: HostProxy, target: Target) -> Reader:
        server = Reader(self.link, dial(self.link, resolve_name(proxy.host), proxy.port)[0])
        if target.path is None:
            request = Head(f"CONNECT {target.authority()} HTTP/1.1", (("Host", target.authority()), *proxy.fields))
            self.link.send(server.source, [request.encode()])
            server.deadline = time.monotonic() + _HEAD_TIMEOUT
            if (status := status_of(read_head(server))) != 200:
                raise ConnectionError(f"the host's own proxy answered {status}")
            server.deadline = None
        return server

    def _tunnel(self, target: Target, address: Address | None, server: Reader) -> None:
        with self._lock:
            if self._rules.allows_any_site_at(address):
                self._unscreened.append(address)
        self.link.send(self.link.client, [b"HTTP/1.1 200 Connection established\r\n\r\n"])
        sent = self._client.rest() if self._unscreened else screened(self._client, target.port, self._admit)
        self._relay(server.source, sent, server.rest())

    def _relay(self, server: socket.socket, sent: Iterable[bytes], received: Iterable[bytes]) -> None:
        upload = threading.Thread(target=self._upload, args=(server, sent), daemon=True)
        upload.start()
        with suppress(OSError, ValueError):
            self.link.send(self.link.client, received)
            self.link.client.shutdown(socket.SHUT_WR)
            upload.join()
        self.link.cut()
        upload.join()

    def _upload(self, server: socket.socket, sent: Iterable[bytes]) -> None:
        try:
            # A server may answer and close before it has read everything, and the client must still get that answer.
            with suppress(BrokenPipeError, ConnectionResetError):
                self.link.send(server, sent)
            # What follows a plain request is dropped, so it cannot ride on that request's check.
            for _ in self._client.rest():
                pass
            with suppress(OSError):
                server.shutdown(socket.SHUT_WR)
        except RefusedError as error:
            self._record(error.host)
            self.link.cut()
        except (OSError, ValueError):
            self.link.cut()

    def _fail(self, status: int, reason: str) -> None:
        self.link.send(self.link.client, [error_response(status, reason)])
        self.link.linger()


def _forwarded(head: Head, target: Target, proxy: HostProxy | None) -> Head:
    """The Host header comes from the checked URL, whatever the client wrote."""
    method, _, version = split_request(head)
    if proxy and method.upper() == "TRACE":
        raise ValueError("TRACE could echo the login of the host's proxy")
    authority = target.authority(default_port=80)
    fields = [field for field in head.closing().fields if field[0].lower() != "host"]
    origin, login = (f"http://{authority}", proxy.fields) if proxy else ("", ())
    return Head(f"{method} {origin}{target.path} {version}", (("Host", authority), *fields, *login))


# An HTTP proxy that enforces one sandbox's network policy. It has no port, and no thread while it is unused.

MOST_CONNECTIONS = 256
MOST_REFUSED_HOSTS = 200

_OWN_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def proxy_variables(port: int, *own_names: str) -> dict[str, str]:
    """Send programs to the proxy at `port` of the sandbox's loopback, except for the sandbox's own servers."""
    url = f"http://127.0.0.1:{port}"
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join((*_OWN_LOOPBACK, *own_names))}
    return variables | {name.upper(): value for name, value in variables.items()}


class EgressProxy:
    def __init__(
        self,
        policy: Network,
        *,
        rules_of: Callable[[Network], Rules] = Rules,
        resolve: Callable[[str], list[Address]] = resolve_name,
        idle_limit: float = 900.0,
    ) -> None:
        self._rules_of = rules_of
        self._rules = rules_of(policy)
        self._resolve = resolve
        self._idle_limit = idle_limit
        self._lock = threading.Lock()
        self._exchanges: set[Exchange] = set()
        self._refused: dict[str, None] = {}
        self._closed = False

    def serve(self, connection: socket.socket) -> None:
        """Take over an accepted connection, and return at once."""
        with self._lock:
            if not self._closed and len(self._exchanges) < MOST_CONNECTIONS:
                exchange = Exchange(Link(connection, self._idle_limit), self._rules, self._resolve, self._record)
                with suppress(RuntimeError):
                    threading.Thread(target=self._run, args=(exchange,), daemon=True).start()
                    self._exchanges.add(exchange)
                    return
        with connection, suppress(OSError):
            connection.setblocking(False)
            connection.send(error_response(503, "The lemans proxy takes no more connections"))

    def switch(self, policy: Network) -> None:
        """Enforce `policy` from now on, and cut the open connections that it would refuse."""
        rules = self._rules_of(policy)
        with self._lock:
            self._rules = rules
            for exchange in self._exchanges:
                exchange.switch(rules)

    def refused_hosts(self) -> list[str]:
        """In the order of their first refusal. The oldest give way, so that one phase cannot crowd out the next."""
        with self._lock:
            return list(self._refused)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for exchange in self._exchanges:
                exchange.link.cut()

    def _run(self, exchange: Exchange) -> None:
        with suppress(OSError):
            exchange.link.client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            exchange.run()
        finally:
            with self._lock:
                self._exchanges.discard(exchange)
            exchange.link.close()

    def _record(self, host: Host) -> None:
        with self._lock:
            self._refused[str(host)] = None
            if len(self._refused) > MOST_REFUSED_HOSTS:
                del self._refused[next(iter(self._refused))]
