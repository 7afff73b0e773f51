"""The one reader of Dockerfiles: what the text tells of a build and its image, with no engine to ask."""

import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pytest_lemans.bench.digests import sha256
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import EnvironmentSettings, Image
from pytest_lemans.errors import ConfigError, UnsupportedError

_STARTUP = ("ENTRYPOINT", "CMD", "HEALTHCHECK")
_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(\S+)\s*$", re.IGNORECASE)
_SHELL_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")
_HEREDOC = re.compile(r"""\d*<<(-?)(["']?)([A-Za-z_][^<]*)\2""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^}]*))?\})")
_ASSIGNMENT = re.compile(r"""(\w+)=(?:"([^"]*)"|'([^']*)'|(\S*))""")
_FLAG = re.compile(r"--([\w-]+)(?:=(\S*))?\s+")
_MOUNTED = re.compile(r"(?:^|,)from=([^,]+)", re.IGNORECASE)
_PLATFORM_ARGUMENT = re.compile(r"\b(?:TARGET|BUILD)(?:PLATFORM|OS|ARCH|VARIANT)\b")
_CLASSIC_FLAGS = {"from", "chown"}


class _Instruction(NamedTuple):
    line: int
    """Its first."""
    verb: str
    """In capitals."""
    arguments: str
    has_heredoc: bool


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


@dataclass
class Dockerfile:
    frontend: str | None = None
    """The image that a `# syntax` line names."""
    needs_buildkit: bool = False
    bases: list[tuple[int, str]] = field(default_factory=list)
    """Each image that a stage starts from, copies from or mounts, with its line."""
    copies: list[Copy] = field(default_factory=list)
    """Only those that are sure to reach the final image."""
    added: list[str] = field(default_factory=list)
    """The sources of every ADD."""
    settings: dict[str, str] = field(default_factory=dict)
    """The last stage's WORKDIR, USER, ENTRYPOINT, CMD and HEALTHCHECK, unless a base image or a variable decides."""

    @property
    def images(self) -> list[str]:
        """All that a build needs, and that the text alone names."""
        names = [self.frontend, *(name for _, name in self.bases)]
        return [name for name in dict.fromkeys(names) if name and "$" not in name]


def read_dockerfile(path: Path, given: Iterable[tuple[str, str]] = ()) -> Dockerfile:
    try:
        return parse_dockerfile(path.read_text(encoding="utf-8-sig", errors="replace"), given)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from error


def parse_dockerfile(text: str, given: Iterable[tuple[str, str]] = ()) -> Dockerfile:
    """`given` are the build's arguments."""
    directives = dict(_directives(text))
    found = Dockerfile(directives.get("syntax"), needs_buildkit="syntax" in directives)
    arguments: dict[str, str] = {}
    stages: dict[str, tuple[list[Copy], dict[str, str]]] = {"scratch": ([], {})}
    in_stage = False
    for line, verb, written, has_heredoc in _instructions(text, directives.get("escape", "\\")):
        flags, rest = _flags(_expanded(written, arguments))
        words = _words_of(rest)
        origins = [*flags.get("from", ()), *_MOUNTED.findall(",".join(flags.get("mount", ())))]
        found.bases += [(line, name) for name in origins if name.lower() not in stages and not name.isdigit()]
        newer_flag = verb in ("RUN", "COPY", "ADD") and not flags.keys() <= _CLASSIC_FLAGS
        found.needs_buildkit |= has_heredoc or newer_flag or bool(_PLATFORM_ARGUMENT.search(written))
        if verb == "ARG" and not in_stage:
            arguments |= {name: "".join(value) for name, *value in _ASSIGNMENT.findall(rest)} | dict(given)
        elif verb == "FROM" and words:
            if words[0].lower() not in stages:
                found.bases.append((line, words[0]))
            copies, settings = stages.get(words[0].lower(), stages["scratch"])
            found.copies, found.settings, in_stage = list(copies), dict(settings), True
            if len(words) == 3:
                stages[words[2].lower()] = found.copies, found.settings
        elif verb in ("COPY", "ADD") and not origins:
            sources = [source for source in words[:-1] if not source.startswith("<<")]
            found.copies += [Copy(line, source, tuple(flags.get("exclude", ()))) for source in sources]
            found.added += sources if verb == "ADD" else ()
        elif verb == "WORKDIR":
            folder = posixpath.join(found.settings.get(verb, ""), written.strip("\"'"))
            found.settings[verb] = posixpath.normpath(folder)
        elif verb == "USER":
            found.settings[verb] = written.strip("\"'")
        elif verb in _STARTUP:
            found.settings[verb] = written
    found.settings = {verb: value for verb, value in found.settings.items() if _is_definite(verb, value)}
    return found


