"""As much HTTP/1 as a proxy needs. Whatever two programs might read differently is a ValueError."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_lemans.sandboxes.egress.link import Reader
from pytest_lemans.sandboxes.egress.rules import Host, parse_host

HEAD_LIMIT = 65536
REQUEST_LINE = re.compile(r"([A-Za-z-]+) ([!-~\x80-\xff]+) (HTTP/1\.[01])")

_TEXT = r"[\t -~\x80-\xff]*"
_FIELD = re.compile(rf"([\w!#$%&'*+.^`|~-]+):({_TEXT})", re.ASCII)
_AUTHORITY = re.compile(r"(?:\[([^]]*:[^]]*)\]|([^:]+))(?::([0-9]{0,5}))?")
_URL = re.compile(r"http://(?:[^/?#]*@)?([^/?#]*)([^#]*).*", re.IGNORECASE)
_STATUS_LINE = re.compile(rf"HTTP/1\.[01] ([0-9]{{3}}){_TEXT}")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})(?:;[ -~]*)?\r\n")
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
    lines, left = [], HEAD_LIMIT
    while (line := reader.line(left)) not in (b"\r\n", b"\n"):
        left -= len(line)
        lines.append(line.decode("latin-1").removesuffix("\n").removesuffix("\r"))
    matches = [_FIELD.fullmatch(text) for text in lines[1:]]
    if not lines or not all(matches):
        raise ValueError("a header is malformed")
    return Head(lines[0], tuple((match[1], match[2].strip(" \t")) for match in matches if match))


def split_request(head: Head) -> tuple[str, str, str]:
    """The method, the target and the version."""
    if not (match := REQUEST_LINE.fullmatch(head.first_line)):
        raise ValueError("the request line is malformed")
    return match[1], match[2], match[3]


def status_of(head: Head) -> int:
    if not (match := _STATUS_LINE.fullmatch(head.first_line)):
        raise ValueError("the answer is not HTTP")
    return int(match[1])


def target_of(head: Head) -> Target:
    method, target, _ = split_request(head)
    if method == "CONNECT":
        return Target(*parse_authority(target, 443))
    if not (match := _URL.fullmatch(target)):
        raise ValueError("a proxy takes a full http:// URL, or CONNECT")
    return Target(*parse_authority(match[1], 80), match[2] if match[2].startswith("/") else f"/{match[2]}")


def parse_authority(text: str, default_port: int) -> tuple[Host, int]:
    match = _AUTHORITY.fullmatch(text)
    if not match or not 0 < (port := int(match[3] or default_port)) < 65536:
        raise ValueError("the host or port is malformed")
    return parse_host(match[1] or match[2]), port


def request_body(head: Head, reader: Reader) -> Iterator[bytes]:
    """This request's body, and not a byte of what follows it."""
    encodings, lengths = head.values("transfer-encoding"), head.values("content-length")
    if [encoding.lower() for encoding in encodings] == ["chunked"] and not lengths:
        return _chunks(reader)
    if encodings or len(lengths) > 1 or not all(re.fullmatch(r"[0-9]{1,18}", length) for length in lengths):
        raise ValueError("the body's length is unclear")
    return reader.exactly(int(lengths[0]) if lengths else 0)


def _chunks(reader: Reader) -> Iterator[bytes]:
    while match := _CHUNK_SIZE.fullmatch(reader.line(HEAD_LIMIT)):
        if not (size := int(match[1], 16)):
            # Trailers are dropped: a server may take them for headers.
            while reader.line(HEAD_LIMIT) != b"\r\n":
                pass
            yield b"0\r\n\r\n"
            return
        yield b"%x\r\n" % size
        yield from reader.exactly(size)
        if reader.line(2) != b"\r\n":
            break
        yield b"\r\n"
    raise ValueError("a chunk is malformed")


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
