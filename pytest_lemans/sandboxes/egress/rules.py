"""What a sandbox's connection asks for, and whether its policy allows that."""

import ipaddress
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.bench.task import Network
from pytest_lemans.bench.values import AddressRange, is_host_name, parse_host_entry

# Which hosts and addresses a policy allows. Nothing here touches the network.

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Host = str | Address

_MAPPED = ipaddress.IPv6Network("::ffff:0:0/96")
# Addresses that a gateway or an old kernel turns into the IPv4 address in their last four bytes.
_TRANSLATED = tuple(map(ipaddress.IPv6Network, ("64:ff9b::/96", "::ffff:0:0:0/96")))
_GUARDED = tuple(
    map(
        ipaddress.ip_network,
        (
            *("127.0.0.0/8", "0.0.0.0/8", "::/96"),
            *("169.254.0.0/16", "fe80::/10"),
            # Clouds' metadata services that are not link-local.
            *("fd00:ec2::/32", "100.100.100.200/32"),
        ),
    )
)
_PRIVATE = tuple(
    map(ipaddress.ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"))
)


def own_addresses() -> set[Address]:
    """Those of this machine's interfaces, which may be public ones. Only Linux tells."""
    found = []
    with suppress(OSError):
        found += re.findall(r"([\d.]+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
        found += map(bytes.fromhex, re.findall(r"(?m)^\w{32}", Path("/proc/net/if_inet6").read_text()))
    return set(map(ipaddress.ip_address, found))


def parse_host(text: str) -> Host:
    """One spelling for each host, so that what is checked is what is dialled. Raises ValueError."""
    if not text.isascii():
        raise ValueError("the host is not ASCII")
    if ":" in text:
        return unmapped(ipaddress.IPv6Address(text.partition("%")[0]))
    name = text.lower().removesuffix(".")
    if is_host_name(name):
        return name
    if re.fullmatch(r"[0-9a-fx.]+", name):
        # As the C library reads them: 127.1, 0x7f000001, 0177.0.0.1.
        with suppress(OSError):
            return ipaddress.IPv4Address(socket.inet_aton(name))
    raise ValueError("the host is neither a name nor an address")


def unmapped(address: Address) -> Address:
    return address.ipv4_mapped or address if isinstance(address, ipaddress.IPv6Address) else address


class Rules:
    def __init__(self, policy: Network) -> None:
        self._mode = policy.mode
        entries = [parse_host_entry(entry) for entry in policy.hosts]
        self._names = {entry for entry in entries if isinstance(entry, str)}
        self._suffixes = tuple(name[1:] for name in self._names if name.startswith("*."))
        self._ranges = [_unmapped_range(entry) for entry in entries if not isinstance(entry, str)]
        self._private = [*_PRIVATE, *map(ipaddress.ip_network, own_addresses())] if policy.mode == "public" else []
        self._users = None if policy.vouched is None else Rules(Network("public", policy.vouched))

    def refusal(self, host: Host, address: Address | None = None) -> str | None:
        """Why `host` may not be reached, or None. Ask before resolving a name, and again with each `address`."""
        if self._mode == "none":
            return "this phase has no network"
        if self._mode == "allowlist" and not self._lists(host):
            return "it is not on this phase's allowlist"
        if self._users and self._users.refusal(host, address):
            return "it is private, and a fetched bench reaches only those that --lemans-private-host names"
        address = address if isinstance(host, str) else host
        if address is not None and not self._may_dial(host, unmapped(address)):
            return f"{address} is an address of the harness's own machine or link, and no entry of `hosts` names it"
        if (
            address is not None
            and self._is_private(address)
            and not (self._lists(host) or self._lists(unmapped(address)))
        ):
            return f"{address} is a private address or the harness's own, and `hosts` does not list it"
        return None

    def packet_filter(self, resolve: Callable[[str], list[Address]], *also_private: AddressRange) -> list[str]:
        """`public` for what passes no proxy: IPv4 ranges after `+` or `-`. The first that fits decides."""
        listed = list(self._ranges)
        named: list[AddressRange] = []
        for name in sorted(name for name in self._names if not name.startswith("*.")):
            with suppress(OSError):
                named += map(ipaddress.ip_network, resolve(name))
        ranges = []
        for guarded in _GUARDED:
            ranges += [("+", each) for each in listed if each[0] in guarded and each.prefixlen >= guarded.prefixlen]
            ranges.append(("-", guarded))
        ranges += [("+", each) for each in (*listed, *named)]
        ranges += [("-", each) for each in sorted({*self._private, *also_private}, key=str)]
        return [f"{sign}{each}" for sign, each in ranges if each.version == 4]

    def allows_any_site_at(self, address: Address | None) -> bool:
        """Otherwise only a name is allowed, and the server behind it may serve other sites too."""
        return self._mode == "public" or (address is not None and self._lists(address))

    def _lists(self, host: Host) -> bool:
        if isinstance(host, str):
            return host in self._names or host.endswith(self._suffixes)
        return any(host in listed for listed in self._ranges)

    def _is_private(self, address: Address) -> bool:
        return any(_dialled(unmapped(address)) in private for private in self._private)

    def _may_dial(self, host: Host, address: Address) -> bool:
        if host == "localhost" and host in self._names and address.is_loopback:
            return True
        address = _dialled(address)
        # A wider range, such as 0.0.0.0/0, covers these addresses without naming them.
        return all(
            any(address in listed and listed.prefixlen >= guarded.prefixlen for listed in self._ranges)
            for guarded in _GUARDED
            if address in guarded
        )


def _dialled(address: Address) -> Address:
    return ipaddress.IPv4Address(address.packed[-4:]) if any(address in each for each in _TRANSLATED) else address


def _unmapped_range(listed: AddressRange) -> AddressRange:
    if isinstance(listed, ipaddress.IPv6Network) and listed.subnet_of(_MAPPED):
        return ipaddress.IPv4Network((listed.network_address.packed[-4:], listed.prefixlen - _MAPPED.prefixlen))
    return listed


# Where no proxy is asked, only a program's own complaint names the host that it could not reach.

_BEFORE_A_HOST = (
    "Could not resolve host: ",  # curl, git
    "unable to resolve host address ['‘]",  # wget
    "Failed to resolve '",  # urllib3
    r"ConnectionPool\(host='",  # urllib3
    "Temporary failure resolving '",  # apt
    "getaddrinfo (?:ENOTFOUND|EAI_AGAIN) ",  # Node
    "Failed to open TCP connection to ",  # Ruby
    "Could not reach host ",  # Bundler
    "dial tcp: lookup ",  # Go
    "UnknownHostException: ",  # Java
)
_COMPLAINT = re.compile(rf"(?:{'|'.join(_BEFORE_A_HOST)})([\w-]{{1,63}}(?:\.[\w-]{{1,63}}){{0,10}})", re.ASCII)
# pip names its index only when that is not the usual one.
_PIP_COMPLAINT = re.compile(r"Failed to establish a new connection: .{0,100}: /simple/")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0")


def unreached_hosts(output: str, network: Network) -> list[str]:
    """Without those that `network` allows."""
    named = _COMPLAINT.findall(output)
    if _PIP_COMPLAINT.search(output) and "Looking in indexes" not in output:
        named += ["pypi.org", "files.pythonhosted.org"]
    refused = []
    for host in dict.fromkeys(named):
        with suppress(ValueError):
            if not _LOOPBACK.fullmatch(host) and Rules(network).refusal(parse_host(host)):
                refused.append(host)
    return refused


# The sockets of one proxied connection, and bounded reading from them.

_CHUNK = 65536
_LINGER = 2.0


class Link:
    """Any thread may cut it. Only the thread that serves it closes it."""

    def __init__(self, client: socket.socket, idle_limit: float) -> None:
        self.client = client
        self._sockets = [client]
        self._idle_limit = idle_limit
        self._last_traffic = time.monotonic()
        self._lock = threading.Lock()
        self._is_cut = False

    def new_socket(self, family: int) -> socket.socket:
        with self._lock:
            if self._is_cut:
                raise ConnectionAbortedError("the connection was cut")
            self._sockets.append(socket.socket(family))
            return self._sockets[-1]

    def receive(self, source: socket.socket, deadline: float | None) -> bytes:
        """One direction may be silent for as long as the other is busy."""
        while (left := (deadline or self._last_traffic + self._idle_limit) - time.monotonic()) > 0:
            source.settimeout(left if deadline else self._idle_limit)
            with suppress(TimeoutError):
                data = source.recv(_CHUNK)
                self._last_traffic = time.monotonic()
                return data
        raise TimeoutError("the connection was idle for too long")

    def send(self, target: socket.socket, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            if self._is_cut:
                raise ConnectionAbortedError("the connection was cut")
            target.settimeout(self._idle_limit)
            target.sendall(chunk)

    def linger(self) -> None:
        """Closing with unread input resets the connection, and the client would lose its answer."""
        self.client.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _LINGER
        while self.receive(self.client, deadline):
            pass

    def cut(self) -> None:
        with self._lock:
            self._is_cut = True
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()


class Reader:
    """Raises ValueError for input that is too long, and OSError for input that ends early."""

    def __init__(self, link: Link, source: socket.socket) -> None:
        self.source = source
        self.deadline: float | None = None
        self._link = link
        self._buffer = b""

    def peek(self) -> bytes:
        """What comes next, which is empty only at the end."""
        self._buffer = self._buffer or self._link.receive(self.source, self.deadline)
        return self._buffer

    def line(self, limit: int) -> bytes:
        parts = []
        while True:
            parts.append(self.take(self.peek().find(b"\n") + 1 or _CHUNK))
            limit -= len(parts[-1])
            if limit < 0:
                raise ValueError("the headers are too long")
            if parts[-1].endswith(b"\n"):
                return b"".join(parts)

    def exactly(self, size: int) -> Iterator[bytes]:
        while size:
            chunk = self.take(size)
            size -= len(chunk)
            yield chunk

    def rest(self) -> Iterator[bytes]:
        while self.peek():
            yield self.take(_CHUNK)

    def put_back(self, data: bytes) -> None:
        self._buffer = data + self._buffer

    def take(self, most: int) -> bytes:
        if not self.peek():
            raise ConnectionAbortedError("the connection ended early")
        taken, self._buffer = self._buffer[:most], self._buffer[most:]
        return taken


# As much HTTP/1 as a proxy needs. Whatever two programs might read differently is a ValueError.

_HEAD_LIMIT = 65536
_REQUEST_LINE = re.compile(r"([A-Za-z-]+) ([!-~\x80-\xff]+) (HTTP/1\.[01])")

_TEXT = r"[\t -~\x80-\xff]*"
_FIELD = re.compile(rf"([\w!#$%&'*+.^`|~-]+):({_TEXT})", re.ASCII)
_AUTHORITY = re.compile(r"(?:\[([^]]*:[^]]*)\]|([^:]+))(?::([0-9]{0,5}))?")
_URL = re.compile(r"http://(?:[^/?#]*@)?([^/?#]*)([^#]*).*", re.IGNORECASE)
_STATUS_LINE = re.compile(rf"HTTP/1\.[01] ([0-9]{{3}}){_TEXT}")
_FRAMING_FIELDS = ("content-length", "transfer-encoding")
_HOP_FIELDS = ("connection", "keep-alive", "proxy-connection", "proxy-authorization", "upgrade")


@dataclass(frozen=True)
class Head:
    first_line: str
    fields: tuple[tuple[str, str], ...]

    def values(self, name: str) -> list[str]:
        return [value for field, value in self.fields if field.lower() == name]

    def encode(self) -> bytes:
        lines = [self.first_line, *(f"{name}: {value}" for name, value in self.fields), "", ""]
        return "\r\n".join(lines).encode("latin-1")

    def closing(self) -> "Head":
        """The same message as the last of its connection."""
        kept = [field for field in self.fields if field[0].lower() not in _HOP_FIELDS]
        return Head(self.first_line, (*kept, ("Connection", "close")))


@dataclass(frozen=True)
class Target:
    host: Host
    port: int
    path: str | None = None
    """None for a tunnel."""

    def authority(self, default_port: int | None = None) -> str:
        host = f"[{self.host}]" if ":" in str(self.host) else str(self.host)
        return host if self.port == default_port else f"{host}:{self.port}"


def read_head(reader: Reader) -> Head:
    lines, left = [], _HEAD_LIMIT
    while (line := reader.line(left)) not in (b"\r\n", b"\n"):
        left -= len(line)
        lines.append(line.decode("latin-1").removesuffix("\n").removesuffix("\r"))
    matches = [_FIELD.fullmatch(text) for text in lines[1:]]
    if not lines or not all(matches):
        raise ValueError("a header is malformed")
    return Head(lines[0], tuple((match[1], match[2].strip(" \t")) for match in matches if match))


def split_request(head: Head) -> tuple[str, str, str]:
    """The method, the target and the version."""
    if not (match := _REQUEST_LINE.fullmatch(head.first_line)):
        raise ValueError("the request line is malformed")
    return match[1], match[2], match[3]


def status_of(head: Head) -> int:
    if not (match := _STATUS_LINE.fullmatch(head.first_line)):
        raise ValueError("the answer is not HTTP")
    return int(match[1])


def target_of(head: Head) -> Target:
    method, target, _ = split_request(head)
    if method == "CONNECT":
        return Target(*_parse_authority(target, 443))
    if not (match := _URL.fullmatch(target)):
        raise ValueError("a proxy takes a full http:// URL, or CONNECT")
    return Target(*_parse_authority(match[1], 80), match[2] if match[2].startswith("/") else f"/{match[2]}")


def _parse_authority(text: str, default_port: int) -> tuple[Host, int]:
    match = _AUTHORITY.fullmatch(text)
    if not match or not 0 < (port := int(match[3] or default_port)) < 65536:
        raise ValueError("the host or port is malformed")
    return parse_host(match[1] or match[2]), port


def request_body(head: Head, reader: Reader) -> Iterator[bytes]:
    """This request's body, and not a byte of what follows it."""
    framing = tuple(field for field in head.fields if field[0].lower() in _FRAMING_FIELDS)
    if not framing:
        return iter(())
    # Slow to import, and most connections are tunnels.
    import h11

    # h11 would accept a length beside `chunked`, and a length that is repeated.
    if len(framing) > 1 or "," in framing[0][1]:
        raise ValueError("the body's length is unclear")
    # It sees only the framing, since it refuses heads that clients do send: without Host, or with UTF-8 in the URL.
    parser = h11.Connection(h11.SERVER, _HEAD_LIMIT)
    parser.receive_data(Head("POST / HTTP/1.0", framing).encode())
    chunked = bool(head.values("transfer-encoding"))

    def event() -> object:
        try:
            while (found := parser.next_event()) is h11.NEED_DATA:
                parser.receive_data(reader.take(_CHUNK))
        except h11.RemoteProtocolError:
            raise ValueError("the body's length is unclear") from None
        return found

    def body() -> Iterator[bytes]:
        while isinstance(piece := event(), h11.Data):
            yield b"%x\r\n%b\r\n" % (len(piece.data), piece.data) if chunked else bytes(piece.data)
        reader.put_back(parser.trailing_data[0])
        if chunked:
            # Trailers are dropped: a server may take them for headers.
            yield b"0\r\n\r\n"

    # The head's own event comes now, so that a bad one is refused before anything is dialled.
    event()
    return body()


def closing_response(reader: Reader) -> Iterator[bytes]:
    """The server's answer, changed to tell the client not to reuse the connection."""
    while status_of(head := read_head(reader)) < 200:
        yield head.encode()
    yield head.closing().encode()
    yield from reader.rest()


def error_response(status: int, reason: str) -> bytes:
    """The reason is in the status line too, which is all that clients show of a failed CONNECT."""
    reason = re.sub(r"[^ -~]", "?", reason)
    fields = (("Content-Type", "text/plain"), ("Content-Length", str(len(reason) + 1)))
    return Head(f"HTTP/1.1 {status} {reason}", fields).closing().encode() + f"{reason}\n".encode()


# Finds the site that a client asks for inside a tunnel, since one server may front for many sites.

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
    elif port in _WEB_PORTS or _REQUEST_LINE.match(start.decode("latin-1")):
        yield from _requests(client, admit)
    yield from client.rest()


def _requests(client: Reader, admit: Callable[[Host], None]) -> Iterator[bytes]:
    while client.peek():
        head = read_head(client)
        if not split_request(head)[1].startswith(("/", "*")):
            admit(target_of(head).host)
        for value in head.values("host"):
            admit(_parse_authority(value, 80)[0])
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
