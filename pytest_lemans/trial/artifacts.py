"""Stores files whose names come from an agent or a grader, without letting one pose as the harness's own."""

import re

from pytest_lemans.text import printable
from pytest_lemans.trial.record import TrialRecord

_HARNESS_FILE = re.compile(
    r"(result|trajectory|agent\.result)(\.\w+)?\.json|agent(\.\d+)?\.patch|verifier(\.\w+)*\.log"
    r"|(spend|agent\.history(\.\d+)?)\.jsonl|refused_hosts\.txt",
    re.IGNORECASE,
)
_MAX_DEPTH = 16
_MAX_NAME_BYTES = 200


def store_artifact(record: TrialRecord, name: str, content: bytes) -> None:
    if refusal := _refusal(record, name):
        record.warn(f"{name[:200]!r} was not stored: {refusal}")
        return
    try:
        record.directory.write(name, content)
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        record.warn(f"{name!r} was not stored: a file has the name of its folder")


def _refusal(record: TrialRecord, name: str) -> str | None:
    parts = name.split("/")
    if printable(name) != name or any(part in ("", ".", "..") or re.search(r"[\n\t\\]", part) for part in parts):
        return "its name is not a plain relative path"
    if len(parts) > _MAX_DEPTH or len(name.encode()) > 4 * _MAX_NAME_BYTES:
        return "its path is too long"
    if any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
        return "its name is too long"
    lowered = [part.lower() for part in parts]
    # Readers take a result.json at any depth for a trial, and git would obey a planted repository.
    if _HARNESS_FILE.fullmatch(parts[0]) or "result.json" in lowered or ".git" in lowered:
        return "that name is reserved"
    if (record.directory.path / name).exists():
        return "the trial already has a file of that name"
    return None
