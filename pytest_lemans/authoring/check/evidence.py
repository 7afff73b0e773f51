"""Where a check's trials are stored: out of every report's way, and no longer than they are of use."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.results.claims import claim, is_claimed, release

KEPT_CHECKS = 10
# The store reads no hidden folder.
_HIDDEN = ".check"


@contextmanager
def trial_folder(runs: Path | None, evidence: Collection[Path]) -> Iterator[Path]:
    """A new folder for one check. Without `runs`, it keeps only the trials that `evidence` holds at the end."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pytest-lemans", "checks")
    parent = (runs / _HIDDEN if runs else cache).absolute()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=parent))
    except OSError as error:
        message = f"trials cannot be stored in {parent}: {error.strerror}. Name another folder with --runs-dir"
        raise ConfigError(message) from error
    claim(folder)
    try:
        yield folder
    finally:
        _tidy(folder, None if runs else evidence)
        if not runs:
            _forget_old_checks(parent)
        release(folder)


def _tidy(folder: Path, kept: Collection[Path] | None) -> None:
    with suppress(OSError):
        for entry in list(folder.iterdir()):
            if entry.is_file():
                # The session's summary counts a mutant that fails as a broken task.
                entry.unlink()
                continue
            for trial in list(entry.iterdir()):
                if kept is not None and trial not in kept:
                    shutil.rmtree(trial, ignore_errors=True)
            with suppress(OSError):
                entry.rmdir()
        folder.rmdir()


def _forget_old_checks(parent: Path) -> None:
    """A check that is still running has claimed its folder."""
    with suppress(OSError):
        for folder in sorted(parent.iterdir(), reverse=True)[KEPT_CHECKS:]:
            if not is_claimed(folder):
                shutil.rmtree(folder, ignore_errors=True)
