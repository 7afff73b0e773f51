"""The connection to one shell inside a container."""

import secrets
import socket
import struct
import time
from contextlib import suppress
from typing import Any, Self

from docker import APIClient

from miniswen.output import OutputBuffer

_FRAME_HEADER = struct.Struct(">BxxxL")
_STDOUT = 1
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
            chunk = self._socket.recv(65536)
        except TimeoutError:
            raise
        except OSError:
            return False
        self._frames += chunk
        while len(self._frames) >= _FRAME_HEADER.size:
            stream, size = _FRAME_HEADER.unpack_from(self._frames)
            end = _FRAME_HEADER.size + size
            if len(self._frames) < end:
                break
            # The command's two streams are merged; the other one holds the wrapper's remarks, such as "Killed".
            if stream == _STDOUT:
                self._unsorted += self._frames[_FRAME_HEADER.size : end]
            del self._frames[:end]
        return bool(chunk)
