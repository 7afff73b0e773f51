"""The files of a task that its agent must not see."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.authoring.static.contents import is_patch
from pytest_lemans.bench.candidates import ALTERNATIVES, MUTANTS, SUFFIX, candidates
from pytest_lemans.bench.layout import GRADERS
from pytest_lemans.bench.task import Task

_TEST_FILE = re.compile(r"test_(?!helper)[^/]+\.(?:py|rb|sh)|[^/]+[._](?:test|spec)\.\w+")
_SOLVERS = ("solve", "solve.sh")


@dataclass(frozen=True)
class Hidden:
    source: Path
    kind: str
    decisive: bool
    """False for helpers and data, which an author may share with the agent on purpose."""
    excerpt: bool = False
    """Whether it is only a part of `source`."""


def hidden_files(task: Task) -> list[Hidden]:
    return list({hidden.source: hidden for hidden in _hidden(task)}.values())


def _hidden(task: Task) -> Iterator[Hidden]:
    for step in task.steps:
        # The grader's image may well be built like the agent's.
        for file in (file for file in step.tests if file.name != "Dockerfile"):
            decisive = file.name in GRADERS or bool(_TEST_FILE.fullmatch(file.name))
            yield Hidden(file.source, "hidden test" if decisive else "grading file", decisive)
        for file in step.solution:
            decisive = file.name in _SOLVERS or is_patch(file.source)
            yield Hidden(file.source, "solution" if decisive else "solution file", decisive)
    for kind, wording in ((MUTANTS, "mutant"), (ALTERNATIVES, "alternative solution")):
        # The check that runs them reports a folder that cannot be read.
        with suppress(OSError):
            yield from (Hidden(file, wording, True) for file in candidates(task, kind) if file.suffix == SUFFIX)
