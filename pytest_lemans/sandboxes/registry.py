"""The backends that ship with the harness."""

from pytest_lemans.sandboxes.daytona.backend import DaytonaBackend
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.sandboxes.protocol import Backend


def builtin_backends() -> dict[str, type[Backend]]:
    return {"daytona": DaytonaBackend, "docker": DockerBackend, "local": LocalBackend}
