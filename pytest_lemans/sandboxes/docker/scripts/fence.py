"""Sets the packet filter of the network namespace that it runs in. It needs only Python 3.8, and so speaks netlink.

Each argument is a range of IPv4 addresses, after `+` to allow it or `-` to refuse it. The first that fits decides.
Loopback is always allowed, and IPv6 never is. Name servers are, unless the last argument refuses every address.
A route would not do: a socket can name its interface.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
import sys

# The numbers are those of linux/netfilter/nf_tables.h. Attributes are numbered from 1, and given here in their order.
NETFILTER, TABLES, INET, IPV4 = 12, 10, 1, 2
BEGIN, END, NEW_TABLE, DELETE_TABLE, NEW_CHAIN, NEW_RULE = 16, 17, 0, 2, 3, 6
REQUEST, ACKNOWLEDGE, CREATE, APPEND, NESTED = 1, 4, 0x400, 0x800, 0x8000
EQUAL, UNEQUAL, AT_MOST, AT_LEAST = 0, 1, 3, 5
INTERFACE, FAMILY, PROTOCOL = 5, 15, 16
OUTPUT_HOOK, NETWORK_HEADER, TRANSPORT_HEADER = 3, 1, 2
NAME = "lemans"


def attributes(*values: int | str | bytes | list[bytes] | None) -> bytes:
    return b"".join(attribute(kind, value) for kind, value in enumerate(values, 1) if value is not None)


def attribute(kind: int, value: int | str | bytes | list[bytes]) -> bytes:
    if isinstance(value, list):
        kind, value = kind | NESTED, b"".join(value)
    elif isinstance(value, str):
        value = value.encode() + b"\0"
    elif isinstance(value, int):
        value = struct.pack("!I", value)
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def expression(name: str, *values: int | list[bytes]) -> bytes:
    return attribute(1, [attributes(name, [attributes(*values)])])


def compare(how: int, value: bytes) -> bytes:
    return expression("cmp", 1, how, [attributes(value)])


def rules(ranges: list[str]) -> list[list[bytes]]:
    accept = expression("immediate", 0, [attributes(None, [attributes(1)])])
    # With "port unreachable", so that a connection fails at once.
    reject = attribute(1, [attributes("reject", [attributes(2, b"\1")])])
    port_53 = [expression("payload", 1, TRANSPORT_HEADER, 2, 2), compare(EQUAL, struct.pack("!H", 53))]
    found = [
        [expression("meta", 1, INTERFACE), compare(EQUAL, struct.pack("I", socket.if_nametoindex("lo"))), accept],
        [expression("meta", 1, FAMILY), compare(UNEQUAL, bytes([IPV4])), reject],
    ]
    for protocol in (socket.IPPROTO_UDP, socket.IPPROTO_TCP) if ranges[-1:] != ["-0.0.0.0/0"] else ():
        found.append([expression("meta", 1, PROTOCOL), compare(EQUAL, bytes([protocol])), *port_53, accept])
    for entry in ranges:
        addresses = ipaddress.IPv4Network(entry[1:])
        within = [compare(AT_LEAST, addresses[0].packed), compare(AT_MOST, addresses[-1].packed)]
        found.append([expression("payload", 1, NETWORK_HEADER, 16, 4), *within, accept if entry[0] == "+" else reject])
    return found


def message(kind: int, flags: int, family: int, resource: int, body: bytes = b"") -> bytes:
    header = struct.pack("IHHII", 20 + len(body), kind, REQUEST | flags, 0, 0)
    return header + struct.pack("!BBH", family, 0, resource) + body


def main(ranges: list[str]) -> None:
    table = attributes(NAME)
    # One batch takes effect at once, and replaces an earlier filter whole.
    changes = [(NEW_TABLE, CREATE, table), (DELETE_TABLE, 0, table), (NEW_TABLE, CREATE, table)]
    hook = [attributes(OUTPUT_HOOK, 0)]
    changes.append((NEW_CHAIN, CREATE, attributes(NAME, None, NAME, hook, None, None, "filter")))
    changes += [(NEW_RULE, CREATE | APPEND, attributes(NAME, NAME, None, rule)) for rule in rules(ranges)]
    changes[-1] = (NEW_RULE, CREATE | APPEND | ACKNOWLEDGE, changes[-1][2])
    batch = b"".join(message(TABLES << 8 | kind, flags, INET, 0, body) for kind, flags, body in changes)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETFILTER) as kernel:
        kernel.settimeout(30)
        kernel.send(message(BEGIN, 0, 0, TABLES) + batch + message(END, 0, 0, TABLES))
        # Any error comes before the last rule's acknowledgement.
        (error,) = struct.unpack_from("i", kernel.recv(65536), 16)
    if error:
        sys.exit(f"the kernel takes no nftables rules: {os.strerror(-error)}")


if __name__ == "__main__":
    main(sys.argv[1:])
