"""Finds a solution in an instruction: its lines, or prose that tells how to write them."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence

from pytest_lemans.authoring.fairness.source import FENCED, PROSE, WORD, Source, depth_of, squeezed, suffix_of
from pytest_lemans.text import one_line

Verdict = tuple[str, bool]
"""What the instruction does, and whether that is sure."""

_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
# Comments, imports, and the declarations that an instruction must give for tests to find the code.
_NO_LOGIC = re.compile(
    r"""[#@*]|//|/\*|--\s|>>>|\"\"\"|'''
    |(?:import|from|require|require_relative|use|using|package|include|set\s+-|module\.exports)\b
    |(?:(?:export|default|async|pub(?:\(\w+\))?|public|private|protected|static|abstract|unsafe)\s+)*
     (?:def|class|module|function|func|(?:const\s)?fn|interface|struct|enum|type|trait|impl)\b
    |(?:public|private|protected|static)\s[^=]*$
    |(?:export\s+)?const\s+\w+\s*=\s*(?:async\s*)?(?:function\s*)?\([^)]*\)\s*(?:=>\s*)?\{$
    |(?!(?:if|for|while|switch|else|return)\b)[\w\s*&:<>\[\],]+\([^()]*\)\s*\{$
    |(?:pub\s)?\w+\??:\s[\w\s.,|\[\]<>]+(?:=\s*[\w.]+)?[,;]?$""",
    re.VERBOSE,
)
_FUNCTION = re.compile(r"\s*(?:\w+\s+){0,3}(?:def|function|func|fn)\s[^{]*$")
_OPERATOR = re.compile(r"[=(\[|<>*+%]|\s[-/]\s")
_FEWEST_WORDS = 3
_FEWEST_CHARACTERS = 16
_LINES_THAT_SOLVE = 3
_PROSE_AND_DATA = (*PROSE, ".txt", ".csv", ".tsv", ".json", ".lock", ".log", ".pyi")


def logic_of(solution: Sequence[Source]) -> dict[str, str]:
    """The new lines that do the work, by their squeezed form."""
    lines = {}
    for source in (source for source in solution if suffix_of(source.path) not in _PROSE_AND_DATA):
        comments = (token for token in source.tokens if token.kind == "comment")
        described = {number for token in comments for number in range(token.line + 1, token.last_line + 1)}
        in_signature = 0
        for number, line in enumerate(source.lines):
            if number in described:
                continue
            if in_signature > 0 or _FUNCTION.match(line):
                in_signature = max(0, in_signature + depth_of(line, "(", ")"))
            elif number in source.new and _has_logic(line.strip()):
                lines[squeezed(line)] = line.strip()
    return lines


def _has_logic(line: str) -> bool:
    """Strings do not count: an instruction has to spell out the messages that its tests expect."""
    if _NO_LOGIC.match(line):
        return False
    code = _STRING.sub("", line)
    long_enough = len(re.findall(r"\w+", code)) >= _FEWEST_WORDS and len(squeezed(code)) >= _FEWEST_CHARACTERS
    return long_enough and bool(_OPERATOR.search(code))


def given_lines(instruction: str, solution: Sequence[Source], is_known: Callable[[str], bool]) -> Iterator[Verdict]:
    """`is_known` tells whether the agent can read a squeezed line anyway."""
    lines, told = logic_of(solution), squeezed(instruction)
    if given := [line for key, line in lines.items() if key in told and not is_known(key)]:
        new = sum(not is_known(key) for key in lines)
        message = f"gives away {len(given)} of the solution's {new} lines of logic, such as `{one_line(given[0], 100)}`"
        yield message, len(given) == new or len(given) >= max(_LINES_THAT_SOLVE, new / 2)


# Prose tells how when it has the form of a recipe, and names a means that the solution uses and no test can see.

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n\s*\n|\n(?=\s*(?:[-*#]|\d+\.)\s|[A-Z])")
_REMEDY = re.compile(
    r"""\b(?:fix|solv|resolv|address|correct|avoid|prevent|work(?:ed|s)?\saround)(?:e|e?s|ed)?\b[^,;:]{0,60}?
        \sby\s(?:\w+ly\s|first\s|just\s|not\s|always\s)?(?P<verb>\w+ing)\b
    |\bthe\s(?:\w+\s)?(?:fix|solution|remedy|trick)\s(?:here\s)?(?:is|was)\s(?:\w+\s)?to\s(?P<infinitive>\w+)
    |\bto\s(?:fix|solve)\s(?:this|it|that)(?:\s\w+)?,\s(?:we\s|I\s|just\s|simply\s)*(?P<order>\w+)""",
    re.IGNORECASE | re.VERBOSE,
)
# What a caller can observe.
_BEHAVIOUR = re.compile(
    "(?:rais|throw|return|yield|accept|reject|refus|allow|support|report|print|show|emit|ensur|mak|treat|ignor)",
    re.IGNORECASE,
)
_SWAP = re.compile(
    r"""\b(?:us(?:e|ing)|call(?:ing)?|switch(?:ing)?\sto)\s(?P<used>.{1,60}?)\s(?:instead\sof|rather\sthan|in\splace\sof)\s
    |\breplac(?:e|ing)\s.{1,60}?\s(?:with|by)\s(?P<put>.{1,60})""",
    re.IGNORECASE | re.VERBOSE,
)
_AS_CODE = re.compile(r"`([^`]+)`|([\w.]+)\(|\b([a-z]+[_.]\w[\w.]*)|\b(while|for)[ -]loop")


def given_recipes(instruction: str, solution: Sequence[Source], tested: Collection[str]) -> Iterator[Verdict]:
    """`tested` are the names in the tests' new lines, which an instruction has to give."""
    for wrapped in _SENTENCE_END.split(FENCED.sub("\n", instruction)):
        sentence = " ".join(wrapped.split())
        remedy, swap = _REMEDY.search(sentence), _SWAP.search(sentence)
        if remedy and not _BEHAVIOUR.match(remedy[remedy.lastgroup or 0]):
            how, sure = sentence[remedy.start(remedy.lastgroup or 0) :], True
        elif swap:
            how, sure = swap["used"] or swap["put"], False
        else:
            continue
        named = {word for match in _AS_CODE.finditer(how) for word in WORD.findall(match[match.lastindex or 0])}
        code = (source for source in solution if suffix_of(source.path) not in _PROSE_AND_DATA)
        used = {token.text for source in code for token in source.new_tokens if token.kind == "name"}
        if (named & used).difference(tested):
            yield f'tells how to fix it: "{one_line(sentence, 140)}"', sure
