"""Grades stored patches with today's tests, in new sandboxes, calling no model."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_lemans.agents.nop import NopAgent
from pytest_lemans.bench.settings import instruction_digest
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.model import Result
from pytest_lemans.results.revisions import revise
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.sandboxes.protocol import Backend
from pytest_lemans.text import one_line
from pytest_lemans.trial.artifacts import GRADING_FILE, TRIAL_FILE
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.request import RunContext, TrialRequest
from pytest_lemans.trial.restart import plan_restart

_GRADE = (
    "reward",
    "rewards",
    "credit",
    "features",
    "grade_detail",
    "outcome",
    "isolation",
    "task_digest",
    "profile_digest",
)


@dataclass(frozen=True)
class Replayed:
    result: Result
    """The stored result with its new grade."""
    files: dict[str, bytes]
    """What the new grading left."""
    resumable: bool
    """Whether the agent worked under today's settings, so that a resume may count the trial."""


def replay_request(trial: StoredTrial, task: Task, backend: Backend, run: RunContext) -> TrialRequest:
    """Raises `ConfigError` with the reason why this trial cannot be graded again."""
    result = trial.result
    if not result.scored and result.outcome.name != "verifier_error":
        raise ConfigError(f"it is invalid ({result.outcome.name}), and not through its grader")
    if result.instruction_digest not in (None, instruction_digest(task)):
        raise ConfigError("the instruction has changed since, so its agent was given another task")
    restart = plan_restart(trial, task, "replay")
    return TrialRequest(task, result.model, result.index or 1, NopAgent, backend, run, restart)


def replay(request: TrialRequest) -> Replayed:
    """Changes nothing on disk. Raises `ConfigError` if there is no new grade."""
    assert request.restart
    old = request.restart.source.result
    with tempfile.TemporaryDirectory(prefix="lemans-replay-") as scratch:
        trial = run_trial(replace(request, run=replace(request.run, runs_directory=Path(scratch))))
        new = trial.result
        if not new.scored:
            raise ConfigError(f"{new.outcome.name}: {one_line(' '.join((new.outcome.detail or '').split()), 300)}")
        found = {path.relative_to(trial.directory.path).as_posix(): path for path in trial.directory.path.rglob("*")}
        gradings = {name: path for name, path in found.items() if path.is_file() and not TRIAL_FILE.fullmatch(name)}
        files = {name: path.read_bytes() for name, path in gradings.items()}

    changes = {key: getattr(new, key) for key in _GRADE}
    resumable = all(_section(old, name).items() <= _section(new, name).items() for name in ("agent", "environment"))
    if old.settings:
        changes["settings"] = {**old.settings, "verifier": _section(new, "verifier")}
        changes["settings_digest"] = new.settings_digest if resumable else old.settings_digest
    return Replayed(old.model_copy(update=changes), files, resumable)


def store_replayed(source: StoredTrial, replayed: Replayed) -> None:
    """The old grade is kept, with its files. None of them stays where it could pass for the new grading's."""
    stale = dict.fromkeys(path.name for path in source.directory.path.iterdir() if GRADING_FILE.fullmatch(path.name))
    revise(source.directory, replayed.result, reason="lemans regrade --run", files={**stale, **replayed.files})


def _section(result: Result, name: str) -> dict[str, Any]:
    return dict((result.settings or {}).get(name) or {})
