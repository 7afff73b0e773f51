"""A running Docker sandbox, and commands in it."""

import itertools
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import IO, Any, Self

from docker import APIClient
from docker.errors import APIError

from miniswen.output import OutputBuffer
from pytest_lemans.bench.task import FROM_IMAGE, Network
from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.results.files import COMPLAINT, room_at
from pytest_lemans.sandboxes.archive import owned_by_root, repack
from pytest_lemans.sandboxes.common import (
    FIRST_MARK,
    BaseSandbox,
    StorageWatch,
    bash_script,
    entering,
    failure_reason,
    functions,
    invocation,
    prepare_folders,
    unknown_user,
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
from pytest_lemans.sandboxes.docker.engine import FRAME_HEADER, STDOUT, connect, engine_errors, inspect_image
from pytest_lemans.sandboxes.docker.images import image_for
from pytest_lemans.sandboxes.docker.network import ContainerNetwork
from pytest_lemans.sandboxes.docker.usage import CpuMeter, balancer_of
from pytest_lemans.sandboxes.protocol import (
    DEFAULT_TIMEOUT,
    TIMEOUT_EXIT_CODE,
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
from pytest_lemans.text import printable, tail

# The connection to one shell inside a container.

_CHUNK = 65536
_REPORT_WIDTH, _KILLS_WIDTH = 4, 5
_SEND_TIMEOUT = 120.0

# The script comes through standard input, which has no size limit and is hidden from `ps` and `pkill -f`.
# With -p, this shell skips the image's BASH_ENV.
_SHELL = ["bash", "-pc", 'LC_ALL=C read -rN "$1" && eval "$REPLY"', "bash"]


class Channel:
    """Sends a script, then separates its reports (see scripts/command.sh) from its output."""

    def __init__(self, api: APIClient, container: str, script: str, user: str) -> None:
        self._token = secrets.token_hex(16).encode()
        self._script = b"lemans_token=%s\n%s" % (self._token, script.encode(errors="replace"))
        self._output = OutputBuffer()
        self._frames = bytearray()
        self._unsorted = bytearray()
        self.memory_kills = 0
        """The container's, as of the latest report."""
        # The engine starts nothing in a folder that has been removed, as the image's own may have been.
        command = [*_SHELL, str(len(self._script))]
        self.exec_id = api.exec_create(container, command, stdin=True, user=user, workdir="/")["Id"]
        self._stream: Any = api.exec_start(self.exec_id, socket=True)
        # The SDK returns a read-only wrapper for a plain connection, and the socket itself for any other.
        self._socket: Any = getattr(self._stream, "_sock", self._stream)

    def __enter__(self) -> Self:
        self.send(self._script)
        return self

    def __exit__(self, *_: object) -> None:
        self.interrupt()
        with suppress(OSError):
            self._stream._response.close()
            self._socket.close()

    def send(self, data: bytes) -> None:
        """A failure shows in the next `report`."""
        with suppress(OSError):
            self._socket.settimeout(_SEND_TIMEOUT)
            self._socket.sendall(data)

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def report(self, deadline: float) -> str | None:
        """The next report, or None if the connection has ended. Raises `TimeoutError` at the deadline."""
        length = len(self._token) + _REPORT_WIDTH + _KILLS_WIDTH
        while True:
            start = self._unsorted.find(self._token)
            self._keep(start if start >= 0 else max(0, len(self._unsorted) - length))
            if start >= 0 and len(self._unsorted) >= length:
                report = self._unsorted[len(self._token) : length - _KILLS_WIDTH]
                if (kills := self._unsorted[length - _KILLS_WIDTH : length].strip()).isdigit():
                    self.memory_kills = int(kills)
                del self._unsorted[:length]
                return report.decode(errors="replace").strip()
            if not self._receive(deadline):
                self._keep(len(self._unsorted))
                return None

    def output(self) -> str:
        """All that came before the latest report."""
        return self._output.text()

    def flush(self) -> None:
        """Count what was held back as output, once no further report is expected."""
        self._keep(len(self._unsorted))

    def _keep(self, size: int) -> None:
        self._output.write(bytes(self._unsorted[:size]))
        del self._unsorted[:size]

    def _receive(self, deadline: float) -> bool:
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError
        try:
            self._socket.settimeout(remaining)
            chunk = self._socket.recv(_CHUNK)
        except TimeoutError:
            raise
        except OSError:
            return False
        self._frames += chunk
        while len(self._frames) >= FRAME_HEADER.size:
            stream, size = FRAME_HEADER.unpack_from(self._frames)
            end = FRAME_HEADER.size + size
            if len(self._frames) < end:
                break
            # The command's two streams are merged; the other one holds the wrapper's remarks, such as "Killed".
            if stream == STDOUT:
                self._unsorted += self._frames[FRAME_HEADER.size : end]
            del self._frames[:end]
        return bool(chunk)


# Runs commands in a container, and ends those that time out.

_ENGINE_PATIENCE = 120.0
_WATCHER_PATIENCE = 10.0
_KILLED = 137
_NO_SUCH_USER = re.compile("unable to find (user|group)")


class ContainerShell:
    def __init__(self, api: APIClient, container: str) -> None:
        self._api = api
        self._container = container
        self.memory_kills = 0
        self._marks = itertools.count(FIRST_MARK)
        self._channels: set[Channel] = set()
        # Two killers at once would freeze each other.
        self._killing = threading.Lock()

    def run(self, command: str, timeout: float, env: Mapping[str, str], enter: str, user: str) -> ExecResult:
        began, mark = time.monotonic(), next(self._marks)
        with self._open(f"{invocation(command, mark, env, enter)}\nlemans_run", user) as channel:
            try:
                # The clock starts here, so that a busy engine does not use up the command's time.
                report = channel.report(time.monotonic() + timeout)
            except TimeoutError:
                self._kill(channel, mark, user)
                return ExecResult(TIMEOUT_EXIT_CODE, channel.output(), time.monotonic() - began, timed_out=True)
            channel.send(b"\n")
        duration = time.monotonic() - began
        exit_code = int(report) if report and report.isdecimal() else None
        if exit_code is None or exit_code == _KILLED:
            self._prove_alive()
        if exit_code is None:
            exit_code = self._status_of_killed_wrapper(channel)
        return ExecResult(exit_code, channel.output(), duration)

    def interrupt(self) -> None:
        for channel in self._channels.copy():
            channel.interrupt()

    def _lacks(self, user: str) -> bool:
        """The engine may close the connection before it has said so."""
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", user.partition(":")[0]):
            return False
        return self.run(f"id -u {user.partition(':')[0]}", _ENGINE_PATIENCE, {}, ":", ROOT).exit_code == 1

    @contextmanager
    def _open(self, lines: str, user: str = ROOT) -> Iterator[Channel]:
        """A shell that runs `lines`, once they have made their first report."""
        with engine_errors("running a command"):
            try:
                script = f"{functions()}{bash_script(__file__, 'command')}\n{lines}\n"
                channel = Channel(self._api, self._container, script, user)
            except APIError as error:
                # Newer engines look the user up before they start anything.
                if _NO_SUCH_USER.search(str(error)):
                    raise unknown_user(user) from error
                raise
        self._channels.add(channel)
        try:
            with channel:
                try:
                    report = channel.report(time.monotonic() + _ENGINE_PATIENCE)
                except TimeoutError:
                    raise SandboxError(f"The container did not answer in {_ENGINE_PATIENCE:.0f} seconds.") from None
                if report is None:
                    reason = printable(tail(channel.output(), 500)) or "the engine closed the connection."
                    if _NO_SUCH_USER.search(reason) or self._lacks(user):
                        raise unknown_user(user)
                    raise SandboxError(f"The container could not start bash: {reason}")
                yield channel
        finally:
            self._channels.discard(channel)
            self.memory_kills = max(self.memory_kills, channel.memory_kills)

    def _kill(self, channel: Channel, mark: int, user: str) -> None:
        with self._killing:
            channel.send(b"kill\n")
            if not _watcher_has_killed(channel):
                # The command has killed or frozen its watcher.
                channel.flush()
            elif user == ROOT:
                return
            # Another user's watcher cannot kill what sudo or a setuid program started.
            with self._open(f"lemans_kill_marked {mark}; lemans_report dead"):
                pass

    def _prove_alive(self) -> None:
        """A dying container looks like a killed command, and the engine lists it as running a little longer."""
        with self._open("lemans_report go"):
            pass

    def _status_of_killed_wrapper(self, channel: Channel) -> int:
        with engine_errors("reading a command's exit code"):
            state = self._api.exec_inspect(channel.exec_id)
        if state["Running"] or not state["ExitCode"]:
            raise SandboxError("The connection to the Docker engine broke during a command.")
        return int(state["ExitCode"])


def _watcher_has_killed(channel: Channel) -> bool:
    deadline = time.monotonic() + _WATCHER_PATIENCE
    with suppress(TimeoutError):
        while report := channel.report(deadline):
            if report == "dead":
                return True
    return False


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
            # The SDK returns a read-only wrapper for a plain connection, and the socket itself for any other.
            self._socket: Any = getattr(self._stream, "_sock", self._stream)
            self._socket.settimeout(None)
        if spec.size:
            self.resize(spec.size)
        self.write(b"\n")

    def read(self) -> bytes:
        try:
            if not self._framed:
                return bytes(self._socket.recv(_CHUNK))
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
        if state["ExitCode"] == _KILLED:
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
        self._default_directory = self._image_config.get("WorkingDir") or "/"
        super().__init__(environment.workdir or self._default_directory)
        self._shell = ContainerShell(self._api, self._name)
        self._archives = Archives(self._api, self._name, self._require_not_stopped)
        self._changes = ContainerChanges(self._api, self._name, spec, ContainerShell, self._require_not_stopped)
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

    @cached_property
    def _image_config(self) -> Mapping[str, Any]:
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
