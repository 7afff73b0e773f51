"""Reads a trial's files. They came out of a sandbox, so neither a name nor a link may lead anywhere else."""

import os
import stat
from pathlib import Path
from typing import BinaryIO


def artifact_names(directory: Path) -> list[str]:
    """Every regular file at any depth, sorted. A name that is not UTF-8 cannot be linked to, and is left out."""
    names = []
    unvisited = [""]
    while unvisited:
        prefix = unvisited.pop()
        try:
            with os.scandir(directory / prefix) as children:
                for child in children:
                    if child.is_dir(follow_symlinks=False):
                        unvisited.append(f"{prefix}{child.name}/")
                    elif child.is_file(follow_symlinks=False):
                        names.append(prefix + child.name)
        except OSError:
            continue
    return sorted(name for name in names if name.encode(errors="replace").decode() == name)


def read_artifact(directory: Path, name: str, limit: int) -> bytes | None:
    """The first `limit` bytes."""
    file = open_artifact(directory, name)
    if file is None:
        return None
    with file:
        return file.read(min(limit, os.fstat(file.fileno()).st_size))


def open_artifact(directory: Path, name: str) -> BinaryIO | None:
    """Opens each part of the name from the one before, so that no link can be slipped in after a check."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts):
        return None
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(directory, flags)
        for part in parts:
            parent = descriptor
            try:
                descriptor = os.open(part, flags, dir_fd=parent)
            finally:
                os.close(parent)
    except (OSError, ValueError):
        return None
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return os.fdopen(descriptor, "rb")
    os.close(descriptor)
    return None
