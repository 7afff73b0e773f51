"""Advice names a setting as the task's own file spells it."""

from pathlib import Path

from pytest_lemans.bench.locate import TASK_TOML
from pytest_lemans.bench.task import Task


def toml_of(task: Task) -> Path | None:
    """The task.toml that sets the task's environment and grading, if one does."""
    return task.directory / TASK_TOML if task.verifier.by_reward_file else None


def seal_advice(task: Task) -> str:
    """How to have the task graded in a sandbox that the agent never touched."""
    if toml_of(task):
        return 'Set `environment_mode = "separate"` under `[verifier]`, and list the work in `artifacts`.'
    return "Set `verifier.isolation: fresh`."
