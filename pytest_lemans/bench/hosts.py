"""The entries of an allowlist."""

import ipaddress
import re
from contextlib import suppress

from pytest_lemans.text import one_line

AddressRange = ipaddress.IPv4Network | ipaddress.IPv6Network

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?!(?:[0-9]+|0x[0-9a-f]*)\Z)[a-z0-9_-]{1,63}")
_LONGEST_NAME = 253
_WITH_EXTRAS = re.compile(r"(?:[a-z][a-z0-9+.-]*://)?(?:[^/@]*@)?(\[[^]]*\]|[^:/?#]+)(?::[0-9]*)?(?:[/?#].*)?")


def is_host_name(text: str) -> bool:
    """Lower case, without a final dot. A name that ends in a number would be taken for an address."""
    return len(text) <= _LONGEST_NAME and _NAME.fullmatch(text) is not None


def parse_host_entry(entry: str) -> str | AddressRange:
    """A name or `*.suffix` as DNS spells it, or a range. The ValueError gives the cause and the fix."""
    if (parsed := _parse(entry.lower())) is not None:
        return parsed
    raise ValueError(f'"{one_line(entry, 60)}" is not a host; {_fix(entry.lower())}')


def _parse(entry: str) -> str | AddressRange | None:
    with suppress(ValueError):
        return ipaddress.ip_network(re.sub(r"\A\[(.*)\]\Z", r"\1", entry), strict=False)
    with suppress(UnicodeError):
        name = (entry if entry.isascii() else entry.encode("idna").decode()).removesuffix(".")
        if is_host_name(name.removeprefix("*.")):
            return name
    return None


def _fix(entry: str) -> str:
    if entry == "*":
        return "to allow every host, write `mode: public`"
    if entry.startswith(".") and _parse(f"*{entry}"):
        return f'write "*{entry}" for every name below it'
    if re.search(r"[,\s]", entry):
        return "write each host as its own entry of a list"
    if re.fullmatch(r"[0-9.*/]+", entry):
        return "write an address such as 10.1.2.3, or a range such as 10.0.0.0/8"
    if (match := _WITH_EXTRAS.fullmatch(entry)) and _parse(match[1]):
        return f'write "{match[1].strip("[]")}", which allows every port and path'
    return 'write a name, "*.suffix", an address or a range such as 10.0.0.0/8'
