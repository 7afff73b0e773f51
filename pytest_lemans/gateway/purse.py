"""What a whole run has spent of its budget. It is on disk, since the gateway and every worker add to it."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Sums of floats miss a round cap by a hair, on either side.
_PLACES = 9


@dataclass(frozen=True)
class Purse:
    path: Path
    cap: float

    def add(self, dollars: float, reserve: float = 0) -> None:
        """`reserve` changes what is set aside for calls of unknown cost."""
        with shared_record(self.path) as record:
            record["spent"] = record.get("spent", 0) + dollars
            record["reserved"] = record.get("reserved", 0) + reserve

    def spent(self) -> float:
        """Known dollars only."""
        return float(_read(self.path).get("spent", 0))

    def reserved(self) -> float:
        return float(_read(self.path).get("reserved", 0))

    def left(self, set_aside: float = 0) -> float:
        record = _read(self.path)
        return round(self.cap - float(record.get("spent", 0) + record.get("reserved", 0)) - set_aside, _PLACES)


@contextmanager
def shared_record(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON object that one process changes at a time. One that dies midway leaves it as it was."""
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        record = _read(path)
        before = json.dumps(record)
        yield record
        if (after := json.dumps(record)) != before:
            draft = path.with_suffix(".draft")
            draft.write_text(after)
            draft.replace(path)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
