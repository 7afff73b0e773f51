"""Stores files whose names come from an agent or a grader, without letting one pose as the harness's own."""

import re
import unicodedata
from collections.abc import Mapping

from pytest_lemans.text import printable
from pytest_lemans.trial.record import TrialRecord

GRADING_FILE = re.compile(
    r"verifier(\.\w+)*\.log|(verifier\.refused_hosts|reward)(\.\d+)*\.txt"
    r"|(checks|reward)(\.\d+)*\.json|junit(\.\d+)*\.xml"
)
"""The harness's files that belong to one grading."""
TRIAL_FILE = re.compile(
    r"(result|trajectory|agent\.result)(\.\w+)*\.json|agent(\.\d+)*\.patch"
    r"|(spend|agent\.history)(\.\d+)*\.jsonl|refused_hosts(\.\d+)*\.txt|previous_grades"
)
"""Those that outlast it."""
_HARNESS_FILE = re.compile(f"{GRADING_FILE.pattern}|{TRIAL_FILE.pattern}")
_MAX_DEPTH = 16
_MAX_NAME_BYTES = 200


def store_artifacts(record: TrialRecord, files: Mapping[str, bytes]) -> None:
    """Refusals share one warning, so that many of them cannot crowd out others."""
    refused = [
        f"{name[:100]!r} ({refusal})"
        for name, content in files.items()
        if (refusal := _refusal(name) or _write(record, name, content))
    ]
    if refused:
        record.warn(f"{len(refused)} of the sandbox's files were not stored: {', '.join(refused)}")


def _refusal(name: str) -> str | None:
    parts = name.split("/")
    if printable(name) != name or any(part in ("", ".", "..") or re.search(r"[\n\t\\]", part) for part in parts):
        return "its name is not a plain relative path"
    if len(parts) > _MAX_DEPTH or len(name.encode()) > 4 * _MAX_NAME_BYTES:
        return "its path is too long"
    if any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
        return "its name is too long"
    folded = [_folded(part) for part in parts]
    # git obeys a planted repository, which a HEAD is enough to mark, and a .gitignore could hide the trial from it.
    speaks_to_git = parts[-1] == "HEAD" or any(part.startswith(".git") for part in folded)
    # Readers take a result.json at any depth for a trial.
    if _HARNESS_FILE.fullmatch(folded[0]) or "result.json" in folded or speaks_to_git:
        return "that name is reserved"
    return None


def _folded(name: str) -> str:
    """Names that some file system takes for the same come out equal."""
    visible = "".join(character for character in name if unicodedata.category(character) != "Cf")
    return unicodedata.normalize("NFKC", visible).casefold().rstrip(". ")


def _write(record: TrialRecord, name: str, content: bytes) -> str | None:
    try:
        if (record.directory.path / name).exists():
            return "the trial already has a file of that name"
        record.directory.write(name, content)
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or "this machine cannot spell its name"
    return None
