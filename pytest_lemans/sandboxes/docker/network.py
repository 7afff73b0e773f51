"""A container's network."""

import contextlib
import hashlib
import ipaddress
import os
import re
import secrets
import socket
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.types import IPAMConfig, IPAMPool, LogConfig
from docker.utils import version_gte

from pytest_lemans.bench.task import Image, Network
from pytest_lemans.errors import ConfigError, LemansError, SandboxError
from pytest_lemans.sandboxes.archive import first_file
from pytest_lemans.sandboxes.docker.engine import FRAME_HEADER, STDOUT, connect, engine_errors, is_podman
from pytest_lemans.sandboxes.docker.images import ensure_image, image_for
from pytest_lemans.sandboxes.egress.proxy import EgressProxy, proxy_variables, resolve_name
from pytest_lemans.sandboxes.egress.rules import Address, Host, Rules, unmapped
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.sandboxes.relay import Relay, Serve, receive_exactly, relay_command
from pytest_lemans.text import one_line


@dataclass
class _Findings:
    """What it took a container to find out about an engine."""

    images_without_python: set[str] = field(default_factory=set)
    name_servers: list[str] = field(default_factory=list)
    asking: threading.Lock = field(default_factory=threading.Lock)


@cache
def _findings(api: APIClient) -> _Findings:
    return _Findings()


# Runs the relay in a container of its own, which shares nothing with the sandbox but its loopback.

_IMAGE_VARIABLE = "LEMANS_RELAY_IMAGE"
_DEFAULT_IMAGE = "python:3.13-alpine"


class Sidecar:
    def __init__(self, api: APIClient, image: str, sandbox_id: str, labels: Mapping[str, str]) -> None:
        self._api = api
        self._name = f"lemans-relay-{uuid.uuid4().hex[:12]}"
        try:
            with engine_errors("starting the network relay"), contextlib.ExitStack() as undo:
                self._create(image, sandbox_id, labels)
                streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
                self.relay = Relay(AttachedStream(api.attach_socket(self._name, streams)))
                undo.callback(self.relay.close)
                api.start(self._name)
                self.relay.check()
                undo.pop_all()
        except BaseException:
            discard(api, self._name)
            raise

    def close(self) -> None:
        self.relay.close()
        discard(self._api, self._name)

    def _create(self, image: str, sandbox_id: str, labels: Mapping[str, str]) -> None:
        host_config = self._api.create_host_config(
            network_mode=f"container:{sandbox_id}",
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            read_only=True,
            mem_limit="256m",
            pids_limit=2048,
            auto_remove=True,
            # A log would keep a copy of all traffic on disk.
            log_config=LogConfig(type="none"),
        )
        # Without `detach`, the engine closes the input when the harness goes, which ends the relay.
        self._api.create_container(
            image,
            name=self._name,
            entrypoint=relay_command(),
            user="0",
            working_dir="/",
            stdin_open=True,
            healthcheck={"test": ["NONE"]},
            labels=dict(labels),
            host_config=host_config,
            use_config_proxy=False,
        )


def _set_filter(api: APIClient, image: str, sandbox_id: str, labels: Mapping[str, str], ranges: list[str]) -> None:
    """A container that is gone a moment later does it, since the sandbox itself must not have the right."""
    name = f"lemans-filter-{uuid.uuid4().hex[:12]}"
    script = (Path(__file__).with_name("scripts") / "fence.py").read_text(encoding="utf-8")
    try:
        with engine_errors("setting the packet filter"):
            api.create_container(
                image,
                name=name,
                entrypoint=["python3", "-I", "-S", "-c", script],
                command=ranges,
                user="0",
                working_dir="/",
                healthcheck={"test": ["NONE"]},
                labels=dict(labels),
                host_config=api.create_host_config(
                    network_mode=f"container:{sandbox_id}",
                    cap_drop=["ALL"],
                    cap_add=["NET_ADMIN"],
                    log_config=LogConfig(type="json-file"),
                ),
                use_config_proxy=False,
            )
            api.start(name)
            if status := api.wait(name, timeout=120)["StatusCode"]:
                said = api.logs(name, tail=1).decode(errors="replace").strip()
                raise SandboxError(one_line(said, 300) or f"status {status}")
    finally:
        discard(api, name)


T = TypeVar("T")


def _on_python(api: APIClient, sandbox_id: str, spec: SandboxSpec, what: str, start: Callable[[str], T]) -> T:
    """Calls `start` with an image that has Python: the sandbox's own, if that will do."""
    with engine_errors(f"starting {what}"):
        sandbox = api.inspect_container(sandbox_id)
    if not sandbox["State"]["Running"]:
        raise SandboxError("the sandbox is no longer running")
    first_failure = "it has no python3"
    if sandbox["Image"] not in _findings(api).images_without_python:
        try:
            return start(sandbox["Image"])
        except SandboxError as error:
            if "executable file not found" in str(error):
                _findings(api).images_without_python.add(sandbox["Image"])
            else:
                first_failure = str(error)
    reference = os.environ.get(_IMAGE_VARIABLE) or _DEFAULT_IMAGE
    try:
        image = ensure_image(
            Image(digest=reference, reference=reference),
            platform=None,
            timeout=spec.environment.build_timeout,
            progress=spec.progress,
        )
        return start(image)
    except LemansError as error:
        raise SandboxError(
            f"{what} runs neither on the task's image ({first_failure}) nor on {reference} ({error}). "
            f"Set {_IMAGE_VARIABLE} to an image that has python3, 3.8 or later."
        ) from error


