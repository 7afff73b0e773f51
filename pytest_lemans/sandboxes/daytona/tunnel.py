"""`Sandbox.listen` for a sandbox that cannot dial the host."""

import threading
from contextlib import suppress

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.daytona.service import Machine
from pytest_lemans.sandboxes.daytona.tunnel_stream import PolledStream
from pytest_lemans.sandboxes.relay.host import Relay, Serve


class Tunnel:
    """Costs nothing until `listen`. A port lasts until the relay is killed, as it is at the end of each step."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._starting = threading.Lock()
        self._relay: Relay | None = None
        self._failure: str | None = None
        self._closed = False

    def listen(self, serve: Serve) -> int:
        with self._starting:
            if self._relay:
                with suppress(SandboxError):
                    return self._relay.listen(serve)
                self._relay.close()
            self.check()
            if not self._closed:
                self._relay = Relay(PolledStream(self._machine, self._note_loss))
            # `close` does not wait for a start.
            if self._closed or not self._relay:
                self.close()
                raise SandboxError("the sandbox has been stopped")
            return self._relay.listen(serve)

    def check(self) -> None:
        """Raise `SandboxError`, from then on, once the service has lost a relay. It makes no request.

        A relay that was killed from inside is no failure, or an agent could void a trial that goes badly.
        """
        if self._failure:
            raise SandboxError(self._failure)

    def close(self) -> None:
        self._closed = True
        if self._relay:
            self._relay.close()

    def _note_loss(self, cause: str) -> None:
        self._failure = self._failure or f"Daytona lost the relay that carries the agent's model calls: {cause}"
