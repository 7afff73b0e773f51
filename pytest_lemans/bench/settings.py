"""The settings that a result stores, and their digest."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from pytest_lemans.bench.digests import short_digest
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.task import AgentSettings, EnvironmentSettings, Task

# Every field of the settings is stored unless it is listed here, so a new one cannot be forgotten.
_LEFT_OUT: dict[str, type] = {
    "source": TaskFile,  # a host path
    "verbatim": TaskFile,  # follows from where the file lies
    "sandbox_ttl": EnvironmentSettings,  # can void a trial, but never change a grade
    "image": EnvironmentSettings,  # stored as its digest
    "prices": AgentSettings,  # stored for the trial's model only
    "concurrency": AgentSettings,
}


def stored_settings(task: Task, model: str | None) -> dict[str, Any]:
    """Every effective setting that can change a grade, as plain JSON values that are the same on any machine.

    Trials are compared by these values. A new key needs the value that older results imply, in `results.identity`.
    """
    # The local backend runs no image.
    image = task.environment.image if task.environment.backend != "local" else None
    prices = task.agent.prices_of(model) if model else None
    return {
        "environment": _plain(task.environment) | {"image": image.digest if image else None},
        "agent": _plain(task.agent) | {"model": model, "prices": _plain(prices)},
        "verifier": _plain(task.verifier) | {"shared_tests": _shared_tests(task)},
    }


def settings_digest(task: Task, model: str | None) -> str:
    return digest_of(stored_settings(task, model))


def instruction_digest(task: Task) -> str:
    """Of what the agent is told. Unlike the task's digest, it outlives a change to the tests."""
    return digest_of([step.instruction for step in task.steps])


def _shared_tests(task: Task) -> str | None:
    """The task digest misses tests from outside the task's folder, such as those behind a linked `tests`."""
    files = [file for step in task.steps for file in step.tests if not file.source.is_relative_to(task.directory)]
    graders = [step.grader for step in task.steps if step.grader]
    return digest_of([*((file.name, file.sha256) for file in files), *graders]) if files else None


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if not isinstance(value, _LEFT_OUT.get(field.name, ()))
        }
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def digest_of(value: Any) -> str:
    return short_digest([json.dumps(value, sort_keys=True, separators=(",", ":"))])
