"""Recognises benches and tasks by their file names.

Every pytest run imports this module, so it uses only the standard library and opens no file.
"""

import os
from pathlib import Path

BENCH_FILES = ("bench.yaml", "bench.yml")
INSTRUCTION = "instruction.md"
LABELS = "task.yml"
TASK_TOML = "task.toml"
FETCHED = ("pytest-lemans", "fetched")
"""Below the user's cache: the folders of all that was fetched."""

_GRADERS = (
    "verification_test.py",
    "verification_test.rb",
    "tests/verification_test.py",
    "tests/verification_test.rb",
    "tests/verify",
    "tests/test.sh",
)
# Other tools have a task.toml too, and one of those must not hide a project's tests from pytest.
_BESIDE_TASK_TOML = (INSTRUCTION, "steps", "environment", "solution", "tests/test.sh")


def bench_file(directory: Path) -> Path | None:
    """The bench file in `directory`. `bench.yaml` wins when both names exist."""
    return next((directory / name for name in BENCH_FILES if _holds(directory, name)), None)


def find_bench(path: Path) -> Path | None:
    """The directory of the bench that `path` is, or is inside of. A task's own bench file does not count.

    Tasks with a task.toml need no bench file: the folder that holds them is their bench.
    """
    path = Path(os.path.abspath(path))
    candidates = (path, *path.parents)
    if found := next((folder for folder in candidates if bench_file(folder) and not is_task_directory(folder)), None):
        return found
    if task := next((folder for folder in reversed(candidates) if is_toml_task(folder)), None):
        return bench_around(task.parent)
    if holds_toml_tasks(path) or holds_toml_tasks(path / "tasks"):
        return bench_around(path)
    return None


def user_cache(*parts: str) -> Path:
    return Path(os.path.abspath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")), *parts)


def fetched_home(path: Path) -> Path | None:
    """The folder of the cache that `path` is written to lie in. What is there is a stranger's."""
    parts = path.parts
    ends = (index + 3 for index in range(len(parts) - 2) if parts[index : index + 2] == FETCHED)
    return next((Path(*parts[:end]) for end in ends), None)


def leaves_fetched(path: Path, start: Path) -> bool:
    """Whether something at `start` was fetched, and reaches out of its repository with `path`."""
    home = fetched_home(Path(os.path.realpath(start)))
    return home is not None and not Path(os.path.realpath(path)).is_relative_to(home)


def bench_around(tasks: Path) -> Path:
    """The bench of a folder that holds tasks."""
    return tasks.parent if tasks.name == "tasks" and not bench_file(tasks) else tasks


def is_toml_task(path: Path) -> bool:
    return _holds(path, TASK_TOML) and any(os.path.exists(os.path.join(path, name)) for name in _BESIDE_TASK_TOML)


def holds_toml_tasks(folder: Path) -> bool:
    try:
        return any(is_toml_task(folder / name) for name in os.listdir(folder))
    except OSError:
        return False


def is_task_directory(path: Path) -> bool:
    path = Path(os.path.abspath(path))
    if is_toml_task(path):
        return True
    if _holds(path, INSTRUCTION):
        # `tasks:` may point outside the bench, so a grader is proof enough.
        return any(_holds(path, name) for name in _GRADERS) or any(map(bench_file, path.parents))
    # A task that lacks its instruction is broken, but its code must still stay off the host.
    return path.parent.name == "tasks" and bench_file(path.parent.parent) is not None and os.path.isdir(path)


def _holds(directory: Path, name: str) -> bool:
    return os.path.isfile(os.path.join(directory, name))
