"""Tells whose a sandbox is, and removes those that were left behind."""

import hashlib
import os
import socket
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pytest_lemans.errors import LemansError
from pytest_lemans.sandboxes.protocol import Backend, Leftover

# The labels on a sandbox, by which what a dead run left is told from what a live one uses.

TRIAL = "lemans.trial"
RUN = "lemans.run"
OWNER = "lemans.owner"
BACKEND = "lemans.backend"


class _Owner(NamedTuple):
    """The process that started a sandbox. An engine can serve many users and machines, and a pid is used again."""

    account: str
    boot: str
    namespace: str
    pid: str
    start: str


def sandbox_labels(*, task: str, trial: str, run: str) -> dict[str, str]:
    owner = _Owner(*_place(), str(os.getpid()), _start_of(os.getpid()) or "")
    return {"lemans.task": task, TRIAL: trial, RUN: run, OWNER: "-".join(owner)}


def is_abandoned(labels: Mapping[str, str]) -> bool:
    """True only for a sandbox of this user and machine whose process is known to have ended."""
    fields = labels.get(OWNER, "").split("-")
    if len(fields) != len(_Owner._fields):
        return False
    owner = _Owner(*fields)
    account, boot, namespace = _place()
    if owner.account != account or not owner.pid.isdecimal() or not owner.start:
        return False
    return owner.boot != boot or (owner.namespace == namespace and _start_of(int(owner.pid)) != owner.start)


@cache
def _place() -> tuple[str, str, str]:
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    account = f"{socket.gethostname()} {_read('/etc/machine-id')} {os.getuid()}"
    return _short(account), _short(_read("/proc/sys/kernel/random/boot_id")), _short(namespace)


def _start_of(pid: int) -> str | None:
    """What tells this process from a later one with its pid. None if it has ended."""
    if os.path.exists("/proc/self/stat"):
        fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
        return fields[19] if fields and fields[0] not in "ZX" else None
    listed = subprocess.run(["/bin/ps", "-o", "lstart=", "-p", str(pid)], capture_output=True, env={"TZ": "UTC"})
    return _short(listed.stdout.decode()) if listed.stdout.strip() else None


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


# Removes sandboxes that their own trial did not.


@dataclass
class Swept:
    removed: list[Leftover] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def sweep(backend: Backend, chosen: Callable[[Mapping[str, str]], bool]) -> Swept:
    """Remove the leftovers whose labels are `chosen`. Raises `LemansError` only if they cannot be listed."""
    swept = Swept()

    def remove(leftover: Leftover) -> None:
        try:
            leftover.remove()
        except LemansError as error:
            swept.failures.append(f"{leftover.name} could not be removed: {error}")
        else:
            swept.removed.append(leftover)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(remove, [leftover for leftover in backend.leftovers() if chosen(leftover.labels)]))
    return swept


def remove_strays(backend: Backend, run_id: str) -> None:
    """As far as it can. A signal can come between a sandbox's start and the moment that somebody holds it."""
    with suppress(LemansError):
        sweep(backend, lambda labels: labels.get(RUN) == run_id)
