"""The agent's time limit, enforced by the harness."""

import contextlib
import socket
import time
from collections.abc import Callable, Mapping
from typing import IO

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import GatewayError, SandboxError
from pytest_lemans.gateway.client import Grant
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, TIMEOUT_EXIT_CODE, ExecResult, Sandbox


class AgentClock:
    """Stands still while the gateway waits for the provider to take calls again."""

    def __init__(self, limit: float, grant: Grant | None) -> None:
        self._limit = limit or float("inf")
        self._grant = grant
        self._started = time.monotonic()
        self._waited = 0.0

    def elapsed(self) -> float:
        if self._grant:
            # A gateway that has gone shows in the agent's next call.
            with contextlib.suppress(GatewayError):
                self._waited = max(self._waited, self._grant.waited())
        return time.monotonic() - self._started - self._waited

    def remaining(self) -> float:
        return self._limit - self.elapsed()


class AgentSandbox:
    """The sandbox as an agent gets it: no command outlasts the clock, and nothing works after `stop`."""

    def __init__(self, sandbox: Sandbox, clock: AgentClock) -> None:
        self._sandbox = sandbox
        self._clock = clock
        self._stopped = False
        self.ran_out_of_time = False

    @property
    def image_id(self) -> str | None:
        return self._sandbox.image_id

    def exec(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> ExecResult:
        remaining = self._clock.remaining()
        if remaining <= 0:
            self.ran_out_of_time = True
            return ExecResult(TIMEOUT_EXIT_CODE, "", 0, timed_out=True)
        result = self._open().exec(command, timeout=min(timeout, remaining), env=env, cwd=cwd)
        self.ran_out_of_time |= result.timed_out and remaining <= timeout
        return result

    def upload(self, archive: IO[bytes], directory: str) -> None:
        self._open().upload(archive, directory)

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        self._open().download(directory, archive, limit=limit)

    def switch_network(self, policy: Network) -> None:
        raise SandboxError("an agent cannot change its network; set agent.environment.network")

    def refused_hosts(self) -> list[str]:
        return self._sandbox.refused_hosts()

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        return self._open().listen(serve)

    def stop(self) -> None:
        self._stopped = True

    def _open(self) -> Sandbox:
        if self._stopped:
            raise SandboxError("the agent's phase is over")
        return self._sandbox
