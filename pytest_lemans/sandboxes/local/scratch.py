"""The host folder that holds everything one sandbox writes."""

import json
import os
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

PREFIX = "lemans-local-"
LABELS_FILE = "labels.json"

_OPEN_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def create_scratch(labels: Mapping[str, str]) -> Path:
    """The name holds the owner's pid, and the labels lie where the sandbox cannot reach them."""
    scratch = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{os.getpid()}-")).resolve()
    try:
        (scratch / LABELS_FILE).write_text(json.dumps(dict(labels)))
    except BaseException:
        remove_tree(scratch)
        raise
    return scratch


def remove_tree(root: Path) -> None:
    """Remove a tree of any depth and any modes, following no link. Nothing may be running in it.

    `shutil.rmtree` recurses and holds a descriptor for each level, so a deep tree defeats it.
    """
    current = os.open(root, _OPEN_DIRECTORY)
    try:
        levels = [_remove_files(current)]
        while levels[0]:
            if levels[-1]:
                os.chmod(levels[-1][-1], stat.S_IRWXU, dir_fd=current)
                current = _move(current, levels[-1][-1])
                levels.append(_remove_files(current))
            else:
                levels.pop()
                current = _move(current, "..")
                os.rmdir(levels[-1].pop(), dir_fd=current)
    finally:
        os.close(current)
    os.rmdir(root)


def _remove_files(directory: int) -> list[str]:
    """Return the names of the folders that remain."""
    folders = []
    for entry in list(os.scandir(directory)):
        if entry.is_dir(follow_symlinks=False):
            folders.append(entry.name)
        else:
            os.unlink(entry.name, dir_fd=directory)
    return folders


def _move(directory: int, name: str) -> int:
    entered = os.open(name, _OPEN_DIRECTORY, dir_fd=directory)
    os.close(directory)
    return entered
