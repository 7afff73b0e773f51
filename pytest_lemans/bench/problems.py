"""What can be wrong with a bench."""

import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.text import printable

# Bounds on the files that the host parses, far above what a real bench needs.

LARGEST_FILE = 4 * 2**20
DEEPEST_NESTING = 64
MOST_VALUES = 100_000
MOST_CHARACTERS = 4 * LARGEST_FILE
LONGEST_NUMBER = 1000

TOO_DEEP = f"the YAML nests more than {DEEPEST_NESTING} levels deep; flatten it"


class LimitError(Exception):
    """The message gives the cause and the fix, but not the file."""


def check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise LimitError(f"the file is larger than {LARGEST_FILE >> 20} MB; move its data to a setup file")


# Collects what is wrong with a bench, so that the user sees all of it at once.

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

    def has_errors_outside(self, tasks: Collection[Path]) -> bool:
        return any(_task_of(file, tasks) is None for files in self._errors.values() for file in files)

    def errors_by_task(self, tasks: Collection[Path]) -> dict[Path, list[str]]:
        """Those in the files of each of these folders, named from there."""
        found: dict[Path, list[str]] = {}
        for (key, message), files in self._errors.items():
            for file in files:
                if task := _task_of(file, tasks):
                    place = "" if file == task else file.relative_to(task).as_posix()
                    found.setdefault(task, []).append(printable(": ".join(filter(None, (place, key, message)))))
        return found

    def raise_errors(self) -> None:
        """Raise one ConfigError for all errors. It lists the warnings too, since a misspelt key is often the cause."""
        if not self._errors:
            return
        count = sum(map(len, self._errors.values()))
        lines = _lines(self._errors) + [f"warning: {line}" for line in self.warnings()]
        heading = [f"the bench has {count} errors:"] if count > 1 else []
        raise ConfigError("\n  ".join(heading + lines))


def _task_of(file: Path, tasks: Collection[Path]) -> Path | None:
    return next((folder for folder in (file, *file.parents) if folder in tasks), None)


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


# Whether a key that no setting has is a slip, which is an error, or a note that can be ignored. For every format.

_LIKENESS = 0.8
# People put these anywhere as notes, and no trial depends on them.
_LABELS = frozenset(
    {"name", "description", "version", "source", "authors", "email", "keywords", "tags", "difficulty", "metadata"}
)
_SAFEGUARD = re.compile(
    r"(?:^|_)(?:network|internet|offline|isolation|prices?|pricing|budget|limits?|timeout"
    r"|allowlist|memory|ram|disk|max_(?:cost|spend|steps|turns|time|tokens))(?:_|$)"
)


@dataclass(frozen=True)
class UnknownKey:
    prefix: str
    """The path of its section, with a final dot."""
    key: str
    value: object
    siblings: Sequence[str]
    """The keys that its section has."""
    elsewhere: Mapping[str, str]
    """The path of every other setting, with the advice for someone who meant that one."""
    guarded: bool = False
    """Whether its section is a network, a price or a limit."""

    def report(self, file: Path, problems: Problems) -> None:
        if fix := self._fix():
            problems.error(file, self.prefix + self.key, f"unknown key; {fix}")
        else:
            self.warn(file, problems)

    def warn(self, file: Path, problems: Problems) -> None:
        problems.warn(file, self.prefix + self.key, f"{UNKNOWN_KEY}; {suggest(self.key, self.siblings)}")

    def _fix(self) -> str | None:
        """None for a key that nobody can have meant as a setting."""
        written, colon, value = self.key.partition(":")
        word = _plain(written)
        if colon and word in self.siblings:
            return f"put a space after the colon, as in `{word}: {value}`"
        if word not in self.siblings and (moved := self._moved([word])):
            return moved
        if like := _alike(word, self.siblings):
            return f"did you mean `{like[0]}`?"
        if moved := self._moved(_alike(word, [path.rpartition(".")[2] for path in self.elsewhere])):
            return moved
        if self.guarded or _SAFEGUARD.search(word):
            return suggest(word, self.siblings)
        for inner in _keys_below(self.value):
            if _SAFEGUARD.search(inner) and (moved := self._moved([inner])):
                return f"`{inner}` has no effect below it: {moved}"
        return None

    def _moved(self, names: Sequence[str]) -> str | None:
        paths = [path for name in names[:1] for path in self.elsewhere if f".{path}".endswith(f".{name}")]
        if not paths or names[0] in _LABELS:
            return None
        section = self.prefix.partition(".")[0]
        nearest = max(paths, key=lambda path: (path.startswith(self.prefix), path.startswith(section), -len(path)))
        return self.elsewhere[nearest]


def suggest(word: str, known: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"did you mean `{nearest[0]}`?" if nearest else f"use one of: {', '.join(known)}"


def _plain(key: str) -> str:
    """`costLimit`, `Cost-Limit` and `cost limit` all become `cost_limit`."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", key).strip("_").lower()


def _alike(word: str, known: Sequence[str]) -> list[str]:
    """Best first. In a short word, two swapped letters or a wrong one weigh too much for difflib."""
    close = difflib.get_close_matches(word, known, cutoff=_LIKENESS)
    same_length = (name for name in known if len(name) == len(word) > 3 and name[0] == word[0])
    return close or [
        name
        for name in same_length
        if sorted(name) == sorted(word) or sum(a != b for a, b in zip(name, word, strict=True)) == 1
    ]


def _keys_below(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield str(key)
            yield from _keys_below(inner)
