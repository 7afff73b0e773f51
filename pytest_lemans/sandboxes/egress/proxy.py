"""An HTTP proxy that enforces one sandbox's network policy. It has no port, and no thread while it is unused."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from pytest_lemans.bench.task import Network
from pytest_lemans.sandboxes.egress.exchange import Exchange
from pytest_lemans.sandboxes.egress.link import Link
from pytest_lemans.sandboxes.egress.messages import error_response
from pytest_lemans.sandboxes.egress.rules import Address, Host, Rules
from pytest_lemans.sandboxes.egress.upstream import resolve_name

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
