"""Finds the solution's lines and the hidden tests' names in what the agent is told."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import PurePosixPath

from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.static.contents import Change, changes_of, is_patch, squeezed, text_of
from pytest_lemans.authoring.static.context import BuildContext, runs_image
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Step, Task
from pytest_lemans.text import one_line

_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
# Comments, imports, and the declarations that an instruction must give for tests to find the code.
_NO_LOGIC = re.compile(
    r"""[#@*]|//|/\*|--\s|>>>|\"\"\"|'''
    |(?:import|from|require|require_relative|use|using|package|include|set\s+-|module\.exports)\b
    |(?:(?:export|default|async|pub|public|private|protected|static|abstract)\s+)*
     (?:def|class|module|function|func|fn|interface|struct|enum|type|trait|impl)\b
    |(?:public|private|protected|static)\s[^=]*$
    |(?:export\s+)?const\s+\w+\s*=\s*(?:async\s*)?(?:function\s*)?\([^)]*\)\s*(?:=>\s*)?\{$
    |(?!(?:if|for|while|switch|else|return)\b)[\w\s*&:<>\[\],]+\([^()]*\)\s*\{$
    |\w+\??:\s[\w\s.,|\[\]]+(?:=\s*[\w.]+)?[,;]?$""",
    re.VERBOSE,
)
_OPERATOR = re.compile(r"[=(\[|<>*+%]|\s[-/]\s")
_FEWEST_WORDS = 3
_FEWEST_CHARACTERS = 16
_LINES_THAT_SOLVE = 3
_PROSE_AND_DATA = (".md", ".rst", ".txt", ".csv", ".tsv", ".json", ".lock", ".log")

_TEST_FUNCTION = re.compile(r"\b(?:def|fn|func|function|void)\s+(test_\w+|[Tt]est[A-Z]\w+)")
_TEST_TITLE = re.compile(r"""^[ \t]*(?:test|it)[ (]\s*(["'`])(.{12,}?)\1""", re.MULTILINE)
# `test_cart.py` and `test_data/` are paths, whatever a test is called.
_NAME = re.compile(r"\b(?:test_|[Tt]est[A-Z])\w++(?!\.\w|/)")


class _StartingState:
    """What the agent can read anyway at one step. It is loaded only when an instruction is under suspicion."""

    def __init__(self, task: Task, earlier: Sequence[Step], context: BuildContext | None) -> None:
        self._task, self._earlier = task, earlier
        self._context = context if runs_image(task) else None

    def __contains__(self, text: str) -> bool:
        text = squeezed(text)
        return text in self._text or (self._context is not None and text in self._context.copied_text)

    @cached_property
    def _text(self) -> str:
        environment = self._task.environment
        files = [*filter(None, [environment.patch]), *environment.setup.files, *self._task.agent.files]
        files += [
            *environment.files,
            *(file for step in self._task.steps[: len(self._earlier) + 1] for file in step.files),
        ]
        lines = list(environment.setup.commands)
        for change in _changes([*files, *(file for step in self._earlier for file in step.solution)]):
            lines += change.added
        for change in _changes(self._task.steps[len(self._earlier)].solution):
            lines += change.before
        return "\n".join(map(squeezed, lines))


def instruction_findings(task: Task, context: BuildContext | None) -> Iterator[Finding]:
    for number, step in enumerate(task.steps):
        start = _StartingState(task, task.steps[:number], context)
        for later in task.steps[number:]:
            yield from _solution_lines(task, step.instruction, later.solution, start)
            yield from _test_names(task, step.instruction, later.tests, start)


def _solution_lines(task: Task, text: str, solution: Sequence[TaskFile], start: _StartingState) -> Iterator[Finding]:
    code = (change for change in _changes(solution) if PurePosixPath(change.path).suffix not in _PROSE_AND_DATA)
    lines = {squeezed(line): line.strip() for change in code for line in change.added if _has_logic(line.strip())}
    told = squeezed(text)
    given = [line for key, line in lines.items() if key in told and key not in start]
    if given:
        new = sum(key not in start for key in lines)
        sure = len(given) == new or len(given) >= max(_LINES_THAT_SOLVE, new / 2)
        message = (
            f"{shown(task.instruction_file)} gives away {len(given)} of the solution's {new} lines of logic, "
            f"such as `{one_line(given[0], 100)}`"
        )
        fix = "describe the behaviour that is wanted, and take the code out"
        yield Finding(task.name, "solution-in-instruction", "fault" if sure else "warning", message, fix)


def _has_logic(line: str) -> bool:
    """Strings do not count: an instruction has to spell out the messages that its tests expect."""
    if _NO_LOGIC.match(line):
        return False
    code = _STRING.sub("", line)
    long_enough = len(re.findall(r"\w+", code)) >= _FEWEST_WORDS and len(squeezed(code)) >= _FEWEST_CHARACTERS
    return long_enough and bool(_OPERATOR.search(code))


def _test_names(task: Task, text: str, tests: Sequence[TaskFile], start: _StartingState) -> Iterator[Finding]:
    mentioned = set(_NAME.findall(text))
    for file in tests:
        source = text_of(file.source)
        names = [name for name in _TEST_FUNCTION.findall(source) if name in mentioned]
        # A title is a sentence about the behaviour, so only a quoted one is more than a fair description.
        titles = (title for _, title in _TEST_TITLE.findall(source))
        names += [title for title in titles if any(f"{mark}{title}{mark}" in text for mark in "\"'`")]
        if hidden := [name for name in dict.fromkeys(names) if name not in start]:
            listed = one_line(", ".join(f"`{name}`" for name in hidden))
            message = f"{shown(task.instruction_file)} names hidden tests of {shown(file.source)}: {listed}"
            fix = "say what must work, without the names of the tests"
            yield Finding(task.name, "test-name-in-instruction", "warning", message, fix)


def _changes(files: Sequence[TaskFile]) -> Iterator[Change]:
    """A file that is no patch adds all its lines."""
    for file in files:
        text = text_of(file.source)
        yield from changes_of(text) if is_patch(file.source) else [Change(file.name, text.split("\n"))]
