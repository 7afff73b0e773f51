"""The engine's networks that sandboxes join, and its name servers."""

import contextlib
import hashlib
import ipaddress
import re
import secrets
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.types import IPAMConfig, IPAMPool
from docker.utils import version_gte

from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.archive import first_file
from pytest_lemans.sandboxes.docker.engine import engine_errors, is_podman
from pytest_lemans.sandboxes.docker.images import image_for
from pytest_lemans.sandboxes.docker.sidecar import discard
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.text import one_line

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


def create_own_network(api: APIClient, name: str, labels: Mapping[str, str]) -> None:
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
    with engine_errors(f"preparing the network {name}"):
        options = {_NO_HOST_ADDRESS: "true", **_engines_mtu(api)}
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


def sandbox_pools(api: APIClient) -> list[Mapping[str, Any]]:
    with engine_errors("looking at the sandboxes' networks"):
        ours = [each for each in api.networks() if each["Name"] == SHARED_NETWORK or _MARK in (each["Labels"] or ())]
    return [pool for network in ours for pool in network["IPAM"]["Config"] or ()]


def _find(api: APIClient, name: str) -> Mapping[str, Any] | None:
    # The filter also matches parts of names.
    return next((network for network in api.networks(names=[name]) if network["Name"] == name), None)


def _engines_mtu(api: APIClient) -> dict[str, str]:
    """As an option for a new network, which does not inherit it."""
    options = (_find(api, "bridge") or {}).get("Options") or {}
    return {MTU: options[MTU]} if MTU in options else {}


def _create(api: APIClient, name: str) -> None:
    # An engine before 25 may give two networks one name, but never one bridge: of racing workers, one wins.
    options = {_NEIGHBOUR_TRAFFIC: "false", _BRIDGE_NAME: f"br-{hashlib.sha256(name.encode()).hexdigest()[:12]}"}
    options |= _engines_mtu(api)
    api.create_network(name, driver="bridge", options=options, check_duplicate=True, labels={_MARK: "public"})


@dataclass
class _NameServers:
    found: list[str] = field(default_factory=list)
    asking: threading.Lock = field(default_factory=threading.Lock)


@cache
def _name_servers_of(api: APIClient) -> _NameServers:
    """It takes a container to find them out."""
    return _NameServers()


def name_servers(api: APIClient, spec: SandboxSpec, labels: Mapping[str, str]) -> list[str] | None:
    """The servers to set for a sandbox, so that its look-ups end when it leaves the network. None: no need.

    The engine's resolver in a container outlives a disconnect. Before 26 it goes on asking a server on the host's
    loopback, from the host. Servers that are set explicitly are asked from the container, which then has no route.
    """
    if version_gte(api.api_version, _API_OF_ENGINE_26) or is_podman(api):
        return None
    known = _name_servers_of(api)
    with known.asking:
        known.found = known.found or routed_servers(_default_resolv_conf(api, spec, labels))
    if not known.found:
        raise SandboxError(
            "Docker gives containers no IPv4 name server outside loopback, so it cannot end a sandbox's look-ups. "
            'Set "dns" in its daemon.json, or use Docker 26 or later.'
        )
    return known.found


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
