"""One trial that `lemans check` runs, and what it makes of the result."""

from collections.abc import Callable
from dataclasses import dataclass

from pytest_lemans.authoring.findings import Finding
from pytest_lemans.bench.task import Task
from pytest_lemans.results.store import StoredTrial


@dataclass(frozen=True)
class Experiment:
    label: str
    """Tells it from the task's other experiments."""
    task: Task
    """The task as it is to run: its agent is `nop`, or `oracle` with the work to try as its solution."""
    judge: Callable[[StoredTrial], list[Finding]]
    """Also gets trials that are invalid, and must say so: they prove nothing."""
