"""Accepts, on the host, the connections to a port that was opened inside a sandbox."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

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
