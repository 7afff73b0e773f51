"""A running Docker sandbox, and commands in it."""

import secrets
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

from docker import APIClient

from pytest_lemans.bench.task import FROM_IMAGE, Network
from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.results.files import COMPLAINT, room_at
from pytest_lemans.sandboxes.archive import owned_by_root, repack
from pytest_lemans.sandboxes.common import (
    BaseSandbox,
    StorageWatch,
    entering,
    failure_reason,
    prepare_folders,
)
from pytest_lemans.sandboxes.docker.changes import ContainerChanges
from pytest_lemans.sandboxes.docker.container import (
    OUT_OF_MEMORY,
    ROOT,
    Archives,
    cause_of_death,
    engine_disk,
    engine_facts,
    inspect_fate,
    labels_for,
    lease_cores,
    lengthen_life,
    remove_container,
    require_room,
    room_probe,
    run_container,
    size_of,
)
from pytest_lemans.sandboxes.docker.engine import FRAME_HEADER, connect, engine_errors, inspect_image, socket_of
from pytest_lemans.sandboxes.docker.images import image_for
from pytest_lemans.sandboxes.docker.network import ContainerNetwork
from pytest_lemans.sandboxes.docker.shell import CHUNK, KILLED, ContainerShell
from pytest_lemans.sandboxes.docker.usage import CpuMeter, balancer_of
from pytest_lemans.sandboxes.protocol import (
    DEFAULT_TIMEOUT,
    DiskFull,
    ExecResult,
    Fate,
    ImageVariables,
    SandboxSpec,
    Wrecked,
)
from pytest_lemans.sandboxes.relay import receive_exactly
from pytest_lemans.sandboxes.startup import start_up
from pytest_lemans.sandboxes.terminal import Terminal, TerminalSpec, WindowSize

# A command in a container that the user talks to. The engine makes its pseudo-terminal.

_EXIT_PATIENCE = 10.0
_DEATH_NOTICE_DELAY = 1.0
# It waits for a line: the SDK loses output that arrives with the engine's answer, and the window has no size yet.
_TERMINAL_SHELL = ["bash", "-pc", 'read -r; unset LEMANS_INIT; exec -a bash "$BASH" -c "$1" 2>&1', "bash"]
# Detaching cannot be turned off, and the usual keys would hold back every Ctrl-P.
_KEYS_NOBODY_TYPES = "ctrl-@,ctrl-^,ctrl-],ctrl-_,ctrl-^,ctrl-@"


