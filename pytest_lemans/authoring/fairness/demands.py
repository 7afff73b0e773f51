"""Finds what hidden tests demand that an agent has no way to know."""

import builtins
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath

from pytest_lemans.authoring.fairness.interface import declarations_of
from pytest_lemans.authoring.fairness.source import (
    CODE,
    FENCED,
    PROSE,
    WORD,
    Change,
    Source,
    Token,
    depth_of,
    indent_of,
    squeezed,
    suffix_of,
)
from pytest_lemans.text import one_line
from pytest_lemans.trial.leaks import SOLVERS

# Narrows the tests to those that decide.

_TEST = re.compile(
    r"""\s*(?:(?:async\s+)?(?:def|func|fn)\s+(?P<name>[Tt]est\w*)\b
    |(?:test|it|specify)[ (]\s*(["'])(?P<title>[^#$%\\]+?)\2)""",
    re.VERBOSE,
)


def deciding_part(tests: Sequence[Source], deciding: Sequence[str]) -> list[Source]:
    """Without the new lines of other tests. A line outside any test may serve them all."""
    spelled = [f" {_plain(name)} " for name in deciding]
    found = [
        (place, match.lastgroup, lines, any(f" {_plain(match['name'] or match['title'])} " in each for each in spelled))
        for place, source in enumerate(tests)
        for match, lines in tests_in(source)
    ]
    # A runner may report only functions, or only titles, or spell them in a way that is not known here.
    reported = {kind for _, kind, _, decides in found if decides}
    parts = [replace(source, new=set(source.new)) for source in tests]
    for place, kind, lines, decides in found:
        if kind in reported and not decides:
            parts[place].new.difference_update(lines)
    return parts


def tests_in(source: Source) -> Iterator[tuple[re.Match[str], range]]:
    for start, line in enumerate(source.lines):
        if match := _TEST.match(line):
            later = ((number, source.lines[number]) for number in range(start + 1, len(source.lines)))
            ends = (n for n, text in later if text.strip()[:1] not in ")" and indent_of(text) <= indent_of(line))
            yield match, range(start, next(ends, len(source.lines)))


