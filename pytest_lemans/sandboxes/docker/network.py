"""The network policy of one container, switched while it runs.

Under `public` it is on the shared network, or on Podman on its own, and otherwise on none at all. A packet filter
keeps it from private addresses. Listed hosts add a proxy on the host, which the container reaches through a relay on
its own loopback.
"""

import contextlib
import ipaddress
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from docker import APIClient
from docker.errors import APIError

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.docker.bridges import (
    SHARED_NETWORK,
    create_own_network,
    name_servers,
    remove_network,
    sandbox_pools,
    shared_network,
)
from pytest_lemans.sandboxes.docker.engine import connect, engine_errors, is_podman
from pytest_lemans.sandboxes.docker.sidecar import Sidecar, on_python, set_filter
from pytest_lemans.sandboxes.egress.proxy import EgressProxy, proxy_variables, resolve_name
from pytest_lemans.sandboxes.egress.rules import Address, Host, Rules, unmapped
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.sandboxes.relay import Serve

T = TypeVar("T")

# Keeps the proxy away from other sandboxes. It dials from the host, which the shared network does not hold back.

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


# One container's network.

_NO_NETWORK = "none"
_REPLACE_RESOLVER = 'text=$(</etc/resolv.conf) && echo "${text/nameserver 127.0.0.11/$1}" >/etc/resolv.conf'


def check_network(spec: SandboxSpec) -> None:
    """Raise `ConfigError` if the engine cannot keep the sandboxes of `spec` apart."""
    if "public" in _modes(spec) and not is_podman(connect()):
        shared_network(connect())


def _modes(spec: SandboxSpec) -> set[str]:
    return {policy.mode for policy in (spec.environment.network, *spec.policies)}


def _joined(container: Mapping[str, Any]) -> set[str]:
    return set(container["NetworkSettings"]["Networks"] or ())


@dataclass(frozen=True)
class Peers:
    """The containers that one reaches under every policy."""

    networks: Mapping[str, ipaddress.IPv4Network] = field(default_factory=dict)
    """The private ones that it stays on."""
    names: tuple[str, ...] = ()


