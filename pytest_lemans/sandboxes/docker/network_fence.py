"""Keeps the proxy away from other sandboxes. It dials from the host, which the shared network does not hold back."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_lemans.bench.task import Network
from pytest_lemans.sandboxes.egress.rules import Address, Host, Rules, unmapped

Pools = Sequence[Mapping[str, Any]]
"""The address pools of a network, as the engine lists them."""


class FencedRules(Rules):
    def __init__(self, policy: Network, pools: Pools) -> None:
        super().__init__(policy)
        self._subnets = [ipaddress.ip_network(pool["Subnet"]) for pool in pools]
        self._gateways = {
            ipaddress.ip_address(pool.get("Gateway") or subnet[1])
            for pool, subnet in zip(pools, self._subnets, strict=True)
        }

    def refusal(self, host: Host, address: Address | None = None) -> str | None:
        dialled = address if isinstance(host, str) else host
        if dialled is not None and self._is_neighbour(unmapped(dialled)):
            return f"{dialled} is a sandbox's address"
        return super().refusal(host, address)

    def _is_neighbour(self, address: Address) -> bool:
        return address not in self._gateways and any(address in subnet for subnet in self._subnets)
