"""Finds, in a run's stored trials, a test that stops every attempt which gets the rest right."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pytest_lemans.authoring.fairness.tasks import fail_to_pass, starting_files
from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.leaks import text_of
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import CHECKS, PASSED, Checks
from pytest_lemans.results.identity import Identity
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import Store, StoredTrial
from pytest_lemans.text import counted, one_line, printable

# One attempt that fails one test is an ordinary mistake.
_FEWEST_ATTEMPTS = 2


class _Attempt(NamedTuple):
    agent: str
    solved: bool
    identity: Identity
    started: float
    folder: Path

    @classmethod
    def of(cls, result: Result, folder: Path) -> "_Attempt":
        started = result.started_at.timestamp() if result.started_at else 0
        return cls(result.agent, result.solved, Identity.of(result), started, folder)


class _Grade(NamedTuple):
    passed: set[str]
    failed: set[str]
    """The cases of a parametrised test count as that one test."""
    folder: Path


def suspect_findings(tasks: Sequence[Task], runs: Path) -> Iterator[Finding]:
    """Only trials of the task's present files count, and of those the ones graded like the newest."""
    named = {task.name: task for task in tasks}
    attempts = defaultdict[str, list[_Attempt]](list)
    for found in Store(runs).scan() if runs.is_dir() else ():
        if isinstance(found, StoredTrial) and (task := named.get(found.result.task)):
            result = found.result
            is_current = result.task_digest == task.task_digest or result.files_digest == task.files_digest
            if is_current and result.scored and result.agent != "oracle":
                attempts[task.name].append(_Attempt.of(result, found.directory.path))
    for name, own in attempts.items():
        newest = max(own, key=lambda attempt: (attempt.agent != "nop", attempt.started)).identity
        yield from _suspect(named[name], [each for each in own if not each.identity.grading_differences(newest)])


def _suspect(task: Task, attempts: Sequence[_Attempt]) -> Iterator[Finding]:
    if any(attempt.solved for attempt in attempts):
        return
    grades = list(_grades([attempt for attempt in attempts if attempt.agent != "nop"]))
    untouched = list(_grades([attempt for attempt in attempts if attempt.agent == "nop"]))
    near = [grade for grade in grades if len(grade.failed) == 1]
    stoppers = {name for grade in near for name in grade.failed}
    if len(stoppers) != 1:
        return
    stopper = stoppers.pop()
    if any(stopper not in grade.failed and stopper in map(_test_of, grade.passed) for grade in grades):
        return
    # Where only one test needs work, an attempt that does nothing fails only that one too.
    if recorded := fail_to_pass(task.steps[-1]):
        worked = [grade for grade in near if grade.passed.intersection(recorded)]
    elif untouched:
        worked = [grade for grade in near if grade.passed - untouched[0].passed]
    else:
        # Of the hidden tests, one is often there only to keep what already works.
        visible = "\n".join(next(starting_files(task, None)).values())
        passed = {name for grade in near for name in grade.passed}
        hidden = {name for name in passed if re.split(r"::|[.#]", _test_of(name))[-1] not in visible}
        worked = [grade for grade in near if len(grade.passed & hidden) > 1]
    if len(worked) >= _FEWEST_ATTEMPTS:
        message = (
            f"`{one_line(stopper)}` is all that {len(near)} of {counted(len(grades), 'attempt')} failed, "
            f"and none passed it\ntrial: {printable(shown(worked[0].folder))}"
        )
        fix = "see whether the instruction gives all that this test demands; if not, say it there, or loosen the test"
        yield Finding(task.name, "suspect-test", "warning", message, fix)


def _grades(attempts: Sequence[_Attempt]) -> Iterator[_Grade]:
    for attempt in attempts:
        with suppress(GradingError):
            checks = Checks.parse(text_of(attempt.folder / CHECKS).encode())
            passed = {name for name, status in checks.checks.items() if status == PASSED}.difference(checks.failed)
            yield _Grade(passed, set(map(_test_of, checks.failed)), attempt.folder)


def _test_of(check: str) -> str:
    return re.sub(r"\[.*\]$", "", check)
