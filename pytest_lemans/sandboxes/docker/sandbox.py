"""One running Docker sandbox."""

import secrets
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import IO, Any

from pytest_lemans.bench.task import FROM_IMAGE, Network
from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.results.room import COMPLAINT
from pytest_lemans.sandboxes.base import BaseSandbox, failure_reason, prepare_folders
from pytest_lemans.sandboxes.docker.archives import Archives
from pytest_lemans.sandboxes.docker.container import (
    OUT_OF_MEMORY,
    ROOT,
    cause_of_death,
    labels_for,
    lease_cores,
    remove_container,
    run_container,
)
from pytest_lemans.sandboxes.docker.disk import require_room, room_probe
from pytest_lemans.sandboxes.docker.engine import connect, inspect_image
from pytest_lemans.sandboxes.docker.images import image_for
from pytest_lemans.sandboxes.docker.network import ContainerNetwork
from pytest_lemans.sandboxes.docker.shell import ContainerShell
from pytest_lemans.sandboxes.docker.terminal import DockerTerminal
from pytest_lemans.sandboxes.marking import entering
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, ExecResult, SandboxSpec
from pytest_lemans.sandboxes.startup import start_up
from pytest_lemans.sandboxes.terminal import Terminal, TerminalSpec

_DEATH_NOTICE_DELAY = 1.0

_MAKE_DIRECTORY = '[[ -d $DIRECTORY ]] || mkdir -p -- "$DIRECTORY"'
_REQUIRE_REAL_DIRECTORY = """
cd -P -- "$DIRECTORY" || exit
[[ $PWD == "$DIRECTORY" ]] || { echo "it is behind a link"; exit 1; }
"""


class DockerSandbox(BaseSandbox):
    def __init__(self, spec: SandboxSpec) -> None:
        environment = spec.environment
        self._api = connect()
        self.image_id = image_for(spec)
        # Named here, so that it can be removed even if the answer to its creation is lost.
        self._name = f"lemans-{secrets.token_hex(6)}"
        self._default_directory = self._image_config.get("WorkingDir") or "/"
        super().__init__(environment.workdir or self._default_directory)
        self._shell = ContainerShell(self._api, self._name)
        self._archives = Archives(self._api, self._name, self._require_not_stopped)
        self._network = ContainerNetwork(self._api, spec, labels_for(spec))
        self._lease = lease_cores(self._api, environment.resources)
        try:
            run_container(self._api, self._name, self.image_id, spec, self._network.host_config(), self._lease.cores)
            with self._explaining():
                self._network.attach(self._name)
            self._prepare(spec)
            if environment.runs_entrypoint:
                start_up(self, self._image_config, spec)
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
        with self._explaining():
            result = self._shell.run(
                command, timeout, {**self._network.variables(), **(env or {})}, enter, self._account(user)
            )
            if COMPLAINT in result.output:
                probed = self._shell.run(room_probe(self._workdir), DEFAULT_TIMEOUT, {}, ":", ROOT)
                require_room(probed.output, complained=True)
        return result

    def open_terminal(self, spec: TerminalSpec) -> Terminal:
        with self._explaining():
            return DockerTerminal(self._api, self._name, spec, self._network.variables(), self._account(spec.user))

    def upload(self, archive: IO[bytes], directory: str) -> None:
        path = self._absolute(directory)
        self._require(_MAKE_DIRECTORY, path, f"Cannot copy files into {directory}")
        with self._explaining():
            self._archives.put(archive, path)

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        path = self._absolute(directory)
        self._require(_REQUIRE_REAL_DIRECTORY, path, f"Cannot copy {directory}")
        with self._explaining():
            self._archives.get(path, archive, limit)

    def switch_network(self, policy: Network) -> None:
        with self._explaining():
            self._network.switch(policy)
        if cause := cause_of_death(self._api, self._name):
            raise SandboxError(cause)

    def refused_hosts(self) -> list[str]:
        return self._network.refused_hosts()

    def memory_kills(self) -> int:
        return self._shell.memory_kills

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        with self._explaining():
            return self._network.listen(serve)

    def stop(self) -> None:
        with self._stopping:
            self._stopped = True
            self._shell.interrupt()
            # What cannot be removed now keeps its labels, and is found as a leftover.
            with suppress(SandboxError, OSError):
                self._network.close()
            with suppress(SandboxError):
                remove_container(self._api, self._name)
                self._network.remove()
            self._lease.release()

    @cached_property
    def _image_config(self) -> Mapping[str, Any]:
        if not (image := inspect_image(self.image_id)):
            raise SandboxError(f"The image {self.image_id} was removed from the engine.")
        return image.get("Config") or {}

    def _account(self, user: str | None) -> str:
        """The engine's name for `user`. It sets HOME and the groups, and hands that user the output streams."""
        return (self._image_config.get("User") if user == FROM_IMAGE else user) or ROOT

    def _prepare(self, spec: SandboxSpec) -> None:
        result = self.exec(prepare_folders(self._workdir, spec))
        if result.exit_code != 0:
            raise SandboxError(f"Cannot prepare the workdir {self._workdir}: {failure_reason(result)}")

    def _require(self, command: str, directory: str, failure: str) -> None:
        # Files cross just before and just after a grading, so that is when the disk is looked at.
        result = self.exec(room_probe(self._workdir) + command, env={"DIRECTORY": directory})
        result = replace(result, output=require_room(result.output, complained=False))
        if result.exit_code != 0:
            raise TransferError(f"{failure}: {failure_reason(result)}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Replaces a failure with the container's death, if that is behind it."""
        self._require_not_stopped()
        try:
            yield
        except SandboxError as error:
            self._require_not_stopped()
            cause = cause_of_death(self._api, self._name)
            if not cause and not isinstance(error, TransferError):
                time.sleep(_DEATH_NOTICE_DELAY)
                cause = cause_of_death(self._api, self._name)
            if cause == OUT_OF_MEMORY:
                self._shell.memory_kills += 1
            if cause:
                raise SandboxError(cause) from error
            raise
