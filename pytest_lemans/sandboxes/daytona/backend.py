"""The daytona backend."""

import ipaddress
import re
from functools import partial
from typing import TYPE_CHECKING, Any

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.common import asked_for, required_image
from pytest_lemans.sandboxes.dockerfile import refuse_startup
from pytest_lemans.sandboxes.leftovers import BACKEND
from pytest_lemans.sandboxes.protocol import Capabilities, Granted, Leftover, Sandbox, SandboxSpec

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.daytona.account import Service, Snapshot

# A network policy in Daytona's terms.

_MOST_DOMAINS = 10
_MOST_ADDRESSES = 10
NO_LISTS = {"network_allow_list": "", "domain_allow_list": ""}
"""A change keeps a list that it does not mention. An empty text clears it."""
_DOMAIN = re.compile(r"(\*\.)?([a-z0-9-]+\.)+[a-z]{2,}", re.IGNORECASE)

TIER_REFUSAL = re.compile(r"\btier|cannot be overridden|network access is restricted", re.IGNORECASE)
TIER_ADVICE = (
    "Daytona's tiers 1 and 2 cannot set a sandbox's network policy. Raise the account's tier, or use another backend."
)


def network_settings(policy: Network) -> dict[str, Any]:
    """Raises `ConfigError` for a policy that Daytona cannot express."""
    if policy.mode == "public":
        return {"network_block_all": False}
    # To Daytona an empty list is no restriction.
    if policy.mode == "none" or not policy.hosts:
        return {"network_block_all": True}
    ranges = [found for host in policy.hosts if (found := _address_range(host))]
    if not ranges:
        if odd := [host for host in policy.hosts if not _DOMAIN.fullmatch(host)]:
            raise ConfigError(f"Daytona allows only full domain names, such as pypi.org, and not {odd[0]}. Remove it.")
        return _allow("domain_allow_list", list(policy.hosts), _MOST_DOMAINS, "domains")
    if len(ranges) < len(policy.hosts):
        raise ConfigError(
            f"Daytona cannot mix domains and IP addresses in one allowlist ({', '.join(policy.hosts)}). Keep one kind."
        )
    if any(found.version == 6 for found in ranges):
        raise ConfigError(f"Daytona cannot allow IPv6 addresses ({', '.join(policy.hosts)}). Use IPv4 or domains.")
    return _allow("network_allow_list", [str(found) for found in ranges], _MOST_ADDRESSES, "IP ranges")


def _allow(key: str, entries: list[str], most: int, kind: str) -> dict[str, Any]:
    if len(entries) > most:
        raise ConfigError(f"Daytona allows at most {most} {kind} in an allowlist, not {len(entries)}. Shorten it.")
    return {"network_block_all": False, key: ",".join(entries)}


def _address_range(host: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(host, strict=False)
    except ValueError:
        return None


# The daytona backend. Nothing here loads its HTTP clients, which are slow to import, before it is used.

_OURS = {BACKEND: "daytona"}
_PLATFORMS = (None, "linux/amd64", "linux/x86_64")


class DaytonaBackend:
    capabilities = Capabilities(owns_system=True, billed=True)

    def __init__(self) -> None:
        self._service: Service | None = None

    def check(self, spec: SandboxSpec) -> None:
        required_image(spec, "daytona")
        refuse_startup(spec.environment, "daytona", "HEALTHCHECK")
        if (platform := spec.environment.platform) not in _PLATFORMS:
            raise ConfigError(f"Daytona runs linux/amd64, not {platform}. Change environment.platform, or the backend.")
        for policy in (spec.environment.network, *spec.policies):
            network_settings(policy)
        self._connect()

    def start(self, spec: SandboxSpec) -> Sandbox:
        from pytest_lemans.sandboxes.daytona.machine import CallError
        from pytest_lemans.sandboxes.daytona.sandbox import DaytonaSandbox

        create = partial(
            self._connect().create,
            labels={**spec.labels, **_OURS},
            network=spec.environment.network,
            ttl=spec.environment.sandbox_ttl,
            progress=spec.progress,
        )
        snapshot = self._snapshot(spec)
        try:
            machine = create(snapshot.name)
        except CallError as error:
            # While this one waited for room, another worker may have deleted the snapshot to make room for its own.
            if snapshot.name not in error.reason:
                raise
            machine = create(self._snapshot(spec).name)
        return DaytonaSandbox(machine, snapshot.name, spec)

    def fingerprint(self, spec: SandboxSpec) -> str:
        snapshot = self._snapshot(spec)
        return f"daytona {self._connect().url} {snapshot.name} {snapshot.id}"

    def granted(self, spec: SandboxSpec) -> Granted:
        from pytest_lemans.sandboxes.daytona.account import size_for

        cpus, memory, disk = size_for(spec.environment.resources)
        return asked_for(spec.environment.resources, {"cpus": cpus, "memory": 1024 * memory, "storage": 1024 * disk})

    def leftovers(self) -> list[Leftover]:
        return [
            Leftover(
                name=machine.id,
                labels={key: value for key, value in machine.labels.items() if key != BACKEND},
                remove=machine.delete,
            )
            for machine in self._connect().find(_OURS)
        ]

    def _snapshot(self, spec: SandboxSpec) -> "Snapshot":
        from pytest_lemans.sandboxes.daytona.account import ensure_snapshot

        return ensure_snapshot(
            self._connect(),
            required_image(spec, "daytona"),
            spec.environment.resources,
            timeout=spec.environment.build_timeout,
            progress=spec.progress,
        )

    def _connect(self) -> "Service":
        from pytest_lemans.sandboxes.daytona.account import Service

        self._service = self._service or Service.connect()
        return self._service
