"""A command in a container that the user talks to. The engine makes its pseudo-terminal."""

import socket
import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from docker import APIClient

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.docker.container import cause_of_death
from pytest_lemans.sandboxes.docker.engine import engine_errors
from pytest_lemans.sandboxes.terminal import TerminalSpec, WindowSize

_FRAME_HEADER = struct.Struct(">4xL")
_CHUNK = 65536
_EXIT_PATIENCE = 10.0
_KILLED = 137
_DEATH_NOTICE_DELAY = 1.0
# It waits for a line: the SDK loses output that arrives with the engine's answer, and the window has no size yet.
_SHELL = ["bash", "-pc", 'read -r; unset LEMANS_INIT; exec -a bash "$BASH" -c "$1" 2>&1', "bash"]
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
                [*_SHELL, spec.command],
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
            while len(header := self._exactly(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
                if data := self._exactly(*_FRAME_HEADER.unpack(header)):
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

    def _exactly(self, size: int) -> bytes:
        """Fewer only at the end of the stream."""
        data = b""
        while len(data) < size and (chunk := self._socket.recv(size - len(data))):
            data += chunk
        return data
