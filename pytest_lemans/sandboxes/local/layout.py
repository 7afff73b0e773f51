"""Decides what lies at each path of a sandbox. Host folders keep their own paths."""

import functools
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.local.system import HOME, RUNTIME, private_paths, python_paths, system_paths
from pytest_lemans.sandboxes.protocol import HARNESS_DIRECTORIES, SandboxSpec

ROOT = Path("/")

_WORKDIR_WITHOUT_IMAGE = "/app"
_ALWAYS_WRITABLE = (HOME, *map(Path, ("/tmp", "/var/tmp", "/opt", *HARNESS_DIRECTORIES)))
_RESERVED = (Path("/proc"), Path("/dev"), RUNTIME)
_SYSTEM_PLACES = tuple(map(Path, ("/etc", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64")))


class Mount(Enum):
    SHOWN = auto()
    """The host's file or folder, read-only."""
    EMPTY = auto()
    """A read-only folder that holds only what is mounted below it."""
    WRITABLE = auto()
    """A private folder. Being a mount point, it can be emptied but not removed or swapped for a link."""


@dataclass(frozen=True)
class Layout:
    workdir: Path
    mounts: dict[Path, Mount]
    links: dict[Path, str]
    folders: tuple[Path, ...]
    """Every writable folder that must exist at the start, mount point or not."""


def plan_layout(spec: SandboxSpec) -> Layout:
    """Raises ConfigError for paths that cannot be had together."""
    hidden = {path.resolve() for path in (*spec.hidden_paths, *private_paths())}
    for path in spec.host_paths:
        _check_host_path(path, hidden)
    always_shown, their_links = _resolve_system()
    links = dict(their_links)
    shown = (always_shown | {_resolve(path.absolute(), links) for path in spec.host_paths}) - hidden

    mounts = {ROOT: Mount.EMPTY}
    # The temporary folder holds the other sandboxes.
    for path in sorted(shown | hidden | {Path(tempfile.gettempdir()).resolve()}):
        if (path in shown) != (_enclosing(path, mounts)[1] is Mount.SHOWN):
            mounts[path] = Mount.SHOWN if path in shown else Mount.EMPTY
    links = {path: target for path, target in links.items() if _enclosing(path, mounts)[1] is not Mount.SHOWN}

    workdir = _writable_path(spec.environment.workdir or _WORKDIR_WITHOUT_IMAGE, "environment.workdir", mounts, links)
    _check_workdir(workdir, mounts)
    extra = [_writable_path(path, "The writable folder", mounts, links) for path in spec.writable]
    mounts.update(dict.fromkeys((*_ALWAYS_WRITABLE, workdir), Mount.WRITABLE))
    for path in sorted(extra):
        if _enclosing(path, mounts)[1] is not Mount.WRITABLE:
            mounts[path] = Mount.WRITABLE

    for path in sorted(mounts):
        _make_mount_point(path, mounts, links)
    for path in sorted([*mounts, *links]):
        _pin_parents(path, mounts)
    return Layout(workdir, mounts, links, (*_ALWAYS_WRITABLE, workdir, *extra))


@functools.lru_cache(maxsize=4096)
def parents_of(path: Path) -> tuple[Path, ...]:
    """Nearest first. pathlib is slow to make them, and every sandbox asks for the same ones many times."""
    return tuple(path.parents)


def _enclosing(path: Path, mounts: dict[Path, Mount]) -> tuple[Path, Mount]:
    """The nearest mount above `path`."""
    parent = next((parent for parent in parents_of(path) if parent in mounts), ROOT)
    return parent, mounts[parent]


@functools.cache
def _resolve_system() -> tuple[frozenset[Path], Mapping[Path, str]]:
    links: dict[Path, str] = {}
    return frozenset(_resolve(path, links) for path in (*system_paths(), *python_paths())), links


def _resolve(path: Path, links: dict[Path, str]) -> Path:
    """Resolve a path that exists, and note each link on the way: the sandbox needs those too."""
    if os.path.realpath(path) == str(path):
        return path
    resolved = ROOT
    for name in path.parts[1:]:
        resolved = resolved.parent if name == ".." else resolved / name
        if resolved.is_symlink():
            links[resolved] = os.readlink(resolved)
            resolved = _resolve(resolved.parent / links[resolved], links)
    return resolved


def _make_mount_point(path: Path, mounts: dict[Path, Mount], links: dict[Path, str]) -> None:
    """Nothing can be created in a shown folder, so one that lacks `path` is rebuilt from its entries."""
    if _enclosing(path, mounts)[1] is not Mount.SHOWN or os.path.exists(path):
        return
    parent = next(parent for parent in path.parents if os.path.exists(parent))
    try:
        entries = list(parent.iterdir())
    except OSError as error:
        raise ConfigError(
            f"The local backend cannot make {path}: {parent}: {error.strerror}. Choose another path."
        ) from None
    mounts[parent] = Mount.EMPTY
    for entry in entries:
        if entry.is_symlink():
            links[entry] = os.readlink(entry)
        else:
            mounts.setdefault(entry, Mount.SHOWN)


def _pin_parents(path: Path, mounts: dict[Path, Mount]) -> None:
    """Below a writable folder, a parent of `path` could be renamed and another put in its place."""
    enclosing, kind = _enclosing(path, mounts)
    if kind is not Mount.WRITABLE:
        return
    between = [parent for parent in parents_of(path) if enclosing in parents_of(parent)]
    if mounts.get(path) is Mount.WRITABLE:
        mounts.update(dict.fromkeys(between, Mount.WRITABLE))
    elif between:
        mounts[between[-1]] = Mount.EMPTY


def _check_host_path(path: Path, hidden: set[Path]) -> None:
    if not os.path.isdir(path):
        raise ConfigError(f"--lemans-host-path {path} is not a folder. Name a toolchain's folder.")
    real = path.resolve()
    if real in hidden:
        raise ConfigError(
            f"--lemans-host-path {path} must stay hidden from tasks, as the bench, the runs and your home do. "
            "Name only the toolchain's own folder."
        )
    if real in (*_ALWAYS_WRITABLE, Path("/etc")) or _overlap(real, _RESERVED):
        raise ConfigError(
            f"--lemans-host-path {path} would cover a folder of the sandbox's own. Name only the toolchain's folder."
        )


def _writable_path(text: str, role: str, mounts: dict[Path, Mount], links: dict[Path, str]) -> Path:
    path = ROOT / os.path.normpath(text).lstrip("/")
    lineage = [path, *path.parents]
    if not os.path.isabs(text) or "\0" in text:
        problem = "it is not an absolute path"
    elif path in _SYSTEM_PLACES or mounts.get(path) is Mount.SHOWN or _overlap(path, _RESERVED):
        problem = "the sandbox's system needs that place"
    elif blocked := [part for part in lineage if part in links or _is_shown_non_folder(part, mounts)]:
        problem = f"{blocked[-1]} is a link or a file on this machine"
    else:
        return path
    raise ConfigError(f"{role} {text} cannot be used on the local backend: {problem}. Choose another in bench.yml.")


def _check_workdir(workdir: Path, mounts: dict[Path, Mount]) -> None:
    needed = [path for path in (*_shown(mounts), *python_paths()) if path.is_relative_to(workdir)]
    if clash := _overlap(workdir, map(Path, HARNESS_DIRECTORIES)) or min(needed, default=None):
        raise ConfigError(
            f"environment.workdir {workdir} cannot be used on the local backend: it overlaps {clash}, which the "
            "sandbox needs. Choose another in bench.yml, or move that folder if it is your Python or toolchain."
        )


def _shown(mounts: dict[Path, Mount]) -> list[Path]:
    return [path for path, kind in mounts.items() if kind is Mount.SHOWN]


def _is_shown_non_folder(path: Path, mounts: dict[Path, Mount]) -> bool:
    if mounts.get(path, _enclosing(path, mounts)[1]) is not Mount.SHOWN:
        return False
    return os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path))


def _overlap(path: Path, others: Iterable[Path]) -> Path | None:
    return next((other for other in others if path.is_relative_to(other) or other.is_relative_to(path)), None)
