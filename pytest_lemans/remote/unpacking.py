"""Adds the trials of an orchestrator's archive to a runs directory. The archive is hostile, and may be incomplete."""

import errno
import gzip
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, cast

from pytest_lemans.errors import ConfigError, TransferError
from pytest_lemans.reports.untried import stored_notes
from pytest_lemans.results.claims import is_claimed
from pytest_lemans.results.ledger import LEDGER
from pytest_lemans.results.store import RESULT, TRIAL_ID, TrialDirectory
from pytest_lemans.sandboxes.transfer import open_untrusted
from pytest_lemans.text import one_line

LARGEST_ARCHIVE = 32 * 1024**3
"""Bytes, packed or unpacked."""
_MOST_ENTRIES = 2_000_000
_DEEPEST = 100
_LARGEST_READ = 1024**2
_TOP = "runs"
_DISK_FAULTS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_RESERVED = frozenset({"summary.json", "summary.md", "report.csv", RESULT, LEDGER})


def unpack(archive: Path, runs_directory: Path) -> list[str]:
    """The ids of the trials that were added. Raises TransferError, and adds none, if the archive is damaged."""
    return Unpacker(runs_directory).unpack(archive)


class Unpacker:
    """Looks through the runs directory once, for any number of archives."""

    def __init__(self, runs_directory: Path) -> None:
        self._root = runs_directory
        # Wherever it is: a trial that was moved, be it to `_trash`, must not come back and count twice.
        self._known = {trial.name: trial for trial in _trials_below(runs_directory)}

    def lacks(self, trial_id: str) -> bool:
        """Whether a finished trial of this id would be added."""
        here = self._known.get(trial_id)
        return here is None or (_outcome(here) == "pending" and not is_claimed(here))

    def unpack(self, archive: Path) -> list[str]:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            # Hidden, so that no report reads it, and on the same disk, so that a trial arrives by one rename.
            with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=self._root) as name:
                staged, replaced = Path(name, "staged"), Path(name, "replaced")
                staged.mkdir()
                replaced.mkdir()
                _extract(archive, staged)
                top = staged / _TOP if os.listdir(staged) == [_TOP] else staged
                trials = list(_trials_below(top))
                added = [trial.name for trial in trials if self._add(trial, trial.relative_to(top), replaced)]
                for note in stored_notes(top).values():
                    note.store(self._root)
                return added
        except (OSError, EOFError, ValueError, RecursionError, tarfile.TarError, zlib.error) as error:
            if isinstance(error, OSError) and (error.errno in _DISK_FAULTS or not os.path.isdir(self._root)):
                raise ConfigError(f"cannot store trials in {self._root}: {error.strerror}; see --runs-dir") from error
            raise TransferError(f"cannot unpack {one_line(archive.name)}: {one_line(str(error))}") from error

    def _add(self, trial: Path, relative: Path, replaced: Path) -> bool:
        if not self.lacks(trial.name):
            return False
        if target := self._known.get(trial.name):
            if _outcome(trial) in ("pending", None):
                return False
            target.rename(replaced / trial.name)
        else:
            target = self._room_for(relative)
        try:
            trial.rename(target)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False  # Another pull was quicker.
            raise
        self._known[trial.name] = target
        return True

    def _room_for(self, relative: Path) -> Path:
        folder = self._root
        for name in relative.parts[:-1]:
            folder /= name
            if name in _RESERVED or folder.is_symlink() or _is_trial(folder):
                raise ValueError(f"{relative.name} cannot go into {folder}, which is a link, a trial or a file's name")
            folder.mkdir(exist_ok=True)
        return folder / relative.name


def _is_trial(path: Path) -> bool:
    return bool(TRIAL_ID.search(path.name)) and any(os.path.lexists(path / name) for name in (RESULT, LEDGER))


def _trials_below(root: Path) -> Iterator[Path]:
    for parent, names, _ in os.walk(root):
        folders = [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        names.clear()
        for folder in folders:
            if _is_trial(folder):
                yield folder
            else:
                names.append(folder.name)


def _outcome(trial: Path) -> str | None:
    try:
        return TrialDirectory(trial).load().outcome.name
    except (OSError, ValueError):
        return None


class _BoundedGzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        """tarfile reads an extended header whole, whatever size it claims."""
        if size is None or not 0 <= size <= _LARGEST_READ or self.tell() > LARGEST_ARCHIVE:
            raise ValueError("it is too large, or one of its headers is")
        return super().read(size)


def _extract(archive: Path, folder: Path) -> None:
    """Only plain files are written, without their owners and modes."""
    room = min(LARGEST_ARCHIVE, shutil.disk_usage(folder).free)
    with _BoundedGzip(archive) as stream, open_untrusted(cast(IO[bytes], stream)) as entries:
        for count, entry in enumerate(entries, 1):
            room -= entry.size
            if room < 0 or count > _MOST_ENTRIES:
                raise ValueError("it holds more than the limit, or than the disk has room for")
            path = PurePosixPath(entry.name)
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{entry.name} leads out of the runs directory")
            if entry.isfile() and 0 < len(path.parts) <= _DEEPEST:
                _write(entries, entry, folder / path)
        # tarfile takes a damaged header for the end. The checksum, which comes last, tells them apart.
        while rest := stream.read(_LARGEST_READ):
            if rest.strip(b"\0"):
                raise ValueError("it has a damaged header")


def _write(entries: tarfile.TarFile, entry: tarfile.TarInfo, path: Path) -> None:
    content = entries.extractfile(entry)
    assert content is not None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, _LARGEST_READ // 4)
    except OSError as error:
        # An agent chooses the names of its logs, and must not lose us its trial by one that this disk refuses.
        if error.errno not in (errno.ENAMETOOLONG, errno.EILSEQ):
            raise
