"""Finds the scratch folders of this user's local sandboxes. Their processes end with the harness."""

import json
import os
import stat
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from pytest_lemans.errors import SandboxError
from pytest_lemans.results.temporary import abandoned_folders
from pytest_lemans.sandboxes.local.scratch import LABELS_FILE, PREFIX, remove_tree
from pytest_lemans.sandboxes.protocol import Leftover


def scratch_folders() -> list[Leftover]:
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
    labelled = {leftover.name for leftover in scratch_folders()}
    return [folder for folder in abandoned_folders("local") if str(folder) not in labelled]


def _remove(folder: Path) -> None:
    try:
        remove_tree(folder)
    except OSError as error:
        if folder.exists():
            raise SandboxError(str(error)) from error