def _plain(text: str) -> str:
    """Only its words, so that quoting, case and wrapping do not count."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"\\[ntr]", " ", text).lower()))


# What the agent can read.


class Given:
    def __init__(self, instruction: str, files: Sequence[str]) -> None:
        self.instruction = instruction
        self._texts = [instruction, *files]

    def has_name(self, name: str) -> bool:
        pattern = re.compile(rf"{re.escape(name)}(?!\w)(?<!\w.{{{len(name)}}})")
        return any(name in text and pattern.search(text) for text in self._texts)

    def has_text(self, text: str) -> bool:
        words = _plain(text).split()
        # Between two words may stand the end of one literal and the start of the next.
        pattern = re.compile(r"(?:\\[ntr]|\b[rf]['\"]|[\W_])*+".join(map(re.escape, words)))
        return any(all(word in each for word in words) and pattern.search(each) for each in self._lower)

    @cached_property
    def _lower(self) -> list[str]:
        return [text.lower() for text in self._texts]


@dataclass(frozen=True)
class Demand:
    kind: str
    text: str
    sure: bool

    def __str__(self) -> str:
        return f"the {self.kind} `{one_line(self.text, 100)}`"


_GENERATED = (".lock", ".sum", ".mod", ".svg")


def unstated(
    given: Given, tests: Sequence[Source], edits: Sequence[Change], solution: Sequence[Source]
) -> list[Demand]:
    """`edits` are the changes that made `tests`."""
    # Grading replaces a file that both have, so the agent need not write it.
    replaced = {edit.path for edit in edits}
    solution = [
        each for each in solution if suffix_of(each.path) not in (*PROSE, *_GENERATED) and each.path not in replaced
    ]
    tests = [source for source in tests if suffix_of(source.path) not in (*PROSE, *_GENERATED)]
    shared = [*_texts(given, tests, solution), *_numbers(given, tests, solution)]
    if any(PurePosixPath(source.path).name in SOLVERS for source in solution):
        # A script shares inputs and tools with the tests, and may spell out a result that it was meant to find.
        asserted = " \n ".join(
            _plain(token.text) for source in tests for token in source.new_tokens if _is_asserted(token)
        )
        shared = [replace(each, sure=False) for each in shared if f" {_plain(each.text)} " in f" {asserted} "]
    demands = [
        *_names(given, tests, solution),
        *shared,
        *_changed_expectations(given, tests, edits),
    ]
    return list({demand.text: demand for demand in reversed(demands)}.values())[::-1]


# Names that the solution declares and the tests use.

_BINDS = re.compile(
    r"\b(?:def|class|func|fn|function|const|let|var|type|struct|as|mut|lambda)\s+$|\bfor\s[\w\s,(]*(?<!\bin\s)$"
)
_ARROW = re.compile(r"[\w\s,]*\)?\s*=>")
_ASSIGNED = re.compile(r"(?:\s*,\s*\w+)*\s*(?::=|=>|=(?![=~])|:\s*[\w\[\]., |]+=|\|)")
_SIGNATURE = re.compile(r"\b(?:def|func|fn|function|lambda)\b[^{]*$")
_MEMBER = re.compile(r"(?:\.|::|->)$")
_OF_PYTHON = {name for each in (builtins, str, list, dict, set) for name in dir(each)}
_LIBRARIES = {*sys.stdlib_module_names, "pytest", "np", "pd", "assert", "require", "t", "jest"}
_SHORTEST_NAME = 3


def used_names(tokens: Sequence[Token]) -> Iterator[Token]:
    for token in tokens:
        if token.kind == "name":
            yield token
        elif token.kind == "string" and re.search(r"(?:patch|[gs]etattr|hasattr|spyOn)[\w.]*\([^()]*$", token.before):
            yield from (token._replace(text=word, before=".") for word in WORD.findall(token.text))


def _is_keyword(token: Token) -> bool:
    """Of a call's arguments, or of a literal's fields."""
    if _SIGNATURE.search(token.before):
        return False
    return bool(re.match(r"=(?![=~ ])|:(?![:=]|[\w\[\]., |]+= )", token.after)) and token.before.rstrip()[-1:] in "(,{"


def _is_bound(token: Token) -> bool:
    if _MEMBER.search(token.before):
        return bool(re.search(r"\b(?:self|this|cls)\.$", token.before) and re.match(r"\s*=(?!=)", token.after))
    if _is_keyword(token):
        return False
    is_assigned = _ASSIGNED.match(token.after) and depth_of(token.before, "(", ")") <= 0
    return bool(
        is_assigned or _BINDS.search(token.before) or _SIGNATURE.search(token.before) or _ARROW.match(token.after)
    )


def _names(given: Given, tests: Sequence[Source], solution: Sequence[Source]) -> Iterator[Demand]:
    declared: set[str] = set()
    parameters: set[str] = set()
    for source in solution:
        fresh = {token.text for token in source.new_tokens}
        for declaration in declarations_of(source.path, "\n".join(source.lines)):
            declared |= {declaration.name} & fresh
            if suffix_of(source.path) in (".py", ".rb") and declaration.kind == "function":
                parameters |= fresh.intersection(WORD.findall(declaration.signature))
        if len(source.new) >= len(source.lines) - 1 and suffix_of(source.path) == ".py":
            declared.add(PurePosixPath(source.path).stem)
    code = [source for source in tests if suffix_of(source.path) in CODE]
    wanted = declared | parameters
    own = {token.text for source in code for token in source.tokens if token.text in wanted and _is_bound(token)}
    missing: dict[str, None] = {}
    for token in (token for source in code for token in used_names(source.new_tokens)):
        if token.text not in wanted or len(token.text) < _SHORTEST_NAME or re.fullmatch(r"__\w+__", token.text):
            continue
        receiver = re.search(r"(\w+)[\w.]*\.$", token.before)
        if receiver and (receiver[1] in _LIBRARIES or token.text in _OF_PYTHON):
            continue
        if _is_keyword(token) or (token.text in declared and token.text not in own):
            missing[token.text] = None
    yield from (Demand("name", name, True) for name in missing if not given.has_name(name))


# Messages and other literals that both the solution and the tests spell out.

_PLACEHOLDER = re.compile(r"[#$]?\{[^{}]*\}+|%(?:\(\w+\))?[-+#0-9.]*[a-zA-Z]|\\[ndswb][*+]?|\.[*+]\??|\n")
_IMPORT = re.compile(r"\s*(?:import\b|from\b|\} from\b|.*\brequire(?:_relative)?[ (]$|.*\bmock\($)")
_TITLE = re.compile(r"\b(?:it|test|describe|context|specify|Run|It|Describe|Context|When|Entry)[ (]\s*$")
# What a test says when it fails, and what any program spells the same way.
_REMARK = re.compile(
    r"\s*assert\s.*,\s*\(?$|.*\b(?:print|puts|echo|pytest\.(?:fail|skip)|t\.(?:Error|Fatal|Log)f?)[ (]$"
)
_COMMONPLACE = re.compile(r"utf ?8|ascii|latin ?1|main|true|false|null|none")
_VERSION = re.compile(r"\d+\.\d+\.")
_SHORTEST_TEXT = 4
_WORDS_OF_A_MESSAGE = 3


def _is_remark(token: Token) -> bool:
    return bool(_REMARK.match(token.before)) and depth_of(token.before.rstrip("( ")) == 0


def _is_asserted(token: Token) -> bool:
    is_in_assertion = re.search(r"\b(?:assert|expect)|\bgrep\s", token.before, re.IGNORECASE) and not _is_remark(token)
    return token.kind != "name" and bool(is_in_assertion or _BEFORE_EXPECTED.search(token.before))


def _joined(source: Source) -> list[Token]:
    """Its new tokens, with a string that is wrapped over several lines as one."""
    tokens: list[Token] = []
    for token in source.new_tokens:
        last = tokens[-1] if tokens else token
        is_wrapped = token.line == last.last_line + 1 and not (last.after + token.before).strip(" \t+\\")
        if is_wrapped and last.kind == token.kind == "string" and " " in last.text:
            tokens[-1] = last._replace(text=last.text + token.text, last_line=token.last_line, after=token.after)
        else:
            tokens.append(token)
    return tokens


def _literals(sources: Sequence[Source], *, remarks: bool) -> Iterator[str]:
    for source in sources:
        if suffix_of(source.path) not in CODE:
            yield from (source.lines[number] for number in sorted(source.new))
            continue
        for token in (token for token in _joined(source) if remarks or not _is_remark(token)):
            is_go_import = source.path.endswith(".go") and re.fullmatch(r"\t(?:[\w.]+ )?", token.before + token.after)
            if token.kind == "string" and not (
                is_go_import or _IMPORT.match(token.before) or _TITLE.search(token.before)
            ):
                yield token.text


def _pieces(literals: Iterator[str]) -> dict[str, str]:
    """The fixed parts of their new literals, by their plain form."""
    pieces = (piece for literal in literals for piece in _PLACEHOLDER.split(literal))
    plain = {_plain(piece): piece.strip() for piece in pieces}
    return {key: piece for key, piece in plain.items() if len(key) >= _SHORTEST_TEXT and WORD.search(key)}


def _texts(given: Given, tests: Sequence[Source], solution: Sequence[Source]) -> Iterator[Demand]:
    supplied, expected = _pieces(_literals(solution, remarks=True)), _pieces(_literals(tests, remarks=False))
    all_supplied, all_expected = (" " + " \n ".join(pieces) + " " for pieces in (supplied, expected))
    shared = {key: piece for key, piece in expected.items() if key in supplied}
    for pieces, other in ((expected, all_supplied), (supplied, all_expected)):
        shared |= {key: piece for key, piece in pieces.items() if " " in piece and " " in key and f" {key} " in other}
    for piece in shared.values():
        # An instruction may name a file and its folder apart.
        parts = piece.split("/") if re.fullmatch(r"/[\w./-]+", piece) else [piece]
        if not _COMMONPLACE.fullmatch(_plain(piece)) and not given.has_text(parts[-1]):
            is_message = len(piece.split()) >= _WORDS_OF_A_MESSAGE
            yield Demand("message" if is_message else "constant", piece, is_message)


def _numbers(given: Given, tests: Sequence[Source], solution: Sequence[Source]) -> Iterator[Demand]:
    supplied, expected = (
        {token.text.replace("_", "") for source in sources for token in source.new_tokens if token.kind == "number"}
        for sources in (solution, tests)
    )
    for number in sorted(each for each in supplied & expected if not _VERSION.match(each)):
        # Short and round numbers meet by chance.
        if len(number.replace(".", "").strip("0")) >= _SHORTEST_NAME and not given.has_name(number):
            yield Demand("constant", number, False)


# An existing test that now expects other words for the same input.

_BEFORE_EXPECTED = re.compile(
    r"(?:==|\bmatch=|\b(?:want|expect)\w*\s*(?::=|[:=])|\b(?:toBe|to(?:Strict)?Equal|eq|equal|assert_equal)[( ]"
    r"|\bEqual\(t,)\s*$"
)
_ROW_OR_ASSERTION = re.compile(r"\s*(?:[(\[{]|(?:self\.)?assert\w*[.\w]*!?\().*,\s*$")


def _is_expected(token: Token) -> bool:
    if _BEFORE_EXPECTED.search(token.before):
        return True
    is_last = re.fullmatch(r"\s*[)\]}][,;]?\s*", token.after)
    return bool(is_last and _ROW_OR_ASSERTION.match(token.before) and depth_of(token.before) == 1)


def _changed_expectations(given: Given, tests: Sequence[Source], edits: Sequence[Change]) -> Iterator[Demand]:
    removed = {edit.path: edit.marked("-") for edit in edits}
    # Quoted documentation may use a word for the old behaviour, so only prose, or the result itself, tells of a change.
    told = set(_plain(FENCED.sub("", given.instruction)).split())
    for source in tests:
        kept = set(map(squeezed, source.lines))
        gone = {squeezed(line): line for line in removed[source.path] if squeezed(line) not in kept}
        for token in (token for token in source.new_tokens if gone and token.kind == "string" and _is_expected(token)):
            before, after = squeezed(token.before), squeezed(token.after)
            old = [line for key, line in gone.items() if key.startswith(before) and key.endswith(after)]
            if not old or f" {_plain(token.text)} " in f" {_plain(given.instruction)} ":
                continue
            # The words of its inputs, and of what it used to expect, are no news.
            near = source.lines[max(0, token.line - 5) : token.line] if "(" not in before + after else []
            known = told.union(_plain(" ".join([*old, *near, token.before, token.after])).split())
            words = [word for word in _plain(token.text).split() if word.isalpha() and len(word) >= _SHORTEST_TEXT]
            if any(known.isdisjoint((word, f"{word}s", word.removesuffix("s"))) for word in words):
                yield Demand("changed result", token.text, False)
