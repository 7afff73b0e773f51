"""A sandbox as the task's own commands meet it. The harness's commands get neither its variables nor its users."""

import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO

from pytest_lemans.bench.task import Network
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, ExecResult, Sandbox, memory_kills


@dataclass(frozen=True)
class TaskSandbox:
    """Every command gets `variables` below its own, and runs as `user` unless it names another."""

    sandbox: Sandbox
    variables: Mapping[str, str] = field(repr=False)
    user: str | None = None

    @property
    def image_id(self) -> str | None:
        return self.sandbox.image_id

    def exec(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
    ) -> ExecResult:
        env = {**self.variables, **(env or {})} if self.variables else env
        user = self.user if user is None else user
        # The contract passes `user` only to a sandbox whose spec has users.
        as_user = {} if user is None else {"user": user}
        return self.sandbox.exec(command, timeout=timeout, env=env, cwd=cwd, **as_user)

    def upload(self, archive: IO[bytes], directory: str) -> None:
        self.sandbox.upload(archive, directory)

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        self.sandbox.download(directory, archive, limit=limit)

    def switch_network(self, policy: Network) -> None:
        self.sandbox.switch_network(policy)

    def refused_hosts(self) -> list[str]:
        return self.sandbox.refused_hosts()

    def memory_kills(self) -> int:
        return memory_kills(self.sandbox)

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        return self.sandbox.listen(serve)

    def stop(self) -> None:
        self.sandbox.stop()
