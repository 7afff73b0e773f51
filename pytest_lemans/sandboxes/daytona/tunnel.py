"""The host's end of a tunnel into a Daytona sandbox."""

import base64
import io
import re
import secrets
import shlex
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes import multiplexer
from pytest_lemans.sandboxes.daytona import tunnel_end
from pytest_lemans.sandboxes.daytona.machine import Machine
from pytest_lemans.sandboxes.daytona.tunnel_end import BATCH, GATHER_SECONDS, INLINE, LONGEST_LINE, POLL_SECONDS
from pytest_lemans.sandboxes.relay import Relay, Serve, receive_exactly
from pytest_lemans.text import one_line

# A relay's byte streams, carried by a machine's commands and files. Whatever comes back is hostile.

_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8, 16)
"""After each try of a request that brought no answer."""
_COMMAND_TIMEOUT = 4 * POLL_SECONDS

# The first process starts anew only when the whole sandbox does.
_SAY_BOOT = 'read -r stat </proc/1/stat; fields=(${stat##*) }); echo "boot ${fields[19]} ."'
_START = """
for name in python3 python; do
  if "$name" -IS -c 'import sys; sys.exit(sys.version_info < (3, 8))' &>/dev/null; then
    printf %s {program} | "$name" -IS - 2>&1 || exit
    {say_boot}
    exit
  fi
done
echo it has no Python 3.8 or newer on its PATH
"""
# Builtins alone, so that it outlasts whatever the agent uninstalls.
_ASK = """
if {{ exec 3<>/dev/tcp/127.0.0.1/{port}; }} 2>/dev/null; then
  trap '' PIPE
  echo '{request} .' >&3
  read -r -t {patience} -N {longest} reply <&3
  echo "said $reply"
else
  {say_boot}
fi
"""


class _Ended(Exception):
    """The stream was closed, or something inside the sandbox ended its relay."""


