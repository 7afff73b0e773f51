"""Starts and stops the gateway's process."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from pytest_lemans.errors import GatewayError
from pytest_lemans.gateway.address import CONTROL_SOCKET, LOG, MODEL_SOCKET
from pytest_lemans.results.temporary import discard_folder, make_folder

SHUTDOWN_GRACE = 20
"""Seconds that a stopping gateway gives the calls in flight."""

# A socket's whole path must fit in about 100 bytes.
_LONGEST_TEMPORARY_ROOT = 55
_MOST_REVIVALS = 20


class GatewayProcess:
    def __init__(self, process: subprocess.Popen[bytes], address: str, environment: Mapping[str, str]) -> None:
        self.address = address
        self._process = process
        self._environment = environment
        self._stopped = False
        self._replacing = threading.Lock()

    @property
    def pid(self) -> int:
        return self._process.pid

    @classmethod
    def start(cls, environment: Mapping[str, str] | None = None) -> Self:
        """Returns at once. The sockets already listen, so an early call simply waits for start-up."""
        root = tempfile.gettempdir()
        if len(os.fsencode(root)) > _LONGEST_TEMPORARY_ROOT:
            root = "/tmp"
        folder = make_folder("gateway", root)
        environment = dict(os.environ if environment is None else environment)
        try:
            return cls(_spawn(folder, environment), str(folder), environment)
        except OSError as error:
            discard_folder(folder)
            raise GatewayError(f"cannot start the model gateway in {root}: {error}") from error

    def keep_alive(self) -> None:
        """From now on, a gateway that crashes is replaced at its address. Only the trials that it served are lost."""
        threading.Thread(target=self._revive, daemon=True).start()

    def _revive(self) -> None:
        for _ in range(_MOST_REVIVALS):
            dead = self._process
            if dead.wait() == 0:
                return
            with self._replacing, suppress(OSError):
                if self._stopped:
                    return
                self._process = _spawn(Path(self.address), self._environment)
                assert dead.stdin is not None
                dead.stdin.close()
            time.sleep(1)

    def stop(self) -> None:
        """Returns once every call is in its ledger and the process is gone. May be called twice."""
        with self._replacing:
            self._stopped = True
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(SHUTDOWN_GRACE + 10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        discard_folder(Path(self.address))


def _spawn(folder: Path, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    with (
        socket.socket(socket.AF_UNIX) as control,
        socket.socket(socket.AF_UNIX) as model,
        (folder / LOG).open("ab") as log,
    ):
        for listener, name in ((control, CONTROL_SOCKET), (model, MODEL_SOCKET)):
            (folder / name).unlink(missing_ok=True)
            listener.bind(str(folder / name))
            listener.listen(socket.SOMAXCONN)
        descriptors = (control.fileno(), model.fileno())
        return subprocess.Popen(
            # -P keeps the current directory, which may be a task's, off the import path.
            [sys.executable, "-P", "-m", "pytest_lemans.gateway.main", str(folder), *map(str, descriptors)],
            env=_with_tidy_keys(environment),
            pass_fds=descriptors,
            # The gateway ends when this pipe closes, which it does however we die.
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            # Out of reach of the terminal's Ctrl-C, so that calls in flight are still recorded.
            start_new_session=True,
        )


def _with_tidy_keys(environment: Mapping[str, str]) -> dict[str, str]:
    """An empty key (an unset CI secret) is a missing key, and a pasted line ending is no part of a key."""
    keys = {name: value.strip() for name, value in environment.items() if name.endswith("_API_KEY")}
    return {name: value for name, value in {**environment, **keys}.items() if value or name not in keys}
