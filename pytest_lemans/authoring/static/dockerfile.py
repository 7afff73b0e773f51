"""What a Dockerfile starts from, and what it copies from its context."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pytest_lemans.sandboxes.dockerfile import instructions, words_of

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^}]*))?\})")
_ASSIGNMENT = re.compile(r"""(\w+)=(?:"([^"]*)"|'([^']*)'|(\S*))""")
_FLAG = re.compile(r"--([\w-]+)(?:=(\S*))?\s+")


@dataclass(frozen=True)
class Copy:
    line: int
    source: str
    excluded: tuple[str, ...] = ()

    def takes(self, name: str) -> bool:
        """`name` is a file's path in the context."""
        parts = name.split("/")
        if any(fnmatchcase(each, pattern) for pattern in self.excluded for each in (name, *parts)):
            return False
        wanted = [part for part in posixpath.normpath(f"/{self.source}").split("/") if part]
        return len(wanted) <= len(parts) and all(map(fnmatchcase, parts, wanted))


@dataclass(frozen=True)
class Dockerfile:
    bases: tuple[tuple[int, str], ...]
    """Each image that a stage starts from or copies from, with its line."""
    copies: tuple[Copy, ...]
    """Only those that are sure to reach the final image."""


def parse_dockerfile(text: str) -> Dockerfile:
    arguments: dict[str, str] = {}
    stages: dict[str, list[Copy]] = {"scratch": []}
    bases: list[tuple[int, str]] = []
    copies: list[Copy] | None = None
    for line, verb, written in instructions(text):
        flags, rest = _flags(_expanded(written, arguments))
        words = words_of(rest)
        if verb == "ARG" and copies is None:
            arguments |= {name: "".join(value) for name, *value in _ASSIGNMENT.findall(rest)}
        elif verb == "FROM" and words:
            if words[0].lower() not in stages:
                bases.append((line, words[0]))
            copies = list(stages.get(words[0].lower(), ()))
            if len(words) == 3:
                stages[words[2].lower()] = copies
        elif verb in ("COPY", "ADD") and copies is not None:
            origins = flags.get("from", [])
            bases += [(line, name) for name in origins if name.lower() not in stages and not name.isdigit()]
            if not origins:
                copies += [Copy(line, source, tuple(flags.get("exclude", ()))) for source in words[:-1]]
    return Dockerfile(tuple(bases), tuple(copies or ()))


def _expanded(text: str, arguments: Mapping[str, str]) -> str:
    """A variable without a known value stays as it is written."""

    def value(use: re.Match[str]) -> str:
        known = arguments.get(use[1] or use[2])
        if use[3] == "+":
            return use[4] if known else ""
        if use[3] == "-":
            return known or use[4]
        return use[0] if known is None else known

    return _VARIABLE.sub(value, text)


def _flags(text: str) -> tuple[dict[str, list[str]], str]:
    flags: dict[str, list[str]] = {}
    while flag := _FLAG.match(text):
        flags.setdefault(flag[1].lower(), []).append(flag[2] or "")
        text = text[flag.end() :]
    return flags, text
