"""One orchestrator's part of a run, with its id."""

import os
import re
import secrets
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pytest_lemans.bench.task import Bench, Task
from pytest_lemans.results.model import short_model

_LONGEST_PART = 48


@dataclass(frozen=True)
class Assignment:
    tasks: Sequence[Task]
    models: Sequence[str]
    commands: list[list[str]]
    """Arguments of `lemans`, without the bench, the runs directory and the extensions."""
    names_tasks: bool = True
    attempt: int | None = None
    sources: Sequence[Path] = ()
    """Stored trials that go along."""
    retried: Sequence[str] = ()
    """The ids of the invalid trials that this replaces."""


def run_id(bench: Bench, assignment: Assignment, now: datetime) -> str:
    tasks, models = assignment.tasks if assignment.names_tasks else (), assignment.models
    parts = [
        bench.directory.name,
        f"{len(tasks)}tasks" if len(tasks) > 1 else "".join(task.name for task in tasks),
        short_model(models[0]) + (f"+{len(models) - 1}" if len(models) > 1 else "") if models else "",
        f"a{assignment.attempt}" if assignment.attempt else "",
        os.environ.get("LEMANS_REMOTE_USER") or os.environ.get("USER") or "anon",
        f"{now:%Y%m%dT%H%M%S}",
        "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(4)),
    ]
    cleaned = (re.sub(r"[^a-z0-9._+]+", "-", part.lower())[:_LONGEST_PART].strip("-.") for part in parts)
    return "-".join(filter(None, cleaned))


def backend_arguments(backends: Iterable[str]) -> list[str]:
    """An orchestrator has neither Docker nor bubblewrap. An extension's backend is left alone."""
    return ["--backend=daytona"] if set(backends) <= {"local", "docker", "daytona"} else []