class ContainerNetwork:
    """`close` may come from another thread."""

    def __init__(
        self, api: APIClient, spec: SandboxSpec, labels: Mapping[str, str], peers: Peers | None = None
    ) -> None:
        self._peers = peers or Peers()
        self._api = api
        self._spec = spec
        self._labels = labels
        self._container = ""
        self._lock = threading.RLock()
        self._closed = False
        self._sidecar: Sidecar | None = None
        self._proxy: EgressProxy | None = None
        self._variables: dict[str, str] = {}
        self._filtered_for: Network | None = None
        needs_own = "public" in _modes(spec) and is_podman(api)
        self._own = f"lemans-net-{secrets.token_hex(6)}" if needs_own else None

    def host_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"network_mode": _NO_NETWORK, **self._rights()}
        if self._own:
            # Podman lets a container that began on no network join none.
            create_own_network(self._api, self._own, self._labels)
            config["network_mode"] = self._own
        elif self._spec.environment.network.mode == "public":
            shared_network(self._api)
            config["network_mode"] = SHARED_NETWORK
        if self._peers.networks and self._spec.environment.network.mode != "public":
            config["network_mode"] = next(iter(self._peers.networks))
        has_resolver = self._peers.networks or "public" in _modes(self._spec)
        if has_resolver and (servers := name_servers(self._api, self._spec, self._labels)):
            config["dns"] = servers
        return config

    def guest_config(self) -> dict[str, Any]:
        """For another container, which is then under this policy too."""
        return {"network_mode": f"container:{self._container}", **self._rights()}

    def attach(self, container_id: str) -> None:
        """Take over a container that was started with `host_config`."""
        self._container = container_id
        if self._own and self._spec.environment.network.mode != "public":
            with engine_errors("leaving the network"):
                self._connect_only(public=False)
        self._filter(self._spec.environment.network)
        # Started now, so that a service from `setup` has variables that still work under the allowlist.
        if any(policy.hosts for policy in (self._spec.environment.network, *self._spec.policies)):
            self._start_proxy(self._spec.environment.network)

    def switch(self, policy: Network) -> None:
        with self._lock:
            self._require_open()
            self._filter(policy)
            with engine_errors(f"switching the network to {policy.mode}"):
                self._connect_only(public=policy.mode == "public")
            if self._proxy:
                self._proxy.switch(policy)
            elif policy.hosts:
                self._start_proxy(policy)
            if self._sidecar:
                self._sidecar.relay.check()

    def variables(self) -> dict[str, str]:
        return dict(self._variables)

    def refused_hosts(self) -> list[str]:
        return self._proxy.refused_hosts() if self._proxy else []

    def listen(self, serve: Serve) -> int:
        with self._lock:
            self._require_open()
            if not self._sidecar:
                self._sidecar = self._beside(
                    "the network relay", lambda image: Sidecar(self._api, image, self._container, self._labels)
                )
            if self._closed:
                self._sidecar.close()
            return self._sidecar.relay.listen(serve)

    def close(self) -> None:
        """It never raises, and does not wait for a call in progress: that one cleans up what it starts."""
        self._closed = True
        if self._proxy:
            self._proxy.close()
        if self._sidecar:
            self._sidecar.close()

    def remove(self) -> None:
        """Once the container has gone."""
        if self._own:
            remove_network(self._api, self._own)

    def _require_open(self) -> None:
        if self._closed:
            raise SandboxError("the sandbox has been stopped")

    def _rights(self) -> dict[str, Any]:
        """Raw frames pass no packet filter. The setup is the task's own, and may send them."""
        is_filtered = self._peers.networks or any(policy.mode == "public" for policy in self._spec.policies)
        return {"cap_drop": ["NET_RAW"]} if is_filtered else {}

    def _beside(self, what: str, start: Callable[[str], T]) -> T:
        return on_python(self._api, self._container, self._spec, what, start)

    def _filter(self, policy: Network) -> None:
        """The filter belongs to the container's namespace, so it outlasts the interfaces."""
        is_public = policy.mode == "public"
        policy = policy if is_public else Network("none")
        if not (is_public or self._peers.networks) or policy == self._filtered_for:
            return
        ranges = [entry for subnet in self._peers.networks.values() for entry in (f"-{subnet[1]}/32", f"+{subnet}")]
        if is_public:
            if not self._own:
                shared_network(self._api)
            pools = (ipaddress.ip_network(pool["Subnet"]) for pool in sandbox_pools(self._api))
            ranges += Rules(policy).packet_filter(resolve_name, *pools)
        else:
            ranges.append("-0.0.0.0/0")
        self._beside(
            f"the packet filter that {'`public`' if is_public else 'Compose'} needs",
            lambda image: set_filter(self._api, image, self._container, self._labels, ranges),
        )
        self._filtered_for = policy

    def _start_proxy(self, policy: Network) -> None:
        proxy = EgressProxy(policy, rules_of=lambda each: FencedRules(each, lambda: sandbox_pools(self._api)))
        with engine_errors("starting the proxy"):
            own_name = self._inspect()["Config"]["Hostname"]
        self._variables = proxy_variables(self.listen(proxy.serve), own_name, *self._peers.names)
        self._proxy = proxy

    def _connect_only(self, *, public: bool) -> None:
        wanted = {self._own or SHARED_NETWORK} if public else set()
        container = self._inspect()
        joined = _joined(container) - self._peers.networks.keys()
        if not public:
            joined.discard(_NO_NETWORK)
        if joined == wanted:
            return
        # Peers are found through the engine's resolver.
        if not public and not self._peers.networks and (servers := container["HostConfig"].get("Dns")):
            self._ask_directly(servers)
        # The engine counts "none" as a network, which a container must leave before it joins another.
        for name in joined - wanted:
            self._api.disconnect_container_from_network(self._container, name)
        if wanted - joined:
            self._api.connect_container_to_network(self._container, self._own or shared_network(self._api)["Id"])
        if (found := _joined(self._inspect()) - {_NO_NETWORK, *self._peers.networks}) != wanted:
            raise SandboxError(f"the network switch did not hold: the sandbox is on {', '.join(found) or 'no network'}")

    def _ask_directly(self, servers: list[str]) -> None:
        """Make look-ups fail at once: without a route, an old engine's resolver keeps them waiting for 20 s.

        The policy holds without this, so nothing waits for the command, which the sandbox could make hang.
        """
        lines = "\n".join(f"nameserver {server}" for server in servers)
        command = ["bash", "-c", _REPLACE_RESOLVER, "bash", lines]
        with contextlib.suppress(APIError):
            created = self._api.exec_create(self._container, command, user="0", workdir="/")
            self._api.exec_start(created["Id"], detach=True)

    def _inspect(self) -> Mapping[str, Any]:
        container: Mapping[str, Any] = self._api.inspect_container(self._container)
        if not container["State"]["Running"]:
            raise SandboxError("the sandbox is no longer running")
        return container
