"""The local backend: bubblewrap on this machine's own system."""

import hashlib
import json
import math
import os
import platform
import shlex
import stat
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

from pytest_lemans.bench.task import FROM_IMAGE, Resources
from pytest_lemans.errors import ConfigError, SandboxError, UnsupportedError
from pytest_lemans.results.files import abandoned_folders
from pytest_lemans.sandboxes.archive import MEGABYTE
from pytest_lemans.sandboxes.common import asked_for, granted_storage
from pytest_lemans.sandboxes.dockerfile import refuse_startup
from pytest_lemans.sandboxes.local.bubblewrap import explain_failure, find_bwrap
from pytest_lemans.sandboxes.local.built import Builds, prepared
from pytest_lemans.sandboxes.local.mounts import SYSTEM_PATH, Layouts, package_directories
from pytest_lemans.sandboxes.local.sandbox import LABELS_FILE, PREFIX, LocalSandbox, remove_tree
from pytest_lemans.sandboxes.protocol import (
    NOT_ENFORCED,
    Capabilities,
    Granted,
    Leftover,
    Machine,
    Sandbox,
    SandboxSpec,
)
from pytest_lemans.sandboxes.terminal import Terminal, TerminalSpec
from pytest_lemans.text import printable, tail

# What this machine can give a sandbox, and a sign of what is installed on it.

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_PACKAGE_RECORDS = (
    *("/var/lib/dpkg/status", "/var/lib/pacman/local", "/lib/apk/db/installed", "/var/lib/rpm/Packages"),
    *("/var/lib/rpm/rpmdb.sqlite", "/usr/lib/sysimage/rpm/rpmdb.sqlite", "/etc/alternatives", "/etc/ld.so.cache"),
)
_HOLDS_PACKAGES = ("site-packages", "dist-packages", "node_modules", "specifications", "conda-meta", "include", "share")
_MOST_PATHS = 600


def grant(resources: Resources) -> Granted:
    """A sandbox gets whole cores."""
    granted: Granted = {
        "cpus": min(math.ceil(resources.cpus or 0), _cpus()),
        "memory": min(resources.memory or 0, _memory()) if _reports_memory() else NOT_ENFORCED,
        "storage": granted_storage(resources, Path(tempfile.gettempdir())),
    }
    return asked_for(resources, granted)


@cache
def _reports_memory() -> bool:
    """An emulated kernel may not tell a process's own memory from the files that it has mapped."""
    return b"RssAnon:" in Path("/proc/self/status").read_bytes()


class Installed:
    """Folders are searched once. Whatever is added later changes the time of one that was found."""

    def __init__(self) -> None:
        self._watched = cache(_telling_paths)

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
    return min([physical, *(int(limit) for (limit,) in limits if limit.isdigit())]) // MEGABYTE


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


# Finds the scratch folders of this user's local sandboxes. Their processes end with the harness.


def _scratch_folders() -> list[Leftover]:
    found = []
    for folder in sorted(Path(tempfile.gettempdir()).resolve().glob(f"{PREFIX}*")):
        with suppress(OSError, ValueError):
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid():
                labels = json.loads((folder / LABELS_FILE).read_text())
                found.append(Leftover(str(folder), labels, partial(_remove, folder)))
    return found


def unlabelled_scratch() -> list[Path]:
    """What a process left that was killed while it made or removed a folder."""
    labelled = {leftover.name for leftover in _scratch_folders()}
    return [folder for folder in abandoned_folders("local") if str(folder) not in labelled]


def _remove(folder: Path) -> None:
    try:
        remove_tree(folder)
    except OSError as error:
        if folder.exists():
            raise SandboxError(str(error)) from error


# Checks that this machine can run local sandboxes, and starts them.

_UNLIMITED = Resources(None, None, None)


class LocalBackend:
    capabilities = Capabilities(runs_image=False, expires=False, shares_folders=True)

    def check(self, spec: SandboxSpec) -> None:
        _check_system()
        if named := sorted(set(spec.users) - {FROM_IMAGE}):
            raise UnsupportedError(
                f"The local backend has one user, and cannot run commands as {printable(named[0])}. "
                "Use --lemans-backend docker."
            )
        refuse_startup(spec.environment, "local", "ENTRYPOINT", "HEALTHCHECK")
        spec = prepared(spec)
        setting = (find_bwrap(), spec.environment.workdir, spec.writable, spec.host_paths, spec.hidden_paths)
        if setting not in self._proven:
            _try_out(spec)
            self._proven.add(setting)

    def start(self, spec: SandboxSpec) -> Sandbox:
        _check_system()
        spec = prepared(spec)
        return LocalSandbox(spec, self._builds.folder_for(spec), self._layouts)

    def fingerprint(self, spec: SandboxSpec) -> str:
        return self._installed.fingerprint(prepared(spec).host_paths, spec.hidden_paths)

    def granted(self, spec: SandboxSpec) -> Granted:
        _check_system()
        return grant(spec.environment.resources)

    def machine(self) -> Machine:
        return Machine(_cpus(), _memory())

    def open_terminal(self, sandbox: Sandbox, spec: TerminalSpec) -> Terminal:
        assert isinstance(sandbox, LocalSandbox)
        return sandbox.open_terminal(spec)

    def leftovers(self) -> list[Leftover]:
        return _scratch_folders()

    @cached_property
    def _proven(self) -> set[object]:
        """Not set in `__init__`, which a subclass need not call."""
        return set()

    @cached_property
    def _builds(self) -> Builds:
        return Builds()

    @cached_property
    def _layouts(self) -> Layouts:
        return Layouts()

    @cached_property
    def _installed(self) -> Installed:
        return Installed()


def _check_system() -> None:
    system: str = sys.platform
    if system != "linux":
        raise ConfigError(
            f"The local backend needs Linux, and this machine runs {system}. "
            "Run the bench in a Linux virtual machine, or choose another backend with --lemans-backend."
        )


def _try_out(spec: SandboxSpec) -> None:
    """Only a real start shows whether the kernel, its security modules and the files' modes allow one."""
    try:
        sandbox = LocalSandbox(replace(spec, environment=replace(spec.environment, resources=_UNLIMITED)))
        try:
            folders = shlex.join(str(path.resolve()) for path in (*package_directories(), *spec.host_paths))
            result = sandbox.exec(f'for folder in {folders}; do ls "$folder/." >/dev/null || exit; done')
        finally:
            sandbox.stop()
    except SandboxError as error:
        raise ConfigError(f"The local backend cannot run here. {explain_failure(str(error))}") from None
    if result.exit_code != 0:
        raise ConfigError(
            f"A local sandbox cannot read a folder that it needs: {printable(tail(result.output))}\n"
            "Make it readable with: chmod -R o+rX FOLDER"
        )
