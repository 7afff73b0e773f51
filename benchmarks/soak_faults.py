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

from soak_bench import ACCOUNT_ERRORS, AGENT_PAUSE, GRADER_PAUSE, Provider

from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.leftovers import TRIAL
from pytest_lemans.sandboxes.protocol import Leftover

SECOND_RESUME, WORKER_KILLED = "a second resume beside it", "worker killed"
DECK = {
    WORKER_KILLED: 1,
    "sandbox killed": 8,
    "gateway killed": 1,
    "pytest killed": 1,
    "Ctrl-C": 1,
    SECOND_RESUME: 1,
    **dict.fromkeys(ACCOUNT_ERRORS, 1),
    "disk full": 1,
    "disk full as an agent writes": 1,
    "disk full as a grader writes": 1,
    "inodes out as a grader writes": 1,
}
"""How often each fault comes in one round."""
STOPS = {"pytest killed": -9, "Ctrl-C": 2, **dict.fromkeys(ACCOUNT_ERRORS, 4)}
"""The faults that end a session, and its exit status."""

_PR_SET_CHILD_SUBREAPER = 36
_AIMING_SECONDS = 3
_FILLING_SECONDS = 20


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


def containers_of(runs: Path) -> list[Leftover]:
    """Those of the soak's own trials."""
    trials = {path.name for path in runs.glob("*/*")}
    return [each for each in DockerBackend().leftovers() if each.labels.get(TRIAL) in trials]


class Faults:
    def __init__(self, disk: Path, provider: Provider, seed: int, rounds: int, *, on_docker: bool) -> None:
        if not disk.is_mount() or shutil.disk_usage(disk).total > 2**31:
            raise SystemExit(f"{disk} is not a small file system of its own, so the soak will not fill it")
        # Containers write to the engine's disk, which is not the soak's to fill.
        self.kinds = {kind: count for kind, count in DECK.items() if not (on_docker and kind.endswith("writes"))}
        self._runs_on_docker = disk / "runs" if on_docker else None
        self._provider = provider
        self._ballast = disk / "ballast"
        self._random = random.Random(seed + 1)
        order, one_round = random.Random(seed), [kind for kind, count in self.kinds.items() for _ in range(count)]
        self._deck = [kind for _ in range(rounds) for kind in order.sample(one_round, len(one_round))]
        self.total = len(self._deck)

    def is_coming(self, kind: str, sessions: int) -> bool:
        """Within that many sessions, this one included."""
        return kind in self._deck and sum(each in STOPS for each in self._deck[: self._deck.index(kind)]) < sessions

    def strike(self, run: subprocess.Popen[bytes]) -> str | None:
        """Deal the next fault, and return it if it landed. One that finds no target is next again."""
        time.sleep(self._random.uniform(0, 0.2))
        return self._deck.pop(0) if run.poll() is None and self._deal(self._deck[0], run) else None

    def _deal(self, kind: str, run: subprocess.Popen[bytes]) -> bool:
        def is_gateway(process: Process) -> bool:
            return process.parent == run.pid and "pytest_lemans.gateway" in process.command

        def is_worker(process: Process) -> bool:
            return process.parent == run.pid and "sys.stdin.readline" in process.command

        def is_sandbox(process: Process) -> bool:
            """bubblewrap, or the sandbox's first process."""
            return "server.py" in process.command

        if kind == "pytest killed":
            return kill(run.pid)
        if kind == "Ctrl-C":
            run.send_signal(signal.SIGINT)
        if kind in ACCOUNT_ERRORS:
            self._provider.closed_for = kind
        if kind in ("Ctrl-C", SECOND_RESUME, *ACCOUNT_ERRORS):
            return True
        if kind == "sandbox killed" and self._runs_on_docker:
            containers = containers_of(self._runs_on_docker)
            command = ["docker", "kill", self._random.choice(containers).name] if containers else ["false"]
            return subprocess.run(command, capture_output=True).returncode == 0
        if chosen := {WORKER_KILLED: is_worker, "gateway killed": is_gateway, "sandbox killed": is_sandbox}.get(kind):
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
                deadline = time.monotonic() + _FILLING_SECONDS
                while time.monotonic() < deadline:
                    room = os.statvfs(self._ballast)
                    with suppress(OSError):
                        if inodes:
                            for name in itertools.islice(names, room.f_favail):
                                os.mknod(f"{self._ballast}/{name}")
                        elif room.f_bavail:
                            size = os.fstat(file.fileno()).st_size
                            os.posix_fallocate(file.fileno(), size, room.f_bavail * room.f_frsize)
                    if not was_full and not (room.f_favail if inodes else room.f_bavail):
                        was_full, deadline = True, time.monotonic() + self._random.uniform(0.15, 0.8)
                    time.sleep(0.005)
        finally:
            shutil.rmtree(self._ballast)
        # The gateway now stores the spend that it had to hold back, which its death would lose.
        time.sleep(0.5)
        return was_full
