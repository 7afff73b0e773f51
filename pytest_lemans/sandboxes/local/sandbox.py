"""A running local sandbox, and what it holds on the host."""

import fcntl
import json
import math
import os
import posixpath
import re
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.results.files import COMPLAINT, room_at
from pytest_lemans.sandboxes.common import (
    FAULT_STATUSES,
    REFUSE_NUL,
    BaseSandbox,
    CoreLease,
    StorageWatch,
    failure_reason,
    pause_before_filling,
    unknown_user,
)
from pytest_lemans.sandboxes.egress.proxy import EgressProxy, proxy_variables
from pytest_lemans.sandboxes.local.bubblewrap import server_command
from pytest_lemans.sandboxes.local.commands import Connection, LocalTerminal
from pytest_lemans.sandboxes.local.mounts import SYSTEM_PATH, USER, Layouts, base_environment
from pytest_lemans.sandboxes.protocol import (
    DEFAULT_TIMEOUT,
    DiskFull,
    ExecResult,
    Fate,
    SandboxSpec,
    SharedFolder,
    Wrecked,
)
from pytest_lemans.sandboxes.terminal import Terminal, TerminalSpec
from pytest_lemans.text import printable, tail

# The host folder that holds everything one sandbox writes.

PREFIX = "lemans-local-"
LABELS_FILE = "labels.json"

_OPEN_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _create_scratch(labels: Mapping[str, str]) -> Path:
    """The name holds the owner's pid, and the labels lie where the sandbox cannot reach them."""
    scratch = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{os.getpid()}-")).resolve()
    try:
        (scratch / LABELS_FILE).write_text(json.dumps(dict(labels)))
    except BaseException:
        remove_tree(scratch)
        raise
    return scratch


def remove_tree(root: Path) -> None:
    """Remove a tree of any depth and any modes, following no link. Nothing may be running in it.

    `shutil.rmtree` recurses and holds a descriptor for each level, so a deep tree defeats it.
    """
    current = os.open(root, _OPEN_DIRECTORY)
    try:
        levels = [_remove_files(current)]
        while levels[0]:
            if levels[-1]:
                os.chmod(levels[-1][-1], stat.S_IRWXU, dir_fd=current)
                current = _move(current, levels[-1][-1])
                levels.append(_remove_files(current))
            else:
                levels.pop()
                current = _move(current, "..")
                os.rmdir(levels[-1].pop(), dir_fd=current)
    finally:
        os.close(current)
    os.rmdir(root)


def _remove_files(directory: int) -> list[str]:
    """Return the names of the folders that remain."""
    folders = []
    for entry in list(os.scandir(directory)):
        if entry.is_dir(follow_symlinks=False):
            folders.append(entry.name)
        else:
            os.unlink(entry.name, dir_fd=directory)
    return folders


def _move(directory: int, name: str) -> int:
    entered = os.open(name, _OPEN_DIRECTORY, dir_fd=directory)
    os.close(directory)
    return entered


# Watches the disk that sandboxes share with the host.
#
# A write that fails for want of room looks like the agent's mistake or a failed test, and may leave no trace.


class DiskWatch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.was_full = False
        self._was_low = False
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def require_room(self, output: str) -> None:
        """Raise if the disk has ever been full. `output` is that of the command which has just ended."""
        self._look()
        if self._was_low and COMPLAINT in output:
            self.was_full = True
        if self.was_full:
            raise DiskFull(
                f"The disk that holds {self._folder} was full while the sandbox ran. Make room, or set TMPDIR."
            )

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(pause_before_filling(self._look())):
            pass

    def _look(self) -> float:
        room = room_at(self._folder)
        if room.full:
            self.was_full = True
        if room.low:
            self._was_low = True
        return room.free_bytes


# Accepts, on the host, the connections to a port that was opened inside a sandbox.

_PAUSE_AFTER_FAILURE = 0.05


