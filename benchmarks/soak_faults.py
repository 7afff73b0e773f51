"""Kills processes of the soak's own runs, and fills its private disk."""

import ctypes
import itertools
import os
import random
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from soak_bench import AGENT_PAUSE, GRADER_PAUSE

GATEWAY_KILLED = "gateway killed"
DECK = {
    "worker killed": 5,
    "sandbox killed": 6,
    GATEWAY_KILLED: 1,
    "controller killed": 1,
    "disk full": 2,
    "disk full as an agent writes": 2,
    "disk full as a grader writes": 2,
    "inodes out as a grader writes": 2,
}
"""How often each fault comes in one round."""

_PR_SET_CHILD_SUBREAPER = 36
_AIMING_SECONDS = 3


class Process(NamedTuple):
    pid: int
    parent: int
    command: str


def adopt_orphans() -> None:
    """Whatever a killed run leaves running stays below this process, where `descendants` finds it."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")


def descendants(root: int) -> list[Process]:
    """The living ones."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(name))
    found, parents = [], [root]
    while parents:
        above = parents.pop()
        for pid in children.pop(above, []):
            parents.append(pid)
            with suppress(OSError), open(f"/proc/{pid}/cmdline", errors="replace") as text:
                found.append(Process(pid, above, text.read().replace("\0", " ").strip()))
    return found


def kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except ProcessLookupError:
        return False
    return True


class Faults:
    def __init__(self, disk: Path, seed: int) -> None:
        if not disk.is_mount() or shutil.disk_usage(disk).total > 2**28:
            raise SystemExit(f"{disk} is not a small file system of its own, so the soak will not fill it")
        self._ballast = disk / "ballast"
        self._order = random.Random(seed)
        self._random = random.Random(seed + 1)
        self._deck: list[str] = []

    def strike(self, run: subprocess.Popen[bytes]) -> str | None:
        """Deal the next fault, and return it if it landed. One that finds no target is next again."""
        if not self._deck:
            self._deck = [kind for kind, count in DECK.items() for _ in range(count)]
            self._order.shuffle(self._deck)
        time.sleep(self._random.uniform(0, 0.2))
        return self._deck.pop() if run.poll() is None and self._deal(self._deck[-1], run) else None

    def _deal(self, kind: str, run: subprocess.Popen[bytes]) -> bool:
        def is_gateway(process: Process) -> bool:
            return process.parent == run.pid and "pytest_lemans.gateway" in process.command

        def is_worker(process: Process) -> bool:
            return process.parent == run.pid and not is_gateway(process) and "bwrap" not in process.command

        def is_sandbox(process: Process) -> bool:
            """bubblewrap, or the sandbox's first process."""
            return "server.py" in process.command

        if kind == "controller killed":
            return kill(run.pid)
        if chosen := {"worker killed": is_worker, GATEWAY_KILLED: is_gateway, "sandbox killed": is_sandbox}.get(kind):
            target = self._find(run, chosen)
            return target is not None and kill(target.pid)
        pause = AGENT_PAUSE if "agent" in kind else GRADER_PAUSE
        if kind != "disk full" and not self._find(run, lambda process: process.command == pause):
            return False
        return self._fill(inodes="inodes" in kind)

    def _find(self, run: subprocess.Popen[bytes], chosen: Callable[[Process], bool]) -> Process | None:
        deadline = time.monotonic() + _AIMING_SECONDS
        while run.poll() is None and time.monotonic() < deadline:
            if found := list(filter(chosen, descendants(run.pid))):
                return self._random.choice(found)
            time.sleep(0.02)
        return None

    def _fill(self, *, inodes: bool) -> bool:
        """Keep the disk full for a while, taking whatever the run frees. Returns whether it was seen full."""
        self._ballast.mkdir()
        names = map(str, itertools.count())
        was_full = False
        try:
            with open(self._ballast / "blocks", "wb") as file:
                deadline = time.monotonic() + self._random.uniform(0.15, 0.8)
                while time.monotonic() < deadline:
                    room = os.statvfs(self._ballast)
                    with suppress(OSError):
                        if inodes:
                            for name in itertools.islice(names, room.f_favail):
                                os.mknod(f"{self._ballast}/{name}")
                        elif room.f_bavail:
                            size = os.fstat(file.fileno()).st_size
                            os.posix_fallocate(file.fileno(), size, room.f_bavail * room.f_frsize)
                    was_full |= not (room.f_favail if inodes else room.f_bavail)
                    time.sleep(0.005)
        finally:
            shutil.rmtree(self._ballast)
        # The gateway now stores the spend that it had to hold back, which its death would lose.
        time.sleep(0.5)
        return was_full
