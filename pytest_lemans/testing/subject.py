"""What a backend's author gives the conformance suite."""

from collections.abc import Callable
from dataclasses import dataclass

from pytest_lemans.bench.task import Image
from pytest_lemans.sandboxes.protocol import Backend, Sandbox


@dataclass(frozen=True)
class BackendUnderTest:
    backend: Backend
    kill: Callable[[Sandbox], None]
    """Destroys a running sandbox behind the backend's back, as an outage would."""
    image: Image | None = None
    """One with bash and the GNU core utilities, whose default directory is an empty /app."""
    host_address: str = "127.0.0.1"
    """An address of this machine that a sandbox reaches when its allowlist names it."""
