"""The Sandbox protocol and the built-in backends."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.protocol import Backend


def builtin_backends() -> dict[str, type["Backend"]]:
    # Imported here, so that one module of this package does not load all the others.
    from pytest_lemans.sandboxes.daytona.backend import DaytonaBackend
    from pytest_lemans.sandboxes.docker.backend import DockerBackend
    from pytest_lemans.sandboxes.local.backend import LocalBackend

    return {"daytona": DaytonaBackend, "docker": DockerBackend, "local": LocalBackend}
