"""What a stored trial's grading said, as lines that are safe to show."""

import os
from pathlib import Path

from pytest_lemans.graders.checks import CHECKS, failed_checks
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.text import one_line, printable, tail
from pytest_lemans.trial.stage import last_grading_name

_MOST_CHECKS = 20
_MOST_LINES = 30
_LOG_BYTES = 16_000


def grading_lines(trial: StoredTrial) -> list[str]:
    """What the trial's last grading said."""
    result, directory = trial.result, trial.directory.path
    lines = [f"grade: {one_line(result.grade_detail, 500)}"] if result.grade_detail else []
    checks_file, log_file = (last_grading_name(result, name) for name in (CHECKS, "verifier.log"))
    if checks := failed_checks(directory / checks_file):
        lines += ["failed checks:", *(f"  - {one_line(check)}" for check in checks[:_MOST_CHECKS])]
        if len(checks) > _MOST_CHECKS:
            lines.append(f"  and {len(checks) - _MOST_CHECKS} more")
    if log := end_of(directory / log_file):
        lines += [f"end of {log_file}:", *quoted(log)]
    return lines


def quoted(text: str) -> list[str]:
    """Behind a bar, no line can pass for pytest's own, or for a command to a CI service."""
    return [f"  | {line}".rstrip() for line in tail(printable(text), 3000).splitlines()[-_MOST_LINES:]]


def end_of(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            return file.read(_LOG_BYTES).decode(errors="replace").strip()
    except OSError:
        return ""
