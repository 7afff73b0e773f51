"""Which hosts and addresses a policy allows. Nothing here touches the network."""

import ipaddress
import re
import socket
from contextlib import suppress

from pytest_lemans.bench.hosts import AddressRange, is_host_name, parse_host_entry
from pytest_lemans.bench.task import Network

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

    def refusal(self, host: Host, address: Address | None = None) -> str | None:
        """Why `host` may not be reached, or None. Ask before resolving a name, and again with each `address`."""
        if self._mode == "none":
            return "this phase has no network"
        if self._mode == "allowlist" and not self._lists(host):
            return "it is not on this phase's allowlist"
        address = address if isinstance(host, str) else host
        if address is not None and not self._may_dial(host, unmapped(address)):
            return f"{address} is an address of the harness's own machine or link, and no allowlist entry names it"
        return None

    def allows_any_site_at(self, address: Address | None) -> bool:
        """Otherwise only a name is allowed, and the server behind it may serve other sites too."""
        return self._mode == "public" or (address is not None and self._lists(address))

    def _lists(self, host: Host) -> bool:
        if isinstance(host, str):
            return host in self._names or host.endswith(self._suffixes)
        return any(host in listed for listed in self._ranges)

    def _may_dial(self, host: Host, address: Address) -> bool:
        if host == "localhost" and host in self._names and address.is_loopback:
            return True
        if any(address in translated for translated in _TRANSLATED):
            address = ipaddress.IPv4Address(address.packed[-4:])
        # A wider range, such as 0.0.0.0/0, covers these addresses without naming them.
        return all(
            any(address in listed and listed.prefixlen >= guarded.prefixlen for listed in self._ranges)
            for guarded in _GUARDED
            if address in guarded
        )


def _unmapped_range(listed: AddressRange) -> AddressRange:
    if isinstance(listed, ipaddress.IPv6Network) and listed.subnet_of(_MAPPED):
        return ipaddress.IPv4Network((listed.network_address.packed[-4:], listed.prefixlen - _MAPPED.prefixlen))
    return listed