class DockerTerminal:
    def __init__(
        self, api: APIClient, container: str, spec: TerminalSpec, variables: Mapping[str, str], user: str
    ) -> None:
        self._api = api
        self._container = container
        self._framed = spec.size is None
        with engine_errors("opening a terminal"):
            self._id = api.exec_create(
                container,
                [*_TERMINAL_SHELL, spec.command],
                stdin=True,
                tty=not self._framed,
                user=user,
                environment={**variables, **spec.env},
                workdir=spec.cwd,
                detach_keys=_KEYS_NOBODY_TYPES,
            )["Id"]
            self._stream: Any = api.exec_start(self._id, tty=not self._framed, socket=True)
            self._socket = socket_of(self._stream)
            self._socket.settimeout(None)
        if spec.size:
            self.resize(spec.size)
        self.write(b"\n")

    def read(self) -> bytes:
        try:
            if not self._framed:
                return bytes(self._socket.recv(CHUNK))
            while len(header := receive_exactly(self._socket, FRAME_HEADER.size)) == FRAME_HEADER.size:
                if data := receive_exactly(self._socket, FRAME_HEADER.unpack(header)[1]):
                    return data
        except OSError:
            pass
        return b""

    def write(self, data: bytes) -> None:
        with suppress(OSError):
            self._socket.sendall(data)

    def end_input(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def resize(self, size: WindowSize) -> None:
        with suppress(SandboxError), engine_errors("resizing the terminal"):
            self._api.exec_resize(self._id, height=size.rows, width=size.columns)

    def wait(self) -> int:
        deadline = time.monotonic() + _EXIT_PATIENCE
        with engine_errors("reading the shell's exit code"):
            while (state := self._api.exec_inspect(self._id))["Running"]:
                if time.monotonic() > deadline:
                    raise SandboxError("The connection to the Docker engine broke.")
                time.sleep(0.05)
        if state["ExitCode"] == KILLED:
            # A dying container looks like a killed shell, and the engine lists it as running a little longer.
            time.sleep(_DEATH_NOTICE_DELAY)
            if cause := cause_of_death(self._api, self._container):
                raise SandboxError(cause)
        return int(state["ExitCode"])

    def close(self) -> None:
        with suppress(OSError):
            self._stream._response.close()
            self._socket.close()


# One running Docker sandbox.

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
        self._image_config = self._read_image_config()
        self._default_directory = self._image_config.get("WorkingDir") or "/"
        super().__init__(environment.workdir or self._default_directory)
        self._shell = ContainerShell(self._api, self._name)
        self._is_a_copy = spec.image_variables is not None
        self._archives = Archives(self._api, self._name, self._require_not_stopped)
        self._changes = ContainerChanges(self._api, self._name, spec, self._require_not_stopped)
        joined = spec.network_of if isinstance(spec.network_of, ContainerNetwork) else None
        self._owns_network = joined is None
        self._network = joined or ContainerNetwork(self._api, spec, labels_for(spec))
        disk = engine_disk(self._api)
        self._storage = StorageWatch(
            environment.resources.storage,
            lambda: room_at(disk).free_bytes,
            lambda: size_of(self._api, self._name),
            self._kill,
        )
        self._fate: Fate | None = None
        self.image_variables: ImageVariables = {}
        self._meter = CpuMeter(self._api, self._name)
        self._balancer = balancer_of(self._api, engine_facts(self._api)["NCPU"])
        self._owed_seconds = 0.0
        self._lease = lease_cores(self._api, environment.resources)
        try:
            network = joined.guest_config() if joined else self._network.host_config()
            if run_container(self._api, self._name, self.image_id, spec, network, self._lease.cores):
                self._balancer.add(self._name, self._meter, self._lease.cores)
            if self._owns_network:
                with self._explaining():
                    self._network.attach(self._name)
            self._prepare(spec)
            self.image_variables = start_up(self, self._image_config, spec)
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
                command, timeout, {**self._variables(user), **(env or {})}, enter, self._account(user)
            )
            self._storage.look()
            if self._storage.exceeded:
                raise Wrecked(self._storage.exceeded)
            if COMPLAINT in result.output:
                probed = self._shell.run(room_probe(self._workdir), DEFAULT_TIMEOUT, {}, ":", ROOT)
                require_room(probed.output, complained=True)
        return result

    def open_terminal(self, spec: TerminalSpec) -> Terminal:
        self._shell.keep_none()
        with self._explaining():
            return DockerTerminal(self._api, self._name, spec, self._variables(spec.user), self._account(spec.user))

    def upload(self, archive: IO[bytes], directory: str) -> None:
        path = self._absolute(directory)
        self._require(_MAKE_DIRECTORY, path, f"Cannot copy files into {directory}")
        with self._explaining(), owned_by_root(archive, path) as sent:
            self._archives.put(sent, path)

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        path = self._absolute(directory)
        self._require(_REQUIRE_REAL_DIRECTORY, path, f"Cannot copy {directory}")
        with self._explaining(), self._archives.get(f"{path.rstrip('/')}/.", limit) as received:
            repack(received, archive, path, limit)

    def save_changes(self, archive: IO[bytes], *, limit: int) -> list[str]:
        with self._explaining():
            return self._changes.save(archive, limit)

    def load_changes(self, archive: IO[bytes]) -> None:
        with self._explaining():
            self._archives.put(archive, "/")

    def network(self) -> ContainerNetwork:
        return self._network

    def switch_network(self, policy: Network) -> None:
        with self._explaining():
            self._network.switch(policy)
        self._require_alive()

    def limit_storage(self) -> None:
        # An agent's turn begins. Its processes are told from the task's by listings, which a lasting shell would upset.
        if not self._is_a_copy:
            self._shell.keep_none()
        with self._explaining():
            self._storage.begin()

    def fate(self) -> Fate:
        if not self._stopped:
            with suppress(SandboxError):
                return self._look()
        return self._fate or Fate("failed")

    def refused_hosts(self) -> list[str]:
        return self._network.refused_hosts()

    def memory_kills(self) -> int:
        return self._shell.memory_kills

    def cpu_seconds(self) -> float | None:
        return self._meter.seconds()

    def prolong(self, seconds: float) -> None:
        self._owed_seconds += seconds
        if self._owed_seconds > 0:
            with suppress(SandboxError):
                self._owed_seconds -= lengthen_life(self._api, self._mortal_containers(), self._owed_seconds)

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        with self._explaining():
            return self._network.listen(serve)

    def stop(self) -> None:
        with self._stopping:
            self._stopped = True
            self._storage.close()
            self._balancer.discard(self._name)
            self._shell.interrupt()
            # What cannot be removed now keeps its labels, and is found as a leftover.
            with suppress(SandboxError, OSError):
                if self._owns_network:
                    self._network.close()
            with suppress(SandboxError):
                self._changes.close()
            with suppress(SandboxError):
                remove_container(self._api, self._name)
                if self._owns_network:
                    self._network.remove()
            self._lease.release()

    def _read_image_config(self) -> Mapping[str, Any]:
        if not (image := inspect_image(self.image_id)):
            raise SandboxError(f"The image {self.image_id} was removed from the engine.")
        return image.get("Config") or {}

    def _mortal_containers(self) -> list[str]:
        """Those that end at `sandbox_ttl`."""
        return [self._name, *self._changes.containers()]

    def _variables(self, user: str | None) -> dict[str, str]:
        return {**self.image_variables.get(user, {}), **self._network.variables()}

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
            if not self._look().cause and not isinstance(error, TransferError):
                time.sleep(_DEATH_NOTICE_DELAY)
            self._require_alive(error)
            if isinstance(error, DiskFull):
                self._fate = Fate("failed")
            raise

    def _require_alive(self, error: SandboxError | None = None) -> None:
        if (fate := self._look()).cause:
            raise (Wrecked if fate.state == "wrecked" else SandboxError)(fate.cause) from error

    def _look(self) -> Fate:
        """The first ending stands, and so does the machine's part in it."""
        # A removal begins with a kill, so a later look may know more.
        if self._fate and self._fate.cause and (self._fate.state != "killed" or self._fate.cause == OUT_OF_MEMORY):
            return self._fate
        exceeded = self._storage.exceeded
        fate = Fate("wrecked", exceeded) if exceeded else inspect_fate(self._api, self._name)
        if fate.cause == OUT_OF_MEMORY:
            # The engine's mark stays from any earlier kill, so it says nothing of what ended the container after one.
            if fate.state == "wrecked" and self._shell.memory_kills:
                fate = fate._replace(state="killed")
            self._shell.memory_kills += 1
        if self._fate and not exceeded:
            fate = fate._replace(state=self._fate.state)
        if fate.cause:
            self._fate = fate
        return fate

    def _kill(self) -> None:
        with engine_errors("stopping the container"):
            self._api.kill(self._name)
