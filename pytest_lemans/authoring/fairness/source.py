"""Reads diffs and source code of any language, as far as names and literals go."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@ ?(.*)")


@dataclass
class Hunk:
    start: int = 0
    """How many lines of the old file come before it."""
    heading: str = ""
    """The line that opens what it is in, if the diff tells."""
    lines: list[str] = field(default_factory=list)
    """Each with its mark."""


@dataclass
class Change:
    """What a patch does to one file."""

    path: str
    hunks: list[Hunk] = field(default_factory=list)

    @property
    def added(self) -> list[str]:
        return self.marked("+")

    @property
    def before(self) -> list[str]:
        """The lines that it removes, or shows around its own."""
        return self.marked("- ")

    def marked(self, marks: str) -> list[str]:
        return [line[1:] for hunk in self.hunks for line in hunk.lines if line[0] in marks]


def changes_of(patch: str) -> list[Change]:
    changes: list[Change] = []
    old = new = 0
    for line in patch.replace("\r\n", "\n").split("\n"):
        if old > 0 or new > 0:
            if not line.startswith("\\"):
                mark = line[0] if line.startswith(("+", "-")) else " "
                changes[-1].hunks[-1].lines.append(mark + line[1:])
                old, new = old - (mark != "+"), new - (mark != "-")
        elif line.startswith("+++ "):
            changes.append(Change(line[4:].partition("\t")[0].strip('"').removeprefix("b/")))
        elif changes and (hunk := _HUNK.match(line)):
            old, new = int(hunk[2] or 1), int(hunk[3] or 1)
            changes[-1].hunks.append(Hunk(int(hunk[1]) - bool(old), hunk[4]))
    return changes


def squeezed(text: str) -> str:
    """Without the blanks in which two spellings of one line differ."""
    return "".join(text.split())


def suffix_of(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


# Splits source code into names, numbers and strings.

WORD = re.compile(r"[^\W\d]\w*")
FENCED = re.compile(r"^ *(`{3,}|~{3,}).*?^ *\1", re.DOTALL | re.MULTILINE)
PROSE = (".md", ".rst", ".adoc", ".asciidoc", ".rdoc", ".1")
SCRIPT = (".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".mts", ".cts")
_WITH_SLASHES = (*SCRIPT, ".go", ".rs", ".java", ".kt", ".c", ".h", ".cc", ".cpp", ".cs", ".php", ".swift", ".proto")
CODE = (*_WITH_SLASHES, ".py", ".pyi", ".rb", ".sh", "")

_QUOTED = r'"(?:\\.|[^"\\\n])*+"'
_APOSTROPHES = r"'(?:\\.|[^'\\\n])*+'"
_TRIPLE = r'""".*?"""' + r"|'''.*?'''"
_REST = r"|(?P<name>[^\W\d]\w*)|(?P<number>\d[\w.]*)"
_SLASHES = r"(?P<comment>//[^\n]*|/\*.*?(?:\*/|\Z)|^[ \t]*\* [^\n]*)"
# After these, a slash opens a pattern.
_PATTERN = r"(?<=[(,~ ])/(?![ /*=])(?:\\.|[^/\\\n])++/(?=[a-z]?(?:[,).]|$| do))"
_HASH_TOKENS, _SLASH_TOKENS, _RUST_TOKENS = (
    re.compile(pattern + _REST, re.DOTALL | re.MULTILINE)
    for pattern in (
        rf"(?P<comment>(?<!\S)#[^\n]*|^[ \t]*r?(?:{_TRIPLE})(?=[ \t]*$))"
        rf"|(?P<string>[rbfu]{{0,2}}(?:{_TRIPLE}|{_QUOTED}|{_APOSTROPHES})|{_PATTERN})",
        rf"{_SLASHES}|(?P<string>{_QUOTED}|{_APOSTROPHES}|`[^`]*`|{_PATTERN})",
        rf"""{_SLASHES}|(?P<string>r#".*?"#|"(?:\\.|[^"\\])*+"|'\\?.')""",
    )
)
_LONGEST_LINE = 2000


class Token(NamedTuple):
    kind: str
    """`name`, `number`, `string` or `comment`, which a docstring is too."""
    text: str
    """A string's is without its quotes."""
    line: int
    last_line: int
    before: str
    after: str
    """The rest of its line, to either side."""


def tokens_of(path: str, text: str) -> Iterator[Token]:
    suffix = suffix_of(path)
    pattern = _RUST_TOKENS if suffix == ".rs" else _SLASH_TOKENS if suffix in _WITH_SLASHES else _HASH_TOKENS
    # Such a line is generated, and would be copied for each of its tokens.
    text = "\n".join(line if len(line) <= _LONGEST_LINE else "" for line in text.split("\n")) + "\n"
    line = place = 0
    for match in pattern.finditer(text):
        start, end = match.span()
        line += text.count("\n", place, start)
        place, kind, found = start, match.lastgroup or "", match[0]
        before, after = text[text.rfind("\n", 0, start) + 1 : start], text[end : text.find("\n", end)]
        last_line = line + found.count("\n")
        if kind == "string":
            found = found.lstrip("rbfu").strip("#")
            found = found[3:-3] if found[:3] in ('"""', "'''") else found[1:-1]
        yield Token(kind, found, line, last_line, before, after)


@dataclass
class Source:
    """A file after a change, or a piece of one whose whole is not known."""

    path: str
    lines: list[str]
    new: set[int]

    @cached_property
    def tokens(self) -> list[Token]:
        return list(tokens_of(self.path, "\n".join(self.lines)))

    @property
    def new_tokens(self) -> list[Token]:
        return [
            token
            for token in self.tokens
            if token.kind != "comment" and not self.new.isdisjoint(range(token.line, token.last_line + 1))
        ]


def sources_of(change: Change, starting: Mapping[str, str]) -> list[Source]:
    """The whole file where the change fits the starting one. Otherwise each hunk alone."""
    old = starting.get(change.path, "").replace("\r\n", "\n").split("\n")
    whole: list[str] = []
    place = 0
    for hunk in change.hunks:
        replaced = [line[1:] for line in hunk.lines if line[0] != "+"]
        if old[hunk.start : hunk.start + len(replaced)] != replaced:
            return [_source(change.path, [f" {each.heading}", *each.lines]) for each in change.hunks]
        whole += [*(f" {line}" for line in old[place : hunk.start]), *hunk.lines]
        place = hunk.start + len(replaced)
    return [_source(change.path, [*whole, *(f" {line}" for line in old[place:])])]


def _source(path: str, marked: list[str]) -> Source:
    kept = [line for line in marked if line[0] != "-"]
    return Source(path, [line[1:] for line in kept], {number for number, line in enumerate(kept) if line[0] == "+"})


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())


def depth_of(code: str, opening: str = "([{", closing: str = ")]}") -> int:
    """How many brackets it leaves open."""
    code = re.sub(f"{_QUOTED}|{_APOSTROPHES}", "", code)
    return sum(map(code.count, opening)) - sum(map(code.count, closing))
