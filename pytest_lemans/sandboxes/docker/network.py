"""The network policy of one container, switched while it runs.

Under `public` it is on the shared network, or on Podman on its own, and otherwise on none at all. An allowlist adds a
proxy on the host, which the container reaches through a relay on its own loopback.
"""

import contextlib
import secrets
import threading
from collections.abc import Mapping
from typing import Any

from docker import APIClient
from docker.errors import APIError

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.docker.engine import connect, engine_errors, is_podman
from pytest_lemans.sandboxes.docker.network_engine import (
    SHARED_NETWORK,
    create_own_network,
    name_servers,
    remove_network,
    sandbox_pools,
    shared_network,
)
from pytest_lemans.sandboxes.docker.network_fence import FencedRules
from pytest_lemans.sandboxes.docker.relay import Sidecar, start_sidecar
from pytest_lemans.sandboxes.egress.proxy import EgressProxy, proxy_variables
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.sandboxes.relay.host import Serve

NO_NETWORK = "none"
REPLACE_RESOLVER = 'text=$(</etc/resolv.conf) && echo "${text/nameserver 127.0.0.11/$1}" >/etc/resolv.conf'


def check_network(spec: SandboxSpec) -> None:
    """Raise `ConfigError` if the engine cannot keep the sandboxes of `spec` apart."""
    if "public" in _modes(spec) and not is_podman(connect()):
        shared_network(connect())


def _modes(spec: SandboxSpec) -> set[str]:
    return {policy.mode for policy in (spec.environment.network, *spec.policies)}


def _joined(container: Mapping[str, Any]) -> set[str]:
    return set(container["NetworkSettings"]["Networks"] or ())


class ContainerNetwork:
    """`close` may come from another thread."""

    def __init__(self, api: APIClient, spec: SandboxSpec, labels: Mapping[str, str]) -> None:
        self._api = api
        self._spec = spec
        self._labels = labels
        self._container = ""
        self._lock = threading.RLock()
        self._closed = False
        self._sidecar: Sidecar | None = None
        self._proxy: EgressProxy | None = None
        self._variables: dict[str, str] = {}
        needs_own = "public" in _modes(spec) and is_podman(api)
        self._own = f"lemans-net-{secrets.token_hex(6)}" if needs_own else None

    def host_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"network_mode": NO_NETWORK}
        if self._own:
            # Podman lets a container that began on no network join none.
            create_own_network(self._api, self._own, self._labels)
            config["network_mode"] = self._own
        elif self._spec.environment.network.mode == "public":
            shared_network(self._api)
            config["network_mode"] = SHARED_NETWORK
        if "public" in _modes(self._spec) and (servers := name_servers(self._api, self._spec, self._labels)):
            config["dns"] = servers
        return config

    def attach(self, container_id: str) -> None:
        """Take over a container that was started with `host_config`."""
        self._container = container_id
        if self._own and self._spec.environment.network.mode != "public":
            with engine_errors("leaving the network"):
                self._connect_only(public=False)
        # Started now, so that a service from `setup` has variables that still work under the allowlist.
        if "allowlist" in _modes(self._spec):
            self._start_proxy(self._spec.environment.network)

    def switch(self, policy: Network) -> None:
        with self._lock:
            self._require_open()
            with engine_errors(f"switching the network to {policy.mode}"):
                self._connect_only(public=policy.mode == "public")
            if self._proxy:
                self._proxy.switch(policy)
            elif policy.mode == "allowlist":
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
                self._sidecar = start_sidecar(self._api, self._container, self._spec, self._labels)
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

    def _start_proxy(self, policy: Network) -> None:
        proxy = EgressProxy(policy, rules_of=lambda each: FencedRules(each, lambda: sandbox_pools(self._api)))
        with engine_errors("starting the proxy"):
            own_name = self._inspect()["Config"]["Hostname"]
        self._variables = proxy_variables(self.listen(proxy.serve), own_name)
        self._proxy = proxy

    def _connect_only(self, *, public: bool) -> None:
        wanted = {self._own or SHARED_NETWORK} if public else set()
        container = self._inspect()
        joined = _joined(container)
        if not public:
            joined.discard(NO_NETWORK)
        if joined == wanted:
            return
        if not public and (servers := container["HostConfig"].get("Dns")):
            self._ask_directly(servers)
        # The engine counts "none" as a network, which a container must leave before it joins another.
        for name in joined - wanted:
            self._api.disconnect_container_from_network(self._container, name)
        if wanted - joined:
            self._api.connect_container_to_network(self._container, self._own or shared_network(self._api)["Id"])
        if (found := _joined(self._inspect()) - {NO_NETWORK}) != wanted:
            raise SandboxError(f"the network switch did not hold: the sandbox is on {', '.join(found) or 'no network'}")

    def _ask_directly(self, servers: list[str]) -> None:
        """Make look-ups fail at once: without a route, an old engine's resolver keeps them waiting for 20 s.

        The policy holds without this, so nothing waits for the command, which the sandbox could make hang.
        """
        lines = "\n".join(f"nameserver {server}" for server in servers)
        command = ["bash", "-c", REPLACE_RESOLVER, "bash", lines]
        with contextlib.suppress(APIError):
            created = self._api.exec_create(self._container, command, user="0", workdir="/")
            self._api.exec_start(created["Id"], detach=True)

    def _inspect(self) -> Mapping[str, Any]:
        container: Mapping[str, Any] = self._api.inspect_container(self._container)
        if not container["State"]["Running"]:
            raise SandboxError("the sandbox is no longer running")
        return container
