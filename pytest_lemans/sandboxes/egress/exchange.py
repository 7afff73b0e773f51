"""Serves one connection from a sandbox: a single plain request, or a tunnel."""

import itertools
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from pytest_lemans.sandboxes.egress.link import Link, Reader
from pytest_lemans.sandboxes.egress.messages import (
    Head,
    Target,
    closing_response,
    error_response,
    read_head,
    request_body,
    split_request,
    status_of,
    target_of,
)
from pytest_lemans.sandboxes.egress.rules import Address, Host, Rules
from pytest_lemans.sandboxes.egress.screening import screened
from pytest_lemans.sandboxes.egress.upstream import HostProxy, dial, host_proxy_for, resolve_name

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
        proxy = host_proxy_for(target)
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
