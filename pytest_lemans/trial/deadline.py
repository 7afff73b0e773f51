"""The agent's time limit, enforced by the harness."""

import contextlib
import math
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from typing import IO

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import GatewayError, SandboxError
from pytest_lemans.gateway.client import Grant
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, TIMEOUT_EXIT_CODE, ExecResult, Sandbox
from pytest_lemans.trial.acting import TaskSandbox
from pytest_lemans.trial.background import in_background

_FOR_EVER = 14 * 24 * 3600
_FRESH_FOR = 0.1
"""Seconds for which the gateway's answer is reused, since a turn reads the clock several times."""


class AgentClock:
    """Stands still while the gateway waits for the provider to take calls again."""

    def __init__(self, limit: float, grant: Grant | None) -> None:
        self._limit = limit or float("inf")
        self._grant = grant
        self._started = time.monotonic()
        self._waited = 0.0
        self._asked = -math.inf

    def elapsed(self) -> float:
        now = time.monotonic()
        # Time is never up on an old answer.
        nearly_up = now - self._started - self._waited > self._limit - 1
        if self._grant and (nearly_up or now - self._asked > _FRESH_FOR):
            self._asked = now
            # A gateway that has gone shows in the agent's next call.
            with contextlib.suppress(GatewayError):
                self._waited = max(self._waited, self._grant.waited())
        return time.monotonic() - self._started - self._waited

    def remaining(self) -> float:
        return self._limit - self.elapsed()


class AgentSandbox:
    """The sandbox as an agent gets it: no command outlasts the clock, and nothing works after `stop`."""

    def __init__(self, sandbox: TaskSandbox, clock: AgentClock, kill_agent_processes: Callable[[], None]) -> None:
        self._kill_agent_processes = kill_agent_processes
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
        user: str | None = None,
    ) -> ExecResult:
        remaining = self._clock.remaining()
        if remaining <= 0:
            self.ran_out_of_time = True
            return ExecResult(TIMEOUT_EXIT_CODE, "", 0, timed_out=True)
        run = partial(self._open().exec, command, env=env, cwd=cwd, user=user)
        if timeout == math.inf:
            return self._until_out_of_time(partial(run, timeout=_FOR_EVER))
        result = run(timeout=min(timeout, remaining))
        self.ran_out_of_time |= result.timed_out and remaining <= timeout
        return result

    def _until_out_of_time(self, command: Callable[[], ExecResult]) -> ExecResult:
        """The clock may stand still while the command runs, so no timeout can be set in advance."""
        running = in_background(command)
        while not running.done() and (remaining := self._clock.remaining()) > 0:
            wait([running], min(remaining, 60))
        if running.done():
            return running.result()
        self.ran_out_of_time = True
        while not running.done() and not self._stopped:
            self._kill_agent_processes()
            wait([running], 2)
        return replace(running.result(), exit_code=TIMEOUT_EXIT_CODE, timed_out=True)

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
