"""The questions that `lemans check` asks, and what it finds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pytest_lemans.bench.locate import TASK_TOML
from pytest_lemans.bench.task import Task
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.session.plan import CellSpec

# What `lemans check` has to say about a bench.

Severity = Literal["fault", "warning"]
UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Finding:
    task: str | None
    """None for the bench as a whole."""
    rule: str
    """A short fixed name, such as `moving-image-tag`."""
    severity: Severity
    """A warning is a mere risk, which fails only under `--strict`."""
    message: str
    """What is wrong, and where. It may quote a sandbox's output."""
    fix: str = ""


def unsupported(task: str, reason: str, *, broken: bool = False) -> Finding:
    if broken:
        return Finding(task, "unreadable", "fault", reason)
    return Finding(task, UNSUPPORTED, "warning", f"it is skipped, here as in a run: {reason}")


# One trial that `lemans check` runs, and what it makes of the result.


@dataclass(frozen=True)
class Experiment:
    label: str
    """Tells it from the task's other experiments."""
    task: Task
    """The task as it is to run: its agent is `nop`, or `oracle` with the work to try as its solution."""
    judge: Callable[[StoredTrial], list[Finding]]
    """Also gets trials that are invalid, and must say so: they prove nothing."""


# Advice names a setting as the task's own file spells it.


def toml_of(task: Task) -> Path | None:
    """The task.toml that sets the task's environment and grading, if one does."""
    return task.directory / TASK_TOML if task.verifier.by_reward_file else None


SEAL_ADVICE = "Remove `verifier.isolation: shared`, so that it is graded sealed."


# A question about a task that trials settle, and its answer. Each is one cell of the table.

Column = Literal["static", "oracle", "nop", "mutants", "alternatives", "probes"]


@dataclass(frozen=True)
class Answer:
    shown: str
    findings: Sequence[Finding] = ()
    evidence: Sequence[Path] = ()
    """The directories of the trials behind the findings."""


NOT_RUN = Answer("not run")


@dataclass(frozen=True)
class Inquiry:
    task: str
    column: Column
    cells: Sequence[CellSpec]
    answer: Callable[[Sequence[StoredTrial]], Answer]
    """Gets one trial for each of `cells`, in their order."""