def stated_settings(image: Image | None) -> dict[str, str]:
    return read_dockerfile(image.dockerfile).settings if image and image.dockerfile else {}


def command_of(arguments: str) -> list[str]:
    """The program and arguments of an ENTRYPOINT or a CMD, in either of its forms."""
    return _json_list(arguments) or ["/bin/sh", "-c", arguments]


def refuse_startup(environment: EnvironmentSettings, backend: str, *verbs: str) -> None:
    """For a backend that does not run these instructions of an image."""
    image = environment.image
    if not (environment.runs_entrypoint and image and image.dockerfile):
        return
    if needed := sorted(stated_settings(image).keys() & set(verbs)):
        raise UnsupportedError(
            f"The {backend} backend does not run the {needed[0]} of {shown(image.dockerfile)}. "
            "Use --lemans-backend docker."
        )


@cache
def executables_digest(image: Image) -> str:
    """Of which files in the build context can be run, which the image's own digest leaves out. Empty if none."""
    if image.dockerfile is None:
        return ""
    context = image.context or image.dockerfile.parent
    files = (Path(folder, name) for folder, _, names in os.walk(context) for name in names)
    names = sorted(str(file.relative_to(context)) for file in files if file.is_file() and file.stat().st_mode & 0o100)
    return sha256(ascii(names).encode()) if names else ""


def _directives(text: str) -> Iterator[tuple[str, str]]:
    """Below any other line, a directive is a comment."""
    for line in text.split("\n"):
        if not (directive := _DIRECTIVE.match(line)):
            return
        yield directive[1].lower(), directive[2]


def _instructions(text: str, escape: str) -> Iterator[_Instruction]:
    """With continued lines joined, and without comments and the bodies of here-documents."""
    lines = [line.removesuffix("\r") for line in text.split("\n")]
    numbered = enumerate(lines, 1)
    for first, opening in numbered:
        if not _says_something(opening):
            continue
        joined = opening.strip()
        while joined.endswith(escape):
            joined = joined[:-1] + next((line.rstrip() for _, line in numbered if _says_something(line)), "")
        verb, *rest = joined.split(None, 1) or [""]
        verb, arguments = verb.upper(), "".join(rest).strip()
        words = (
            _SHELL_WORD.findall(re.sub(r"(<<-?)\s+", r"\1", arguments))
            if verb in ("RUN", "COPY", "ADD", "ONBUILD")
            else []
        )
        # What no line ends, such as a shift in `$((1 << n))`, is no here-document.
        heredocs = [each for each in map(_HEREDOC.fullmatch, words) if each and each[3] in map(str.strip, lines)]
        yield _Instruction(first, verb, arguments, bool(heredocs))
        for heredoc in heredocs:
            indent = "\t" if heredoc[1] else ""
            next((line for _, line in numbered if line.lstrip(indent) == heredoc[3]), None)


def _says_something(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")


def _json_list(arguments: str) -> list[str] | None:
    try:
        return [str(word) for word in json.loads(arguments)] if arguments.startswith("[") else None
    except ValueError:
        return None


def _words_of(arguments: str) -> list[str]:
    try:
        return _json_list(arguments) or shlex.split(arguments)
    except ValueError:
        return arguments.split()


def _is_definite(verb: str, value: str) -> bool:
    if verb in _STARTUP:
        return re.sub(r"[\s\"]", "", value).upper() not in ("[]", "NONE")
    return "$" not in value and (verb == "USER" or value.startswith("/"))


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
