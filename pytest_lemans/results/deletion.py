"""Finds and deletes stored trials, and nothing else."""

import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pytest_lemans.results.claims import is_claimed
from pytest_lemans.results.ledger import LEDGER
from pytest_lemans.results.store import RESULT, TRIAL_ID, Store, StoredTrial, Unreadable, read_result_file, safe_name


@dataclass(frozen=True)
class Criteria:
    tasks: Collection[str] = ()
    ttl: float | None = None
    """Seconds since the trial finished. One without a finish time is always old enough."""
    invalid: bool = False

    def match(self, found: StoredTrial | Unreadable) -> bool:
        if isinstance(found, Unreadable):
            task = TRIAL_ID.sub("", found.path.parent.name)
            named = not self.tasks or task in self.tasks or task in map(safe_name, self.tasks)
            return self.invalid and found.path.name == RESULT and named
        result = found.result
        if (self.tasks and result.task not in self.tasks) or (self.invalid and result.scored):
            return False
        finished = result.finished_at
        return self.ttl is None or finished is None or (datetime.now(UTC) - finished).total_seconds() > self.ttl


def find(root: Path, criteria: Criteria) -> tuple[list[Path], list[tuple[Path, str]]]:
    """The directories to delete, and those that match but must stay, each with the reason."""
    doomed, kept = [], []
    for found in filter(criteria.match, Store(root).scan()):
        directory = found.path.parent if isinstance(found, Unreadable) else found.directory.path
        if reason := _reason_to_keep(root, directory, found):
            kept.append((directory, reason))
        else:
            doomed.append(directory)
    return doomed, kept


def _reason_to_keep(root: Path, directory: Path, found: StoredTrial | Unreadable) -> str | None:
    if directory == root:
        return "it is the runs directory itself"
    if not TRIAL_ID.search(directory.name) and not (
        isinstance(found, StoredTrial) and found.result.trial == directory.name
    ):
        return "it is not named like a trial"
    if (directory / RESULT).is_symlink():
        return f"its {RESULT} is a link"
    if isinstance(found, Unreadable) and not _is_damaged_trial(directory):
        return f"its {RESULT} may be another program's"
    return "it is still running" if is_claimed(directory) else None


def _is_damaged_trial(directory: Path) -> bool:
    """Other harnesses name their directories and results as we do, but their JSON is whole and names no trial."""
    try:
        content = read_result_file(directory / RESULT)
    except FileNotFoundError:
        return (directory / LEDGER).exists()
    except (OSError, ValueError):
        return False
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError):
        return True
    return isinstance(stored, dict) and directory.name in (stored.get("trial"), stored.get("run"))


def delete(root: Path, directory: Path) -> None:
    """Also removes the parents that this leaves empty, below `root`."""
    # The result goes last, so that a deletion that fails or is interrupted can be found and repeated.
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name == RESULT)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry)
        else:
            os.unlink(entry)
    directory.rmdir()
    with suppress(OSError):
        for parent in directory.relative_to(root).parents[:-1]:
            (root / parent).rmdir()