def discard(api: APIClient, container: str) -> None:
    """Remove a container of ours without raising. One that stays has its labels, so a sweep finds it."""
    with contextlib.suppress(SandboxError), engine_errors("removing a container"), contextlib.suppress(NotFound):
        try:
            api.remove_container(container, force=True, v=True)
        except APIError as error:
            if error.status_code != 409:
                raise
            # The engine is already removing it.
            api.wait(container, timeout=30, condition="removed")


class AttachedStream:
    """A container's standard streams."""

    def __init__(self, attached: Any) -> None:
        self._attached = attached
        self._socket = getattr(attached, "_sock", attached)
        self._socket.settimeout(None)
        self._output = bytearray()
        self._errors = b""
        self._open = threading.Lock()

    def read(self, size: int) -> bytes:
        while len(self._output) < size:
            if len(header := receive_exactly(self._socket, FRAME_HEADER.size)) < FRAME_HEADER.size:
                break
            stream, length = FRAME_HEADER.unpack(header)
            content = receive_exactly(self._socket, length)
            if stream == STDOUT:
                self._output += content
            else:
                self._errors = (self._errors + content)[-2000:]
        data = bytes(self._output[:size])
        del self._output[:size]
        return data

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def complaints(self) -> str:
        return self._errors.decode(errors="replace")

    def close(self) -> None:
        if not self._open.acquire(blocking=False):
            return
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if (response := getattr(self._attached, "_response", None)) is not None:
            response.close()
        self._socket.close()


# What all sandboxes of an engine share: the networks of `public`, and the name servers.

SHARED_NETWORK = "lemans-public"
_NEIGHBOUR_TRAFFIC = "com.docker.network.bridge.enable_icc"
_BRIDGE_NAME = "com.docker.network.bridge.name"
_NO_HOST_ADDRESS = "com.docker.network.bridge.inhibit_ipv4"
MTU = "com.docker.network.driver.mtu"
_MARK = "lemans.network"
_API_OF_ENGINE_26 = "1.45"
_RIVAL_TIMEOUT = 30


def shared_network(api: APIClient, name: str = SHARED_NETWORK) -> Mapping[str, Any]:
    """The engine's description of the network, which is made if it is missing."""
    deadline = time.monotonic() + _RIVAL_TIMEOUT
    with engine_errors(f"preparing the network {name}"):
        while not (network := _find(api, name)):
            try:
                _create(api, name)
            except APIError as error:
                lost_a_race = error.status_code == 409 or "same bridge name" in str(error)
                if not lost_a_race or time.monotonic() > deadline:
                    raise ConfigError(
                        f"Docker cannot make a network that keeps `public` sandboxes apart: {error.explanation}. "
                        "Fix that in the engine, or use the network mode `allowlist` or `none`."
                    ) from error
                time.sleep(0.05)
    if network["Driver"] != "bridge" or (network["Options"] or {}).get(_NEIGHBOUR_TRAFFIC) != "false":
        raise ConfigError(
            f"The Docker network {name} would let sandboxes reach each other. Remove it with `docker network rm "
            f"{name}`. If this comes back, the engine ignores {_NEIGHBOUR_TRAFFIC}: use `allowlist` or `none`."
        )
    return network


def _create_own_network(api: APIClient, name: str, labels: Mapping[str, str]) -> None:
    """Podman can keep networks apart, but not the containers of one network."""
    options = {"isolate": "true"}
    wanted: dict[str, Any] = {"name": name, "options": options, "labels": {**labels, _MARK: "public"}}
    with engine_errors(f"preparing the network {name}"):
        # Its Docker API drops that option without a word.
        reply = api.post(f"{api.base_url}/v4.0.0/libpod/networks/create", json=wanted, timeout=api.timeout)
        if not reply.ok or reply.json().get("options") != options:
            raise SandboxError(
                f"Podman cannot make a network that keeps `public` sandboxes apart: {one_line(reply.text, 500)}"
            )


def create_private_network(api: APIClient, name: str, labels: Mapping[str, str]) -> ipaddress.IPv4Network:
    """One that leads nowhere, not even to the host. Returns its addresses.

    The engine's own pools last for some thirty networks. The host gets no route, so any free range will do.
    """
    options = {_NO_HOST_ADDRESS: "true"}
    with engine_errors(f"preparing the network {name}"):
        if (default := _find(api, "bridge")) and MTU in (default["Options"] or {}):
            options[MTU] = default["Options"][MTU]
        for tries_left in reversed(range(50)):
            subnet = ipaddress.IPv4Network(f"10.{208 + secrets.randbelow(32)}.{secrets.randbelow(256)}.0/24")
            ipam = IPAMConfig(pool_configs=[IPAMPool(subnet=str(subnet), gateway=str(subnet[1]))])
            try:
                api.create_network(name, "bridge", options, ipam, internal=True, labels=dict(labels))
                break
            except APIError as error:
                if "overlap" not in str(error) or not tries_left:
                    raise
    return subnet


