"""One running Docker sandbox."""

import posixpath
import secrets
import shlex
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.sandboxes.docker.archives import Archives
from pytest_lemans.sandboxes.docker.container import (
    cause_of_death,
    image_of,
    labels_for,
    remove_container,
    run_container,
)
from pytest_lemans.sandboxes.docker.engine import connect
from pytest_lemans.sandboxes.docker.images import ensure_image
from pytest_lemans.sandboxes.docker.network import ContainerNetwork
from pytest_lemans.sandboxes.docker.shell import ContainerShell
from pytest_lemans.sandboxes.docker.terminal import DockerTerminal
from pytest_lemans.sandboxes.labels import RUN
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, ExecResult, SandboxSpec
from pytest_lemans.sandboxes.terminal import Terminal, TerminalSpec
from pytest_lemans.text import printable, tail

_DEATH_NOTICE_DELAY = 1.0

_MAKE_DIRECTORY = '[[ -d $DIRECTORY ]] || mkdir -p -- "$DIRECTORY"'
_REQUIRE_REAL_DIRECTORY = """
cd -P -- "$DIRECTORY" || exit
[[ $PWD == "$DIRECTORY" ]] || { echo "it is behind a link"; exit 1; }
"""
# git refuses to work as root in a folder that the image's user owns.
_PREPARE = """
for folder in {folders}; do [[ -d $folder ]] || mkdir -p -- "$folder" || exit; done
[[ -O {workdir} ]] || ! type -P git >/dev/null || git config --system --add safe.directory {workdir}
"""


class DockerSandbox:
    def __init__(self, spec: SandboxSpec) -> None:
        environment = spec.environment
        self._api = connect()
        self.image_id = ensure_image(
            image_of(spec),
            platform=environment.platform,
            timeout=environment.build_timeout,
            progress=spec.progress,
            run=spec.labels.get(RUN),
        )
        # Named here, so that it can be removed even if the answer to its creation is lost.
        self._name = f"lemans-{secrets.token_hex(6)}"
        self._workdir = environment.workdir
        self._stopping = threading.RLock()
        self._stopped = False
        self._shell = ContainerShell(self._api, self._name)
        self._archives = Archives(self._api, self._name, self._require_not_stopped)
        self._network = ContainerNetwork(self._api, spec, labels_for(spec))
        try:
            run_container(self._api, self._name, self.image_id, spec, self._network.host_config())
            with self._explaining():
                self._network.attach(self._name)
            self._prepare(spec)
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
    ) -> ExecResult:
        with self._explaining():
            return self._shell.run(command, timeout, {**self._network.variables(), **(env or {})}, cwd)

    def open_terminal(self, spec: TerminalSpec) -> Terminal:
        with self._explaining():
            return DockerTerminal(self._api, self._name, spec, self._network.variables())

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

    def _prepare(self, spec: SandboxSpec) -> None:
        folders = shlex.join((self._workdir, *spec.writable))
        result = self.exec(_PREPARE.format(folders=folders, workdir=shlex.quote(self._workdir)))
        if result.exit_code != 0:
            raise SandboxError(f"Cannot prepare the workdir {self._workdir}: {_reason(result)}")

    def _absolute(self, directory: str) -> str:
        return posixpath.normpath(posixpath.join(self._workdir, directory))

    def _require(self, command: str, directory: str, failure: str) -> None:
        result = self.exec(command, env={"DIRECTORY": directory})
        if result.exit_code != 0:
            raise TransferError(f"{failure}: {_reason(result)}")

    def _require_not_stopped(self) -> None:
        if self._stopped:
            raise SandboxError("The sandbox was stopped.")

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
            if cause:
                raise SandboxError(cause) from error
            raise


def _reason(result: ExecResult) -> str:
    return printable(tail(result.output, 500)) or f"status {result.exit_code}"
