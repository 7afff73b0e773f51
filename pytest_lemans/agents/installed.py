"""Agents that run inside the sandbox."""

import posixpath
import re
import shlex
import socket
import tarfile
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from miniswen.provider.faults import MODELS_OWN, ProviderError, explained, kind_of_error
from pytest_lemans.agents.protocol import AgentContext, AgentResponse
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import SandboxError
from pytest_lemans.results.files import json_object
from pytest_lemans.sandboxes.common import empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import INSTALL_DIRECTORY, Sandbox
from pytest_lemans.text import one_line

# A port on the sandbox's loopback that leads to the gateway, under any network policy.

_MOST_CONNECTIONS = 64
_CHUNK = 65536


class GatewayPort:
    def __init__(self, sandbox: Sandbox, gateway_socket: str) -> None:
        self._gateway_socket = gateway_socket
        self._lock = threading.Lock()
        self._pairs: set[tuple[socket.socket, socket.socket]] = set()
        self._closed = False
        self.number = sandbox.listen(self._serve)

    def close(self) -> None:
        """Cut every connection, and turn away new ones. The port itself lasts as long as the sandbox."""
        with self._lock:
            self._closed = True
            for pair in self._pairs:
                _cut(*pair)

    def _serve(self, inside: socket.socket) -> None:
        with self._lock, suppress(OSError, RuntimeError):
            if not self._closed and len(self._pairs) < _MOST_CONNECTIONS:
                pair = (inside, socket.socket(socket.AF_UNIX))
                threading.Thread(target=self._join, args=pair, daemon=True).start()
                self._pairs.add(pair)
                return
        inside.close()

    def _join(self, inside: socket.socket, gateway: socket.socket) -> None:
        with suppress(OSError, RuntimeError):
            inside.settimeout(None)
            gateway.connect(self._gateway_socket)
            requests = threading.Thread(target=_copy, args=(inside, gateway), daemon=True)
            requests.start()
            _copy(gateway, inside)
            with suppress(OSError):
                inside.shutdown(socket.SHUT_RD)
            requests.join()
        with self._lock:
            self._pairs.discard((inside, gateway))
            inside.close()
            gateway.close()


def _copy(source: socket.socket, target: socket.socket) -> None:
    try:
        while chunk := source.recv(_CHUNK):
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        _cut(source, target)


def _cut(*connections: socket.socket) -> None:
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


# What agents that run inside the sandbox share: their program, their way to the gateway, and their output.

AGENT_DIRECTORY = "/var/lib/lemans/agent"
"""Outside the workdir and writable on every backend. It lasts through the steps of a trial."""
INPUT_DIRECTORY = f"{AGENT_DIRECTORY}/input"
OUTPUT_DIRECTORY = f"{AGENT_DIRECTORY}/output"

HOST_PROGRAMS = f"{INSTALL_DIRECTORY}/host"
"""Where the trials of a run share what was uploaded once."""

SERVER_START_TIMEOUT = 120
"""For an MCP server, which may first download itself."""

_START_TIMEOUT = 120
_OUT_OF_QUOTA = re.compile(
    r"(hit|reached) your( [\w']+){0,3} limit|usage[ _]limit|out of (extra usage|(usage )?credits)", re.IGNORECASE
)


@dataclass(frozen=True)
class Program:
    path: str
    """Inside the sandbox."""
    version: str


@dataclass(frozen=True)
class ProgramRun:
    exit_code: int
    timed_out: bool
    stdout: bytes
    stderr: str
    files: Mapping[str, bytes]
    """What else the program wrote to OUTPUT_DIRECTORY."""
    lost: str | None = None
    """Why `stdout` and `files` are empty, if the agent removed them or made them too large."""

    def events(self) -> list[dict[str, Any]]:
        """The JSON objects of `stdout`, one a line. A line that is cut off or holds anything else is passed over."""
        return [event for line in self.stdout.splitlines() if (event := json_object(line))]


@contextmanager
def gateway_url(context: AgentContext) -> Iterator[str]:
    """`http://127.0.0.1:PORT`, at which the sandbox reaches the gateway until the block ends."""
    assert context.grant is not None
    port = GatewayPort(context.sandbox, context.grant.socket)
    try:
        yield f"http://127.0.0.1:{port.number}"
    finally:
        port.close()


