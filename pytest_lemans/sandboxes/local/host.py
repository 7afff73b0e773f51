"""What this machine can give a sandbox, and a sign of what is installed on it."""

import functools
import hashlib
import math
import os
import platform
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_lemans.bench.task import Resources
from pytest_lemans.sandboxes.base import asked_for
from pytest_lemans.sandboxes.local.system import SYSTEM_PATH, package_directories
from pytest_lemans.sandboxes.protocol import NOT_ENFORCED, Granted

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEGABYTE = 2**20
_PACKAGE_RECORDS = (
    *("/var/lib/dpkg/status", "/var/lib/pacman/local", "/lib/apk/db/installed", "/var/lib/rpm/Packages"),
    *("/var/lib/rpm/rpmdb.sqlite", "/usr/lib/sysimage/rpm/rpmdb.sqlite", "/etc/alternatives", "/etc/ld.so.cache"),
)
_HOLDS_PACKAGES = ("site-packages", "dist-packages", "node_modules", "specifications", "conda-meta", "include", "share")
_MOST_PATHS = 600


def grant(resources: Resources) -> Granted:
    """A sandbox gets whole cores. No disk quota can be set without privileges."""
    granted: Granted = {
        "cpus": min(math.ceil(resources.cpus or 0), _cpus()),
        "memory": min(resources.memory or 0, _memory()) if _reports_memory() else NOT_ENFORCED,
        "storage": NOT_ENFORCED,
    }
    return asked_for(resources, granted)


@functools.cache
def _reports_memory() -> bool:
    """An emulated kernel may not tell a process's own memory from the files that it has mapped."""
    return b"RssAnon:" in Path("/proc/self/status").read_bytes()


class Installed:
    """Folders are searched once. Whatever is added later changes the time of one that was found."""

    def __init__(self) -> None:
        self._watched = functools.cache(_telling_paths)

    def fingerprint(self, host_paths: tuple[Path, ...], hidden_paths: tuple[Path, ...]) -> str:
        hidden = frozenset(str(path.resolve()) for path in hidden_paths)
        roots = ["/usr/local", *(str(path.resolve()) for path in host_paths)]
        paths = [*SYSTEM_PATH, *_PACKAGE_RECORDS, f"{sys.prefix}/bin", *map(str, package_directories())]
        paths += [path for root in roots for path in self._watched(root, hidden)]
        signs = [platform.node(), platform.release(), sys.version, *map(_sign, paths)]
        return f"local {hashlib.sha256(ascii(signs).encode()).hexdigest()}"


def _telling_paths(root: str, hidden: frozenset[str]) -> list[str]:
    """The nearest folders below `root`, and the programs in them, which can be overwritten in place."""
    folders, programs, waiting = [root], list[str](), deque([root])
    while waiting and len(folders) < _MOST_PATHS:
        folder = waiting.popleft()
        holds_programs = folder == root or os.path.basename(folder) == "bin"
        with suppress(OSError):
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if entry.path in hidden or entry.name in ("__pycache__", ".git"):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                    if entry.name not in _HOLDS_PACKAGES:
                        waiting.append(entry.path)
                elif holds_programs:
                    programs.append(entry.path)
    return folders[:_MOST_PATHS] + programs[:_MOST_PATHS]


def _sign(path: str) -> tuple[object, ...]:
    try:
        found = os.stat(path)
    except OSError:
        return (path,)
    return path, found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns


def _cpus() -> float:
    """The harness may itself run in a container, with a quota."""
    quotas = [
        *_limits("", "cpu.max"),
        *(quota + period for quota, period in zip(*map(_cpu_setting, ("quota", "period")), strict=False)),
    ]
    shares = [int(quota) / int(period) for quota, period in quotas if quota.isdigit()]
    return min([len(os.sched_getaffinity(0)), *shares])


def _cpu_setting(name: str) -> Iterator[list[str]]:
    return _limits("cpu", f"cpu.cfs_{name}_us")


def _memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for (limit,) in limits if limit.isdigit())]) // _MEGABYTE


def _limits(controller: str, name: str) -> Iterator[list[str]]:
    """The words of that file in this process's control group and in each above. Version 2 names no controller."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                below = Path(group.lstrip("/"))
                for folder in (below, *below.parents):
                    with suppress(OSError):
                        yield (_CONTROL_GROUPS / controller / folder / name).read_text().split()
