"""One running Daytona sandbox."""

import shlex
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO

from pytest_lemans.bench.task import FROM_IMAGE, Network
from pytest_lemans.errors import LemansError, SandboxError
from pytest_lemans.sandboxes.base import BaseSandbox, failure_reason, prepare_folders
from pytest_lemans.sandboxes.daytona.accounts import Accounts
from pytest_lemans.sandboxes.daytona.archives import Archives
from pytest_lemans.sandboxes.daytona.enforcement import confirm_policy
from pytest_lemans.sandboxes.daytona.service import Machine
from pytest_lemans.sandboxes.daytona.shell import RemoteShell
from pytest_lemans.sandboxes.daytona.tunnel import Tunnel
from pytest_lemans.sandboxes.dockerfile import command_of, stated_settings
from pytest_lemans.sandboxes.marking import entering
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, HARNESS_DIRECTORIES, ExecResult, SandboxSpec
from pytest_lemans.sandboxes.startup import start_up

# Daytona's clock starts when it accepts the request, some time before the sandbox runs.
_SHARE_OF_LIFETIME_SEEN = 0.9

_REQUIRE_HARNESS_DIRECTORIES = f"""
if ((EUID)); then
    for folder in {shlex.join(HARNESS_DIRECTORIES)}; do
        mkdir -p $folder && [[ -w $folder ]] && continue
        echo "The image's user cannot write $folder. End the Dockerfile with USER root, or allow it sudo."
        exit 1
    done
fi
"""


class DaytonaSandbox(BaseSandbox):
    def __init__(self, machine: Machine, snapshot: str, spec: SandboxSpec) -> None:
        environment = spec.environment
        self.image_id = snapshot
        self._machine = machine
        super().__init__(environment.workdir)
        self._policy = environment.network
        self._expiry = time.monotonic() + environment.sandbox_ttl * _SHARE_OF_LIFETIME_SEEN
        self._tunnel: Tunnel | None = None
        try:
            with self._explaining():
                if any(policy.mode != "public" for policy in (self._policy, *spec.policies)):
                    # A low tier takes a policy at creation and ignores it, but refuses a change. So make one now,
                    # before the agent has spent anything.
                    machine.set_network(self._policy)
                    confirm_policy(machine, self._policy)
                self._shell = RemoteShell(machine, self._require_sound)
            self._archives = Archives(machine, self._shell)
            self._accounts = Accounts(self.exec)
            stated = stated_settings(environment.image)
            self._image_user = stated.get("USER") or self._shell.service_user
            self._workdir = environment.workdir or stated.get("WORKDIR") or self._shell.service_directory
            from_image = environment.workdir == FROM_IMAGE
            self._default_directory = self._workdir if from_image else self._shell.service_directory
            self._prepare(spec)
            if environment.runs_entrypoint and "ENTRYPOINT" in stated:
                start_up(self, {"Entrypoint": command_of(stated["ENTRYPOINT"])}, spec)
        except BaseException:
            self.stop()
            raise

    def exec(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
    ) -> ExecResult:
        enter = entering(cwd, workdir=self._workdir, default=self._default_directory)
        if user is not None:
            command = self._accounts.command_as(user or self._image_user, command, env or {}, enter)
            env, enter = {}, ":"
        with self._explaining():
            result = self._shell.run(command, timeout, env or {}, enter)
        self._require_not_stopped()
        return result

    def upload(self, archive: IO[bytes], directory: str) -> None:
        with self._explaining():
            self._archives.put(archive, self._absolute(directory))

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        with self._explaining():
            self._archives.get(self._absolute(directory), archive, limit)

    def switch_network(self, policy: Network) -> None:
        with self._explaining():
            if self._tunnel:
                self._tunnel.check()
            if policy != self._policy:
                self._machine.set_network(policy)
            confirm_policy(self._machine, policy)
            self._policy = policy

    def refused_hosts(self) -> list[str]:
        """Daytona does not tell."""
        return []

    def memory_kills(self) -> int:
        return self._shell.memory_kills

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        with self._explaining():
            with self._stopping:
                self._require_not_stopped()
                tunnel = self._tunnel = self._tunnel or Tunnel(self._machine)
            return tunnel.listen(serve)

    def stop(self) -> None:
        with self._stopping:
            self._stopped = True
            with suppress(LemansError, OSError):
                if self._tunnel:
                    self._tunnel.close()
            # What cannot be deleted now keeps its labels, and is found as a leftover.
            with suppress(LemansError):
                if self._machine.state != "destroyed":
                    self._machine.delete()

    def _prepare(self, spec: SandboxSpec) -> None:
        result = self.exec(prepare_folders(self._workdir, spec) + _REQUIRE_HARNESS_DIRECTORIES)
        if result.exit_code != 0:
            raise SandboxError(f"Cannot prepare the workdir {self._workdir}: {failure_reason(result)}")

    def _require_sound(self) -> None:
        """An agent whose relay is lost would wait out its time, and be scored."""
        self._require_not_stopped()
        if self._tunnel:
            self._tunnel.check()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Replaces a failure with the sandbox's death, if that is behind it."""
        self._require_not_stopped()
        try:
            yield
        except SandboxError as error:
            self._require_not_stopped()
            with suppress(SandboxError):
                self._machine.refresh()
            if self._machine.state == "started":
                raise
            if time.monotonic() >= self._expiry:
                raise SandboxError(
                    "The sandbox reached the end of its lifetime. Raise environment.sandbox_ttl."
                ) from error
            raise SandboxError(f"The sandbox no longer runs: Daytona lists it as {self._machine.state}.") from error
