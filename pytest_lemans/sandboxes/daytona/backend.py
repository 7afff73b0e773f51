"""The daytona backend. Nothing here loads its HTTP clients, which are slow to import, before it is used."""

from functools import partial
from typing import TYPE_CHECKING

from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.base import asked_for, required_image
from pytest_lemans.sandboxes.daytona.policies import network_settings
from pytest_lemans.sandboxes.dockerfile import refuse_startup
from pytest_lemans.sandboxes.protocol import Granted, Leftover, Sandbox, SandboxSpec

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.daytona.service import Service, Snapshot

_BACKEND_LABEL = "lemans.backend"
_OURS = {_BACKEND_LABEL: "daytona"}
_PLATFORMS = (None, "linux/amd64", "linux/x86_64")


class DaytonaBackend:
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
        from pytest_lemans.sandboxes.daytona.retries import CallError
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
        from pytest_lemans.sandboxes.daytona.service.account import size_for

        cpus, memory, disk = size_for(spec.environment.resources)
        return asked_for(spec.environment.resources, {"cpus": cpus, "memory": 1024 * memory, "storage": 1024 * disk})

    def leftovers(self) -> list[Leftover]:
        return [
            Leftover(
                name=machine.id,
                labels={key: value for key, value in machine.labels.items() if key != _BACKEND_LABEL},
                remove=machine.delete,
            )
            for machine in self._connect().find(_OURS)
        ]

    def _snapshot(self, spec: SandboxSpec) -> "Snapshot":
        from pytest_lemans.sandboxes.daytona.snapshots import ensure_snapshot

        return ensure_snapshot(
            self._connect(),
            required_image(spec, "daytona"),
            spec.environment.resources,
            timeout=spec.environment.build_timeout,
            progress=spec.progress,
        )

    def _connect(self) -> "Service":
        from pytest_lemans.sandboxes.daytona.service import Service

        self._service = self._service or Service.connect()
        return self._service