def stopped_by(words: str, model: str, *, replied: bool) -> AgentResponse:
    """The ending of a program that quotes its provider's error, for where no gateway has seen that error."""
    if is_out_of_quota(words):
        return out_of_quota(words)
    status = re.search(r"(?:API Error|status):? (\d{3})\b", words)
    error = ProviderError(one_line(words, 1000), kind_of_error(int(status[1]) if status else 0, words))
    kind, detail = explained(error, model, first_call=not replied)
    return AgentResponse("completed" if kind in MODELS_OWN else "agent_error", detail, stops_run=kind == "account")


def is_out_of_quota(words: str) -> bool:
    return _OUT_OF_QUOTA.search(words[:2000]) is not None


def out_of_quota(words: str, resets_at: object = None) -> AgentResponse:
    """`resets_at` is in seconds since 1970, if the program has told it apart from its `words`."""
    when = "Once it is reset,"
    if isinstance(resets_at, int | float) and 0 < resets_at < 2**33:
        when = f"It is reset at {datetime.fromtimestamp(resets_at, UTC):%Y-%m-%d %H:%M} UTC; then"
    detail = f"the login's quota is used up ({one_line(words, 500)}). {when} go on with --lemans-resume"
    return AgentResponse("agent_error", detail, stops_run=True)


def open_agent_directory(task: Task, sandbox: Sandbox) -> None:
    """Let the task's users keep state in AGENT_DIRECTORY. For `Agent.install`."""
    if any(task.during(step).agent.user is not None for step in task.steps):
        parent = posixpath.dirname(AGENT_DIRECTORY)
        command = f"mkdir -p {AGENT_DIRECTORY} && chmod a+x {parent} && chmod a+rwx {AGENT_DIRECTORY}"
        run_checked(sandbox, "making the agent's folder", command, cwd="/")


def renew_directories(*directories: str) -> str:
    """A command that leaves each empty and the user's own. One that holds another user's files is moved aside."""
    return "".join(
        f"({empty_directories(path)}) 2>/dev/null && [[ -O {path} ]] ||\n"
        f"    {{ mv {path} {path}.$$.$RANDOM && mkdir {path}; }} || exit\n"
        for path in directories
    )


def provide_program(sandbox: Sandbox, name: str, host_files: Mapping[str, Path], *, extra: str) -> Program:
    """The sandbox's own `name`, else `bin/NAME` of `host_files`, which the package's `extra` installs."""
    found = sandbox.exec(f"PATH={INSTALL_DIRECTORY}/bin:$PATH; type -P {shlex.quote(name)}", cwd="/")
    if found.exit_code == 0:
        return _identify(sandbox, found.output.strip().splitlines()[-1], "Mend or remove it")
    if (binary := f"bin/{name}") not in host_files:
        raise SandboxError(
            f"the sandbox has no `{name}` on its PATH, and the host has none to bring. "
            f"Install it in the image, or run: pip install 'pytest-lemans[{extra}]'"
        )
    for path in (f"{HOST_PROGRAMS}/{binary}", str(host_files[binary])):
        if sandbox.exec(f"[[ -f {shlex.quote(path)} && -x {shlex.quote(path)} ]]").exit_code == 0:
            break
    else:
        path = f"{AGENT_DIRECTORY}/{binary}"
        upload_programs(sandbox, host_files, AGENT_DIRECTORY)
    return _identify(sandbox, path, f"The host's copy needs the same system, CPU and libc; install {name} in the image")


def upload_programs(sandbox: Sandbox, programs: Mapping[str, Path], directory: str) -> None:
    """By their names in `directory`. Through a file, since they weigh hundreds of megabytes."""
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name, path in programs.items():
                member = tarfile.TarInfo(name)
                member.size, member.mode = path.stat().st_size, 0o755
                with path.open("rb") as content:
                    archive.addfile(member, content)
        file.seek(0)
        sandbox.upload(file, directory)


def _identify(sandbox: Sandbox, path: str, fix: str) -> Program:
    ran = sandbox.exec(f"{shlex.quote(path)} --version", timeout=_START_TIMEOUT, cwd="/")
    if ran.exit_code != 0:
        reason = one_line(ran.output) or f"status {ran.exit_code}"
        raise SandboxError(f"{one_line(path)} does not run in the sandbox ({reason}). {fix}.")
    version = re.search(r"\d{1,9}\.\d{1,9}[\w.+-]{0,40}", ran.output, re.ASCII)
    return Program(path, version.group() if version else "unknown")
