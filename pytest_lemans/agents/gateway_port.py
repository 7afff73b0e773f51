"""A port on the sandbox's loopback that leads to the gateway, under any network policy."""

import socket
import threading
from contextlib import suppress

from pytest_lemans.sandboxes.protocol import Sandbox

_MOST_CONNECTIONS = 64
_CHUNK = 65536


class GatewayPort:
    def __init__(self, sandbox: Sandbox, gateway_socket: str) -> None:
        self._gateway_socket = gateway_socket
        self._lock = threading.Lock()
        self._pairs: set[tuple[socket.socket, socket.socket]] = set()
        self._closed = False
        self.number = sandbox.listen(self._serve)

    def close(self) -> None:
        """Cut every connection, and turn away new ones. The port itself lasts as long as the sandbox."""
        with self._lock:
            self._closed = True
            for pair in self._pairs:
                _cut(*pair)

    def _serve(self, inside: socket.socket) -> None:
        with self._lock, suppress(OSError, RuntimeError):
            if not self._closed and len(self._pairs) < _MOST_CONNECTIONS:
                pair = (inside, socket.socket(socket.AF_UNIX))
                threading.Thread(target=self._join, args=pair, daemon=True).start()
                self._pairs.add(pair)
                return
        inside.close()

    def _join(self, inside: socket.socket, gateway: socket.socket) -> None:
        with suppress(OSError, RuntimeError):
            inside.settimeout(None)
            gateway.connect(self._gateway_socket)
            requests = threading.Thread(target=_copy, args=(inside, gateway), daemon=True)
            requests.start()
            _copy(gateway, inside)
            with suppress(OSError):
                inside.shutdown(socket.SHUT_RD)
            requests.join()
        with self._lock:
            self._pairs.discard((inside, gateway))
            inside.close()
            gateway.close()


def _copy(source: socket.socket, target: socket.socket) -> None:
    try:
        while chunk := source.recv(_CHUNK):
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        _cut(source, target)


def _cut(*connections: socket.socket) -> None:
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
