"""Marks a runs directory as soon as a run is asked for, so that an earlier run's summary cannot pass for this one's.

A run that dies of a mistyped flag must leave the mark too, so this imports little and never fails.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

SUMMARY = "summary.json"
SHARDS = "shards"
_MARK = "unfinished.txt"


def parse_shard(text: str) -> tuple[int, int] | None:
    """`I/N`, with I from 1 to N."""
    match = re.fullmatch(r"\s*(\d{1,7})\s*/\s*(\d{1,7})\s*", text, re.ASCII)
    return (int(match[1]), int(match[2])) if match and 1 <= int(match[1]) <= int(match[2]) else None


def shard_folder(runs: Path, number: int, count: int) -> Path:
    """Each shard's summary has a place of its own, so that runs directories merge by copying."""
    return runs / SHARDS / f"{number}-of-{count}"


def mark_unfinished(runs: Path, shard: str | None) -> None:
    """A shard always marks, since its files may be copied over an earlier run's."""
    parsed = parse_shard(shard or "")
    folder = shard_folder(runs, *parsed) if parsed else runs
    with suppress(OSError):
        if shard is not None or (runs / SUMMARY).exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _MARK).write_text(f"{datetime.now(UTC).isoformat()}\n")


def clear_mark(folder: Path) -> None:
    (folder / _MARK).unlink(missing_ok=True)


def marked_since(folder: Path, finished: datetime | None) -> bool:
    """Whether a run began there after `finished`. Copying a later run's files over a mark does not remove it."""
    try:
        began = datetime.fromisoformat((folder / _MARK).read_text().strip())
        return finished is None or began > finished
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, ValueError, TypeError):
        return True
