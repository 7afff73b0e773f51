"""One running local sandbox."""

import math
import os
import posixpath
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.sandboxes.base import BaseSandbox, failure_reason, unknown_user
from pytest_lemans.sandboxes.cores import CoreLease
from pytest_lemans.sandboxes.egress.proxy import EgressProxy, proxy_variables
from pytest_lemans.sandboxes.local.bubblewrap import server_command
from pytest_lemans.sandboxes.local.connection import Connection
from pytest_lemans.sandboxes.local.disk import DiskWatch
from pytest_lemans.sandboxes.local.layout import plan_layout
from pytest_lemans.sandboxes.local.listener import Listener
from pytest_lemans.sandboxes.local.scratch import create_scratch, remove_tree
from pytest_lemans.sandboxes.local.system import SYSTEM_PATH, USER, base_environment
from pytest_lemans.sandboxes.local.terminal import LocalTerminal
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, ExecResult, SandboxSpec
from pytest_lemans.sandboxes.terminal import Terminal, TerminalSpec
from pytest_lemans.text import printable, tail

_TRANSFER_TIMEOUT = 600.0
_EXIT_PATIENCE = 2.0
_KILL_PATIENCE = 30.0
_LOG_LIMIT = 4000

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
_FILE_CHANGED_WHILE_READ = 1


class LocalSandbox(BaseSandbox):
    image_id = None

    def __init__(self, spec: SandboxSpec) -> None:
        self._layout = plan_layout(spec)
        super().__init__(str(self._layout.workdir))
        self._environment = base_environment(spec.host_paths)
        self._proxy = EgressProxy(spec.environment.network)
        self._listeners: list[Listener] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._server_pid: int | None = None
        try:
            self._connection = Connection()
            self._scratch = create_scratch(spec.labels)
        except OSError as error:
            raise SandboxError(f"The sandbox did not start: {error}") from error
        self._disk = DiskWatch(self._scratch.parent)
        resources = spec.environment.resources
        self._lease = CoreLease(os.sched_getaffinity(0), math.ceil(resources.cpus or 0))
        try:
            with self._failing_as("The sandbox did not start"):
                self._launch()
                self._connection.limit(self._lease.cores, resources.memory)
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
            command = "echo bash: a command cannot hold a NUL byte; exit 126"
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
        with self._failing_as("The sandbox failed"), tempfile.TemporaryFile() as file:
            result = self._transfer(_PACK, directory, file, KILOBYTES=str(limit // 1024 + 1))
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise TransferError(f"Cannot copy {directory}: it exceeds the limit of {limit} bytes.")
            if result.exit_code not in (0, _FILE_CHANGED_WHILE_READ):
                raise TransferError(f"Cannot copy {directory}: {failure_reason(result)}")
            for offset in range(0, size, 65536):
                archive.write(os.pread(file.fileno(), min(65536, size - offset), offset))

    def switch_network(self, policy: Network) -> None:
        self._proxy.switch(policy)
        with self._failing_as("The sandbox is not running"):
            # Only an answer shows that the server lives: bubblewrap outlasts it for a moment.
            self._connection.open_port().close()

    def refused_hosts(self) -> list[str]:
        return self._proxy.refused_hosts()

    def memory_kills(self) -> int:
        return self._connection.memory_kills()

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        with self._failing_as("The sandbox failed"):
            return self._listen(serve)

    def stop(self) -> None:
        with self._stopping, suppress(OSError, subprocess.TimeoutExpired):
            self._stopped = True
            self._lease.release()
            self._disk.close()
            self._connection.close()
            self._proxy.close()
            while self._listeners:
                self._listeners.pop().close()
            if self._process:
                self._await_exit(self._process)
            remove_tree(self._scratch)

    def _launch(self) -> None:
        control = self._connection.server_end.fileno()
        # No --die-with-parent, which fires when the starting thread ends: the server watches its socket instead.
        with (
            server_command(self._layout, self._scratch, control) as (command, descriptors),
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
            raise SandboxError(f"{summary}: {self._last_words() or error}") from error

    def _last_words(self) -> str:
        try:
            with open(self._scratch / "log", "rb") as log:
                return printable(tail(log.read(_LOG_LIMIT).decode(errors="replace")))
        except OSError:
            return ""
