"""The daytona backend. Nothing here loads its HTTP clients, which are slow to import, before it is used."""

from typing import TYPE_CHECKING

from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.base import required_image
from pytest_lemans.sandboxes.daytona.policies import network_settings
from pytest_lemans.sandboxes.dockerfile import refuse_startup
from pytest_lemans.sandboxes.protocol import Leftover, Sandbox, SandboxSpec

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.daytona.service import Service

_BACKEND_LABEL = "lemans.backend"
_OURS = {_BACKEND_LABEL: "daytona"}
_PLATFORMS = (None, "linux/amd64", "linux/x86_64")


class DaytonaBackend:
    def __init__(self) -> None:
        self._service: Service | None = None

    def check(self, spec: SandboxSpec) -> None:
        required_image(spec, "daytona")
        refuse_startup(spec.environment, "daytona")
        if (platform := spec.environment.platform) not in _PLATFORMS:
            raise ConfigError(f"Daytona runs linux/amd64, not {platform}. Change environment.platform, or the backend.")
        for policy in (spec.environment.network, *spec.policies):
            network_settings(policy)
        self._connect()

    def start(self, spec: SandboxSpec) -> Sandbox:
        from pytest_lemans.sandboxes.daytona.sandbox import DaytonaSandbox
        from pytest_lemans.sandboxes.daytona.snapshots import ensure_snapshot

        service, environment = self._connect(), spec.environment
        snapshot = ensure_snapshot(
            service,
            required_image(spec, "daytona"),
            environment.resources,
            timeout=environment.build_timeout,
            progress=spec.progress,
        )
        machine = service.create(
            snapshot,
            labels={**spec.labels, **_OURS},
            network=environment.network,
            ttl=environment.sandbox_ttl,
            progress=spec.progress,
        )
        return DaytonaSandbox(machine, snapshot, spec)

    def leftovers(self) -> list[Leftover]:
        return [
            Leftover(
                name=machine.id,
                labels={key: value for key, value in machine.labels.items() if key != _BACKEND_LABEL},
                remove=machine.delete,
            )
            for machine in self._connect().find(_OURS)
        ]

    def _connect(self) -> "Service":
        from pytest_lemans.sandboxes.daytona.service import Service

        self._service = self._service or Service.connect()
        return self._service
