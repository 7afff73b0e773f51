"""Finds the site that a client asks for inside a tunnel, since one server may front for many sites."""

from collections.abc import Callable, Iterator

from pytest_lemans.sandboxes.egress.link import Reader
from pytest_lemans.sandboxes.egress.messages import (
    REQUEST_LINE,
    parse_authority,
    read_head,
    request_body,
    split_request,
    target_of,
)
from pytest_lemans.sandboxes.egress.rules import Host, parse_host

_HANDSHAKE = 22
_CLIENT_HELLO = 1
_SERVER_NAME = b"\0\0"
_HELLO_LIMIT = 65536
_BEFORE_SESSION_ID = 38
_WEB_PORTS = (80, 443)


def screened(client: Reader, port: int, admit: Callable[[Host], None]) -> Iterator[bytes]:
    """What the client sends. Each site that it names goes to `admit` first, which raises to refuse it."""
    start = client.peek()
    if start and start[0] == _HANDSHAKE:
        records, hello = _read_hello(client)
        for name in _server_names(hello):
            admit(parse_host(name.decode("latin-1")))
        yield records
    elif port in _WEB_PORTS or REQUEST_LINE.match(start.decode("latin-1")):
        yield from _requests(client, admit)
    yield from client.rest()


def _requests(client: Reader, admit: Callable[[Host], None]) -> Iterator[bytes]:
    while client.peek():
        head = read_head(client)
        if not split_request(head)[1].startswith(("/", "*")):
            admit(target_of(head).host)
        for value in head.values("host"):
            admit(parse_authority(value, 80)[0])
        body = request_body(head, client)
        yield head.encode()
        yield from body


def _read_hello(client: Reader) -> tuple[bytes, bytes]:
    """The records as they came, and the ClientHello that may be spread over them."""
    records = hello = b""
    while len(hello) < 4 or len(hello) < 4 + int.from_bytes(hello[1:4]):
        header = b"".join(client.exactly(5))
        if header[0] != _HANDSHAKE or len(records) > _HELLO_LIMIT:
            raise ValueError("the TLS handshake is malformed")
        fragment = b"".join(client.exactly(int.from_bytes(header[3:])))
        records += header + fragment
        hello += fragment
    if hello[0] != _CLIENT_HELLO:
        raise ValueError("the TLS handshake is malformed")
    return records, hello


def _server_names(hello: bytes) -> Iterator[bytes]:
    rest = hello[_BEFORE_SESSION_ID:]
    # The session id, the cipher suites and the compression methods.
    for width in (1, 2, 1):
        _, rest = _vector(rest, width)
    extensions, _ = _vector(rest, 2)
    while extensions:
        kind = extensions[:2]
        content, extensions = _vector(extensions[2:], 2)
        names = _vector(content, 2)[0] if kind == _SERVER_NAME else b""
        while names:
            name, names = _vector(names[1:], 2)
            yield name


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a field that starts with its length in `width` bytes."""
    end = width + int.from_bytes(data[:width])
    return data[width:end], data[end:]