class Listener:
    def __init__(self, listening: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self.port: int = listening.getsockname()[1]
        self._listening = listening
        self._serve = serve
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        # Closing alone would not wake the thread.
        with suppress(OSError):
            self._listening.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listening.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                self._serve(self._listening.accept()[0])
            except OSError:
                self._closed.wait(_PAUSE_AFTER_FAILURE)


# A sandbox has its own cores for life, but runs a command on others if fewer commands run there.


class Cores:
    def __init__(self, count: int, pin: Callable[[list[int]], None]) -> None:
        self._available, self._count, self._pin = os.sched_getaffinity(0), count, pin
        self._lock = threading.Lock()
        self._commands = 0
        self._own = CoreLease(self._available, count)
        self._lease = CoreLease((), 0)
        self._pinned: list[int] = []

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            with self._lock:
                self._commands += 1
                if self._commands == 1:
                    self._lease = CoreLease(self._available, self._count, self._own.cores, seats="busy-cores")
                if self._lease.cores != self._pinned:
                    self._pin(self._lease.cores)
                    self._pinned = self._lease.cores
            yield
        finally:
            with self._lock:
                self._commands -= 1
                if not self._commands:
                    self._lease.release()

    def release(self) -> None:
        self._own.release()


# One running local sandbox.

_TRANSFER_TIMEOUT = 600.0
_EXIT_PATIENCE = 2.0
_KILL_PATIENCE = 30.0
_LOG_LIMIT = 4000
_SHORTAGE = re.compile(r"MemoryError|\[Errno (11|12|23|28)\]")
"""Of memory, processes, open files or room, which may be the whole machine's."""

# Transfers run inside the sandbox, so no link or `..` can lead them to the host. Standard input is the archive.
_UNPACK = """
[[ -d $DIRECTORY ]] || mkdir -p -- "$DIRECTORY" || exit
cd -- "$DIRECTORY" && exec tar -xpf - --no-same-owner
"""
_PACK = """
cd -P -- "$DIRECTORY" || exit 2
[[ $PWD == "$DIRECTORY" && -r . ]] || { echo "it is behind a link, or unreadable"; exit 2; }
ulimit -c 0 -f "$KILOBYTES" 2>/dev/null
shopt -s dotglob nullglob
exec 3>&0
for name in *; do printf '%s\\0' "$name"; done | tar -cf - --hard-dereference --null -T - >&3
"""
_PACK_CHANGES = 'ulimit -c 0 -f "$KILOBYTES" 2>/dev/null; exec tar -cf - --anchored --no-wildcards {} -- {} >&0'
_FILE_CHANGED_WHILE_READ = 1
_NETWORK_OF_SOCKET = 0x894C
_OWNER_OF_NAMESPACE = 0xB701


class LocalSandbox(BaseSandbox):
    image_id = None

    def __init__(self, spec: SandboxSpec, built: SharedFolder | None = None, layouts: Layouts | None = None) -> None:
        self._layout = (layouts or Layouts()).of(spec, built)
        super().__init__(str(self._layout.workdir))
        self._environment = base_environment(spec.host_paths, built=built is not None)
        self._proxy = EgressProxy(spec.environment.network)
        self._listeners: list[Listener] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._server_pid: int | None = None
        try:
            self._connection = Connection()
            self._scratch = _create_scratch(spec.labels)
        except OSError as error:
            raise SandboxError(f"The sandbox did not start: {error}") from error
        self._disk = DiskWatch(self._scratch.parent)
        resources = spec.environment.resources
        self._storage = StorageWatch(
            resources.storage, lambda: room_at(self._scratch.parent).free_bytes, self._used, self._connection.close
        )
        self._fate = Fate("failed")
        self._cores = Cores(math.ceil(resources.cpus or 0), self._connection.pin)
        self._cpu_seconds = 0.0
        try:
            neighbour = spec.network_of if isinstance(spec.network_of, LocalSandbox) else None
            with self._failing_as("The sandbox did not start"), ExitStack() as held:
                self._launch(held.enter_context(neighbour._namespaces()) if neighbour else None)
                self._connection.limit(resources.memory)
                # Set under every policy: a service started now may use a later one, and refusals get recorded.
                self._environment |= proxy_variables(self._listen(self._proxy.serve), USER)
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
        if user:
            raise unknown_user(user)
        if "\0" in command:
            # Bash would run the part before it, which may mean something else.
            command = REFUSE_NUL
        with self._failing_as("The sandbox failed"):
            return self._run(command, timeout, env or {}, cwd)

    def open_terminal(self, spec: TerminalSpec) -> Terminal:
        if spec.user:
            raise unknown_user(spec.user)

        def run(command: str, stdin: IO[bytes]) -> ExecResult:
            with self._failing_as("The sandbox failed"):
                return self._run(command, math.inf, spec.env, spec.cwd, stdin)

        return LocalTerminal(spec, run)

    def upload(self, archive: IO[bytes], directory: str) -> None:
        with self._failing_as("The sandbox failed"), tempfile.TemporaryFile() as file:
            shutil.copyfileobj(archive, file)
            file.seek(0)
            result = self._transfer(_UNPACK, directory, file)
        if result.exit_code != 0:
            raise TransferError(f"Cannot copy files into {directory}: {failure_reason(result)}")

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        self._pack(_PACK, directory, archive, limit)

    def save_changes(self, archive: IO[bytes], *, limit: int) -> list[str]:
        """The system is read-only, so its tar is sound, and all that can be written was empty at the start."""
        roots, foreign = self._layout.private_folders
        names = shlex.join(str(path)[1:] for path in roots)
        pack = _PACK_CHANGES.format(shlex.join(f"--exclude={str(path)[1:]}" for path in foreign), names)
        try:
            self._pack(pack, "/", archive, limit)
        except TransferError:
            # A file that the agent locked cannot be packed.
            self.exec(f"chmod -R u+rX -- {names}", timeout=_TRANSFER_TIMEOUT, cwd="/")
            self._pack(pack, "/", archive, limit)
        return []

    def load_changes(self, archive: IO[bytes]) -> None:
        self.upload(archive, "/")

    def network(self) -> "LocalSandbox":
        return self

    def _pack(self, script: str, directory: str, archive: IO[bytes], limit: int) -> None:
        with self._failing_as("The sandbox failed"), tempfile.TemporaryFile() as file:
            result = self._transfer(script, directory, file, KILOBYTES=str(limit // 1024 + 1))
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise TransferError(f"Cannot copy {directory}: it exceeds the limit of {limit} bytes.")
            if result.exit_code not in (0, _FILE_CHANGED_WHILE_READ):
                raise TransferError(f"Cannot copy {directory}: {failure_reason(result)}")
            for offset in range(0, size, 65536):
                archive.write(os.pread(file.fileno(), min(65536, size - offset), offset))

    @contextmanager
    def _namespaces(self) -> Iterator[tuple[str, str]]:
        """Paths to its network namespace, and to the user namespace which owns that."""
        with self._failing_as("The sandbox failed"), self._connection.open_port() as port:
            network = fcntl.ioctl(port, _NETWORK_OF_SOCKET)
        with ExitStack() as descriptors:
            descriptors.callback(os.close, network)
            descriptors.callback(os.close, owner := fcntl.ioctl(network, _OWNER_OF_NAMESPACE))
            yield f"/proc/{os.getpid()}/fd/{network}", f"/proc/{os.getpid()}/fd/{owner}"

    def switch_network(self, policy: Network) -> None:
        self._proxy.switch(policy)
        with self._failing_as("The sandbox is not running"):
            # Only an answer shows that the server lives: bubblewrap outlasts it for a moment.
            self._connection.open_port().close()

    def refused_hosts(self) -> list[str]:
        return self._proxy.refused_hosts()

    def memory_kills(self) -> int:
        return self._connection.memory_kills()

    def cpu_seconds(self) -> float | None:
        try:
            # A process that nobody waits for takes its figure with it.
            self._cpu_seconds = max(self._cpu_seconds, self._connection.cpu_seconds())
        except (OSError, ValueError):
            # A server that is too crowded to answer must not look idle.
            return self._cpu_seconds if self._stopped else None
        return self._cpu_seconds

    def limit_storage(self) -> None:
        self._storage.begin()

    def fate(self) -> Fate:
        if not self._stopped:
            try:
                self._connection.open_port().close()
            except OSError:
                self._fate = self._death()
            else:
                return Fate("failed" if self._disk.was_full else "running")
        return self._fate

    def _death(self) -> Fate:
        """bubblewrap ends as its process 1 did. Nothing inside can reach bubblewrap itself, or halt that process."""
        if self._storage.exceeded:
            return Fate("wrecked", self._storage.exceeded)
        status = None
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(_EXIT_PATIENCE) if self._process and self._server_pid else None
        if status is None or status <= 0 or self._disk.was_full:
            return Fate("failed")
        words = self._last_words().rpartition("\n")[2]
        if status in FAULT_STATUSES or (status == 1 and "Error" in words and not _SHORTAGE.search(words)):
            return Fate("wrecked", f"Its process 1 broke down with status {status}. {words}".strip())
        return Fate("killed")

    def _used(self) -> int:
        """du follows no link, and copes with any depth. It fails for files that go meanwhile, and still adds up."""
        try:
            du = subprocess.run(["du", "-sxk", self._scratch], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            return 1024 * int(du.stdout.partition(b"\t")[0])
        except (OSError, ValueError) as error:
            raise SandboxError(f"The sandbox's files cannot be measured with du: {error}") from error

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        with self._failing_as("The sandbox failed"):
            return self._listen(serve)

    def stop(self) -> None:
        with self._stopping, suppress(OSError, subprocess.TimeoutExpired):
            self._stopped = True
            self._cores.release()
            self._disk.close()
            self._storage.close()
            self._connection.close()
            self._proxy.close()
            while self._listeners:
                self._listeners.pop().close()
            if self._process:
                self._await_exit(self._process)
            remove_tree(self._scratch)

    def _launch(self, network: tuple[str, str] | None) -> None:
        control = self._connection.server_end.fileno()
        # No --die-with-parent, which fires when the starting thread ends: the server watches its socket instead.
        with (
            server_command(self._layout, self._scratch, control, network) as (command, descriptors),
            open(self._scratch / "log", "wb") as log,
        ):
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                env={},
                cwd="/",
                start_new_session=True,
            )
        self._server_pid = self._connection.await_server()

    def _listen(self, serve: Callable[[socket.socket], None]) -> int:
        listening = self._connection.open_port()
        with self._stopping:
            if self._stopped:
                listening.close()
            self._require_not_stopped()
            self._listeners.append(Listener(listening, serve))
            return self._listeners[-1].port

    def _await_exit(self, process: subprocess.Popen[bytes]) -> None:
        """bubblewrap exits only once every process of the sandbox is gone."""
        try:
            process.wait(_EXIT_PATIENCE)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.kill(self._server_pid or -process.pid, signal.SIGKILL)
            process.wait(_KILL_PATIENCE)

    def _run(
        self, command: str, timeout: float, env: Mapping[str, str], cwd: str | None, stdin: IO[bytes] | None = None
    ) -> ExecResult:
        with self._cores.held():
            result = self._connection.run(
                command,
                timeout=timeout,
                environment={**self._environment, **env},
                directory=posixpath.join(self._layout.workdir, cwd or ""),
                # An agent may lock its workdir, and the harness must still be able to clean up after it.
                directory_required=cwd is not None,
                is_workdir=cwd == self._workdir,
                stdin=stdin,
            )
        self._storage.look()
        if self._storage.exceeded:
            raise Wrecked(self._storage.exceeded)
        self._disk.require_room(result.output)
        return result

    def _transfer(self, script: str, directory: str, file: IO[bytes], **variables: str) -> ExecResult:
        env = {"PATH": os.pathsep.join(SYSTEM_PATH), "DIRECTORY": self._absolute(directory), **variables}
        return self._run(script, _TRANSFER_TIMEOUT, env, "/", file)

    @contextmanager
    def _failing_as(self, summary: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._require_not_stopped()
            if (fate := self._death()).state == "wrecked":
                raise Wrecked(fate.cause) from error
            raise SandboxError(f"{summary}: {self._last_words() or error}") from error

    def _last_words(self) -> str:
        try:
            with open(self._scratch / "log", "rb") as log:
                return printable(tail(log.read(_LOG_LIMIT).decode(errors="replace")))
        except OSError:
            return ""
