"""Temporary folders that name their process, so that those of a killed one can be found."""

import os
import re
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from pytest_lemans.results.claims import claim, is_claimed, release


def make_folder(kind: str, root: str | None = None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"lemans-{kind}-{os.getpid()}-", dir=root))
    # In another container that shares the folder, the pid means nothing.
    claim(folder)
    return folder


def discard_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    release(folder)


def abandoned_folders(kind: str) -> list[Path]:
    """This user's, whose process has ended."""
    found = []
    for folder in sorted(Path(tempfile.gettempdir()).resolve().glob(f"lemans-{kind}-*")):
        with suppress(OSError):
            status, name = folder.lstat(), re.fullmatch(rf"lemans-{kind}-(\d{{1,9}})-\w{{8}}", folder.name)
            ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
            if name and ours and not _exists(int(name[1])) and not is_claimed(folder):
                found.append(folder)
    return found


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
