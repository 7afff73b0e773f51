"""A shell in a bubblewrap jail, and its way out."""

from __future__ import annotations

import json
import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import miniswen
from miniswen.cli.shell import environment_without_keys
from miniswen.protocols import Failure, Output

# The jail's only way out: an HTTP CONNECT proxy to named hosts.

_CONNECT = re.compile(rb"CONNECT ([\w.-]{1,253}):(\d{1,5}) HTTP/1\.[01]\r\n")
_LONGEST_HEAD = 16384
_MOST_TUNNELS = 128
_CONNECT_SECONDS = 30


def _serve_tunnels(listener: socket.socket, hosts: Sequence[str]) -> None:
    """In the background, until the process ends."""
    room = threading.Semaphore(_MOST_TUNNELS)

    def serve(client: socket.socket) -> None:
        with client, suppress(OSError):
            _tunnel(client, hosts)
        room.release()

    def accept() -> None:
        while room.acquire():
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _tunnel(client: socket.socket, hosts: Sequence[str]) -> None:
    client.settimeout(_CONNECT_SECONDS)
    head = b""
    while b"\r\n\r\n" not in head:
        chunk = client.recv(_LONGEST_HEAD)
        if not chunk or len(head) > _LONGEST_HEAD:
            return
        head += chunk
    asked = _CONNECT.match(head)
    if not asked or asked[1].decode().lower() not in hosts or int(asked[2]) > 65535:
        client.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        return
    try:
        server = socket.create_connection((asked[1].decode(), int(asked[2])), _CONNECT_SECONDS)
    except (OSError, UnicodeError):
        client.sendall(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
        return
    with server:
        client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        server.sendall(head.partition(b"\r\n\r\n")[2])
        client.settimeout(None)
        server.settimeout(None)
        upload = threading.Thread(target=_copy, args=(client, server), daemon=True)
        upload.start()
        _copy(server, client)
        upload.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while chunk := source.recv(65536):
            target.sendall(chunk)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


# The `Shell` that runs commands in one bubblewrap sandbox, which lasts as long as this process.

_CODE = "/run/miniswen"
_START = f"import sys; sys.path.append({_CODE!r}); from miniswen.cli.warden import serve; serve()"
_PATIENCE = 60
_START_TRIES = 5
_LONGEST_TIMEOUT = 10**8
_LONGEST_ANSWER = 4 * 2**20
_CONFINEMENT = ("--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent", "--as-pid-1")
# Root owns the kernel's settings even without capabilities, hence the read-only /proc.
_SYSTEM = ("--ro-bind", "/", "/", "--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev")


class Jail:
    def __init__(self, workdir: str, hosts: Sequence[str]) -> None:
        """Call it from the main thread: the jail dies with the thread that started it."""
        bwrap = shutil.which("bwrap")
        if not bwrap:
            raise Failure("--jail needs Linux and bubblewrap (bwrap). Install the package bubblewrap.")
        if workdir == "/":
            raise Failure("--jail cannot have / as its workdir, which would leave nothing read-only")
        self._workdir = workdir
        python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
        command = [bwrap, *_CONFINEMENT, *_SYSTEM, *_mounts(workdir, python), "--", python, "-IS", "-c", _START]
        for _ in range(_START_TRIES):
            listener, said = self._start(command)
            # Binding / fails if a mount, such as a container's, goes away at that moment.
            if listener or "Can't bind mount" not in said:
                break
        if not listener:
            raise Failure(f"the jail did not start: {said}. It needs a system that lets bubblewrap make namespaces.")
        self._answers = self._control.makefile("rb")
        self._environment = _environment(listener, hosts)
        if self.run("test -w .", _PATIENCE, {}).exit_code:
            raise Failure(f"the jail cannot write to {workdir}. Run miniswen as the user who owns it.")

    def _start(self, command: list[str]) -> tuple[socket.socket | None, str]:
        """The socket that listens inside the jail, or else what bubblewrap said."""
        self._control, far_end = socket.socketpair()
        with far_end:
            self._process = subprocess.Popen(
                command,
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={},
                start_new_session=True,
            )
        self._control.settimeout(_PATIENCE)
        with suppress(OSError, IndexError):
            return socket.socket(fileno=socket.recv_fds(self._control, 1, 1)[1][0]), ""
        self._control.close()
        self._process.kill()
        return None, self._process.communicate()[1].decode(errors="replace").strip()[-500:]

    def run(self, command: str, timeout: float, environment: dict[str, str]) -> Output:
        request = [self._workdir, {**self._environment, **environment}, command, timeout]
        try:
            self._control.settimeout(min(timeout, _LONGEST_TIMEOUT) + _PATIENCE)
            self._control.sendall(json.dumps(request).encode() + b"\n")
            exit_code, text, timed_out = json.loads(self._answers.readline(_LONGEST_ANSWER))
            return Output(int(exit_code), str(text), bool(timed_out))
        except (OSError, ValueError, TypeError):
            raise Failure("the jail no longer answers") from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._answers.close()
        self._control.close()


def _environment(listener: socket.socket, hosts: Sequence[str]) -> dict[str, str]:
    kept = {name: value for name, value in environment_without_keys().items() if not name.upper().endswith("_PROXY")}
    kept["TMPDIR"] = "/tmp"
    if not hosts:
        listener.close()
        return kept
    proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
    _serve_tunnels(listener, hosts)
    proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1,::1"}
    return {**kept, **proxies, **{name.upper(): value for name, value in proxies.items()}}


def _mounts(workdir: str, python: str) -> list[str]:
    places = map(os.path.realpath, ("/tmp", "/var/tmp", "/run", "/root", os.path.expanduser("~")))
    private = [path for path in places if os.path.isdir(path) and path != "/"]
    mounts: dict[str, tuple[str, ...]] = dict.fromkeys(private, ("--tmpfs",))
    if os.geteuid() == 0:
        mounts.update(_covers_for_roots_secrets())
    for path in (python, os.path.realpath(os.path.join(sys.base_prefix, "lib"))):
        mounts[path] = ("--ro-bind", path)
    mounts[f"{_CODE}/miniswen"] = ("--ro-bind", str(Path(miniswen.__file__).parent))
    mounts[workdir] = ("--bind", workdir)
    return [word for path in sorted(mounts, key=Path) for word in (*mounts[path], path)]


def _covers_for_roots_secrets() -> Iterator[tuple[str, tuple[str, ...]]]:
    """For what in /etc is closed to other users, such as /etc/shadow."""
    for parent, folders, files in os.walk("/etc"):
        for name in [*folders, *files]:
            path = os.path.join(parent, name)
            if os.lstat(path).st_mode & stat.S_IROTH:
                continue
            if name in folders:
                folders.remove(name)
                yield path, ("--tmpfs",)
            else:
                yield path, ("--ro-bind", os.devnull)
