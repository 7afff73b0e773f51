"""Keeps the proxy away from other sandboxes. It dials from the host, which the shared network does not hold back."""

import ipaddress
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.egress.rules import Address, Host, Rules, unmapped

Pools = Sequence[Mapping[str, Any]]
"""The address pools of a network, as the engine lists them."""


class FencedRules(Rules):
    def __init__(self, policy: Network, pools: Callable[[], Pools]) -> None:
        """`pools` is asked for each private address, since on Podman every new sandbox brings a network."""
        super().__init__(policy)
        self._pools = pools
        self._known = pools()

    def refusal(self, host: Host, address: Address | None = None) -> str | None:
        dialled = address if isinstance(host, str) else host
        try:
            if dialled is not None and self._is_neighbour(unmapped(dialled)):
                return f"{dialled} is a sandbox's address"
        except SandboxError:
            return f"the engine does not say whether {dialled} is a sandbox's address"
        return super().refusal(host, address)

    def _is_neighbour(self, address: Address) -> bool:
        for pool in self._known if address.is_global else self._pools():
            subnet = ipaddress.ip_network(pool["Subnet"])
            if address in subnet and address != ipaddress.ip_address(pool.get("Gateway") or subnet[1]):
                return True
        return False