class PolledStream:
    """Starts a relay. `lost` hears of a failure that is the service's, before any connection is cut for it."""

    def __init__(self, machine: Machine, lost: Callable[[str], None]) -> None:
        self._machine = machine
        self._lost = lost
        self._directory = f"/var/lib/lemans/relay/{secrets.token_hex(8)}"
        self._port, self._boot = self._start()
        self._closed = threading.Event()
        # The kernel's buffers between these two are the bound on what waits in either direction.
        self._near, self._far = socket.socketpair()
        threading.Thread(target=self._run, name="lemans-tunnel", daemon=True).start()

    def read(self, size: int) -> bytes:
        with suppress(OSError):
            return receive_exactly(self._near, size)
        return b""

    def write(self, data: bytes) -> None:
        self._near.sendall(data)

    def complaints(self) -> str:
        return ""

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._near.shutdown(socket.SHUT_RDWR)

    def _start(self) -> tuple[int, str]:
        end, carried = (Path(str(module.__file__)).read_text(encoding="utf-8") for module in (tunnel_end, multiplexer))
        program = f"{end}\nmain({carried!r}, {self._directory!r})\n"
        output = self._bash(_START.format(program=shlex.quote(program), say_boot=_SAY_BOOT))
        if started := re.search(r"^port (\d{1,5})$.*^boot (\d*) \.$", output, re.MULTILINE | re.DOTALL):
            return int(started[1]), started[2]
        cause = one_line(output.strip().rpartition("\n")[2]) or "it ended without a word"
        raise SandboxError(
            f"the image cannot run the relay that carries model calls out of a Daytona sandbox: {cause}. "
            "Install python3 in the image, or set agent.expose_credentials to put the agent's login into the sandbox."
        )

    def _run(self) -> None:
        sending = threading.Thread(target=self._pump, args=(self._send,), name="lemans-tunnel", daemon=True)
        with self._near, self._far:
            sending.start()
            self._pump(self._receive)
            sending.join()

    def _pump(self, direction: Callable[[], None]) -> None:
        try:
            direction()
        except _Ended:
            pass
        except Exception as error:
            if not self._closed.is_set():
                self._lost(str(error) or repr(error))
        finally:
            self.close()

    def _send(self) -> None:
        position, pending = 0, b""
        while pending or (pending := self._gather()):
            took = 0
            if len(pending) > INLINE and self._put(pending, position):
                took = self._offer("take-file", position)
            took = took or self._offer("take", position, pending[:INLINE])
            if not 0 < took <= len(pending):
                raise _Ended
            position, pending = position + took, pending[took:]

    def _gather(self) -> bytes:
        data = self._far.recv(BATCH)
        with suppress(BlockingIOError):
            while data and len(data) < BATCH and not self._closed.wait(GATHER_SECONDS):
                data += self._far.recv(BATCH - len(data), socket.MSG_DONTWAIT)
        return data

    def _offer(self, verb: str, position: int, data: bytes = b"") -> int:
        return int(self._ask(verb, position, data, r"took (\d{1,18})")[1]) - position

    def _receive(self) -> None:
        position, verb = 0, "give-file"
        while True:
            text = self._ask(verb, position, b"", r"file|data ((?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/=]{4})?)")[1]
            try:
                data = self._get(position) if text is None else base64.b64decode(text)
            except ValueError:
                raise _Ended from None
            verb = "give" if text is None and not data else "give-file"
            self._far.sendall(data)
            position += len(data)

    # The agent can spoil a file, by filling the disk for one. So a failed transfer only sends the bytes by command.
    def _put(self, data: bytes, position: int) -> bool:
        with suppress(SandboxError):
            self._machine.put(io.BytesIO(data), f"{self._directory}/in-{position}")
            return True
        return False

    def _get(self, position: int) -> bytes:
        file = io.BytesIO()
        with suppress(SandboxError):
            self._machine.get(f"{self._directory}/out-{position}", file, BATCH)
            return file.getvalue()
        return b""

    def _ask(self, verb: str, position: int, data: bytes, expected: str) -> re.Match[str]:
        script = _ASK.format(
            port=self._port,
            request=f"{verb} {position} {base64.b64encode(data).decode()}",
            patience=2 * POLL_SECONDS,
            longest=LONGEST_LINE,
            say_boot=_SAY_BOOT,
        )
        commands_work = False
        for pause in _PAUSES:
            if self._closed.is_set():
                raise _Ended
            output = self._bash(script)
            if answer := re.search(rf"^said (?:{expected}) \.$", output, re.MULTILINE):
                return answer
            if gone := re.search(r"^boot (\d*) \.$", output, re.MULTILINE):
                raise _Ended if gone[1] == self._boot else SandboxError("the sandbox was restarted")
            commands_work |= bool(re.search(r"^said", output, re.MULTILINE))
            self._closed.wait(pause)
        raise _Ended if commands_work else SandboxError("the sandbox no longer runs commands")

    def _bash(self, script: str) -> str:
        return self._machine.run_safely(f"bash -c {shlex.quote(script)}", _COMMAND_TIMEOUT)[1][-2 * LONGEST_LINE :]


# `Sandbox.listen` for a sandbox that cannot dial the host.


class Tunnel:
    """Costs nothing until `listen`. A port lasts until the relay is killed, as it is at the end of each step."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._starting = threading.Lock()
        self._relay: Relay | None = None
        self._failure: str | None = None
        self._closed = False

    def listen(self, serve: Serve) -> int:
        with self._starting:
            if self._relay:
                with suppress(SandboxError):
                    return self._relay.listen(serve)
                self._relay.close()
            self.check()
            if not self._closed:
                self._relay = Relay(PolledStream(self._machine, self._note_loss))
            # `close` does not wait for a start.
            if self._closed or not self._relay:
                self.close()
                raise SandboxError("the sandbox has been stopped")
            return self._relay.listen(serve)

    def check(self) -> None:
        """Raise `SandboxError`, from then on, once the service has lost a relay. It makes no request.

        A relay that was killed from inside is no failure, or an agent could void a trial that goes badly.
        """
        if self._failure:
            raise SandboxError(self._failure)

    def close(self) -> None:
        self._closed = True
        if self._relay:
            self._relay.close()

    def _note_loss(self, cause: str) -> None:
        self._failure = self._failure or f"Daytona lost the relay that carries the agent's model calls: {cause}"
