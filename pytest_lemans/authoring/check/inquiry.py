"""A question about a task that trials settle, and its answer. Each is one cell of the table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pytest_lemans.authoring.findings import Finding
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.session.grid import CellSpec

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
