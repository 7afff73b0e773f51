"""Where a task keeps the wrong and the other right solutions that put its grader to the test. No run reads them."""

import os
from pathlib import Path
from typing import Literal

from pytest_lemans.bench.task import Task

Kind = Literal["mutants", "alternatives"]
"""Each is the name of a folder of the task."""

MUTANTS: Kind = "mutants"
ALTERNATIVES: Kind = "alternatives"
SUFFIX = ".patch"


def candidates(task: Task, kind: Kind) -> list[Path]:
    """Whatever may be meant as one, with or without the `SUFFIX`. Raises `OSError` if the folder cannot be listed."""
    folder = task.directory / kind
    names = sorted(os.listdir(folder)) if os.path.lexists(folder) else []
    return [folder / name for name in names if not name.startswith((".", "README"))]
