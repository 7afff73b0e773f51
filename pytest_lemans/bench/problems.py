"""Collects what is wrong with a bench, so that the user sees all of it at once."""

import os
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.text import printable

# A fault that thousands of generated tasks share must not bury the others.
_FILES_SHOWN = 5

UNKNOWN_KEY = "unknown key, ignored"

_Findings = dict[tuple[str, str], dict[Path, None]]


class Problems:
    def __init__(self) -> None:
        self._errors: _Findings = {}
        self._warnings: _Findings = {}

    def error(self, file: Path, key: str, message: str) -> None:
        """`message` gives the cause and the fix. `key` is empty when the whole file is at fault."""
        self._errors.setdefault((key, message), {})[file] = None

    def has_error(self, file: Path) -> bool:
        return any(file in files for files in self._errors.values())

    def unreadable(self, path: Path, error: OSError) -> None:
        self.error(path, "", f"cannot be read ({error.strerror}); check its permissions")

    def warn(self, file: Path, key: str, message: str) -> None:
        self._warnings.setdefault((key, message), {})[file] = None

    def warnings(self) -> tuple[str, ...]:
        return tuple(_lines(self._warnings))

    def notices(self) -> tuple[tuple[Path, str, str], ...]:
        return tuple((file, key, message) for (key, message), files in self._warnings.items() for file in files)

    def raise_errors(self) -> None:
        """Raise one ConfigError for all errors. It lists the warnings too, since a misspelt key is often the cause."""
        if not self._errors:
            return
        count = sum(map(len, self._errors.values()))
        lines = _lines(self._errors) + [f"warning: {line}" for line in self.warnings()]
        heading = [f"the bench has {count} errors:"] if count > 1 else []
        raise ConfigError("\n  ".join(heading + lines))


def shown(path: Path) -> str:
    """A path as the user would type it."""
    try:
        return str(path.relative_to(os.getcwd()))
    except (ValueError, OSError):
        return str(path)


def _lines(findings: _Findings) -> list[str]:
    lines = []
    for (key, message), files in findings.items():
        places = [shown(file) for file in list(files)[:_FILES_SHOWN]]
        if len(files) > _FILES_SHOWN:
            places[-1] += f" and {len(files) - _FILES_SHOWN} more"
        lines += [printable(": ".join(filter(None, (place, key, message)))) for place in places]
    return lines