def remove_network(api: APIClient, name: str) -> None:
    deadline = time.monotonic() + _RIVAL_TIMEOUT
    with engine_errors(f"removing the network {name}"), contextlib.suppress(NotFound):
        # Another thread may still be removing its container.
        while True:
            is_late = time.monotonic() > deadline
            try:
                if is_late or not api.inspect_network(name)["Containers"]:
                    api.remove_network(name)
                    return
            except APIError as error:
                # The engine stops listing a container a moment before it lets go of the network.
                if is_late or "active endpoints" not in str(error):
                    raise
            time.sleep(0.1)


def _sandbox_pools(api: APIClient) -> list[Mapping[str, Any]]:
    with engine_errors("looking at the sandboxes' networks"):
        ours = [each for each in api.networks() if each["Name"] == SHARED_NETWORK or _MARK in (each["Labels"] or ())]
    return [pool for network in ours for pool in network["IPAM"]["Config"] or ()]


def _find(api: APIClient, name: str) -> Mapping[str, Any] | None:
    # The filter also matches parts of names.
    return next((network for network in api.networks(names=[name]) if network["Name"] == name), None)


def _create(api: APIClient, name: str) -> None:
    # An engine before 25 may give two networks one name, but never one bridge: of racing workers, one wins.
    options = {_NEIGHBOUR_TRAFFIC: "false", _BRIDGE_NAME: f"br-{hashlib.sha256(name.encode()).hexdigest()[:12]}"}
    if (default := _find(api, "bridge")) and MTU in (default["Options"] or {}):
        options[MTU] = default["Options"][MTU]
    api.create_network(name, driver="bridge", options=options, check_duplicate=True, labels={_MARK: "public"})


def name_servers(api: APIClient, spec: SandboxSpec, labels: Mapping[str, str]) -> list[str] | None:
    """The servers to set for a sandbox, so that its look-ups end when it leaves the network. None: no need.

    The engine's resolver in a container outlives a disconnect. Before 26 it goes on asking a server on the host's
    loopback, from the host. Servers that are set explicitly are asked from the container, which then has no route.
    """
    if version_gte(api.api_version, _API_OF_ENGINE_26) or is_podman(api):
        return None
    known = _findings(api)
    with known.asking:
        known.name_servers = known.name_servers or routed_servers(_default_resolv_conf(api, spec, labels))
    if not known.name_servers:
        raise SandboxError(
            "Docker gives containers no IPv4 name server outside loopback, so it cannot end a sandbox's look-ups. "
            'Set "dns" in its daemon.json, or use Docker 26 or later.'
        )
    return known.name_servers


def routed_servers(resolv_conf: str) -> list[str]:
    servers = []
    for server in re.findall(r"^\s*nameserver\s+(\S+)", resolv_conf, re.MULTILINE):
        with contextlib.suppress(ValueError):
            if not ipaddress.IPv4Address(server).is_loopback:
                servers.append(server)
    return servers


def _default_resolv_conf(api: APIClient, spec: SandboxSpec, labels: Mapping[str, str]) -> str:
    """Only a container shows what the engine chooses: the engine may be in a VM or on another machine."""
    image = image_for(spec)
    name = f"lemans-dns-{uuid.uuid4().hex[:12]}"
    try:
        with engine_errors("asking for the engine's name servers"):
            # With `init` the container starts, and gets the file, even if the image lacks the command.
            host_config = api.create_host_config(network_mode="none", init=True)
            api.create_container(
                image, name=name, entrypoint=["true"], user="0", labels=dict(labels), host_config=host_config
            )
            api.start(name)
            api.wait(name, timeout=60)
            archive = b"".join(api.get_archive(name, "/etc/resolv.conf")[0])
    finally:
        discard(api, name)
    return first_file(archive).decode(errors="replace")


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


# The network policy of one container, switched while it runs.
#
# Under `public` it is on the shared network, or on Podman on its own, and otherwise on none at all. A packet filter
# keeps it from private addresses. Listed hosts add a proxy on the host, which the container reaches through a relay on
# its own loopback.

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
            _create_own_network(self._api, self._own, self._labels)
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
        return _on_python(self._api, self._container, self._spec, what, start)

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
            pools = (ipaddress.ip_network(pool["Subnet"]) for pool in _sandbox_pools(self._api))
            ranges += Rules(policy).packet_filter(resolve_name, *pools)
        else:
            ranges.append("-0.0.0.0/0")
        self._beside(
            f"the packet filter that {'`public`' if is_public else 'Compose'} needs",
            lambda image: _set_filter(self._api, image, self._container, self._labels, ranges),
        )
        self._filtered_for = policy

    def _start_proxy(self, policy: Network) -> None:
        proxy = EgressProxy(policy, rules_of=lambda each: FencedRules(each, lambda: _sandbox_pools(self._api)))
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
