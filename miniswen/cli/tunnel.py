"""The jail's only way out: an HTTP CONNECT proxy to named hosts."""

from __future__ import annotations

import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

_CONNECT = re.compile(rb"CONNECT ([\w.-]{1,253}):(\d{1,5}) HTTP/1\.[01]\r\n")
_LONGEST_HEAD = 16384
_MOST_TUNNELS = 128
_PATIENCE = 30


def serve_tunnels(listener: socket.socket, hosts: Sequence[str]) -> None:
    """In the background, until the process ends."""
    room = threading.Semaphore(_MOST_TUNNELS)

    def serve(client: socket.socket) -> None:
        with client, suppress(OSError):
            _tunnel(client, hosts)
        room.release()

    def accept() -> None:
        while room.acquire():
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _tunnel(client: socket.socket, hosts: Sequence[str]) -> None:
    client.settimeout(_PATIENCE)
    head = b""
    while b"\r\n\r\n" not in head:
        chunk = client.recv(_LONGEST_HEAD)
        if not chunk or len(head) > _LONGEST_HEAD:
            return
        head += chunk
    asked = _CONNECT.match(head)
    if not asked or asked[1].decode().lower() not in hosts or int(asked[2]) > 65535:
        client.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        return
    try:
        server = socket.create_connection((asked[1].decode(), int(asked[2])), _PATIENCE)
    except (OSError, UnicodeError):
        client.sendall(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
        return
    with server:
        client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        server.sendall(head.partition(b"\r\n\r\n")[2])
        client.settimeout(None)
        server.settimeout(None)
        upload = threading.Thread(target=_copy, args=(client, server), daemon=True)
        upload.start()
        _copy(server, client)
        upload.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while chunk := source.recv(65536):
            target.sendall(chunk)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
