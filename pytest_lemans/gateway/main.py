"""The life of the gateway's process: it serves until its standard input closes, or it is told to terminate."""

import asyncio
import gc
import os
import shutil
import signal
import socket
import sys
import threading
from typing import NoReturn

from miniswen.provider.library import litellm
from pytest_lemans.gateway.process import SHUTDOWN_GRACE
from pytest_lemans.gateway.server import Gateway


async def _serve(folder: str, control: socket.socket, model: socket.socket) -> NoReturn:
    loop = asyncio.get_running_loop()
    serving = threading.Event()
    stopping = asyncio.Event()

    def watch_parent() -> None:
        os.read(0, 1)
        if not serving.is_set():
            _exit(folder)
        loop.call_soon_threadsafe(stopping.set)

    # A thread, so that a run which ends early does not wait for litellm's import.
    threading.Thread(target=watch_parent, daemon=True).start()
    gc.disable()
    litellm()
    # Otherwise a long conversation has the collector go through all of litellm every few calls.
    gc.freeze()
    gc.enable()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    gateway = Gateway()
    serving.set()
    await gateway.listen(control, model)
    await stopping.wait()
    await gateway.drain(SHUTDOWN_GRACE)
    _exit(folder)


def _exit(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    # Every ledger is written, and an orderly exit would wait on litellm's threads.
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), socket.socket(fileno=int(sys.argv[3]))))
