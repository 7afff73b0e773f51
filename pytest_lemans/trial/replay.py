"""Grades stored patches with today's tests, in new sandboxes, calling no model."""

from dataclasses import dataclass
from typing import Any

from pytest_lemans.bench.digests import short_digest
from pytest_lemans.bench.settings import instruction_digest
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.graders.rewards import REWARDS
from pytest_lemans.results.identity import BENCH_FILES, Identity
from pytest_lemans.results.model import Result
from pytest_lemans.results.revisions import graded_file, revise
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.text import one_line
from pytest_lemans.trial.artifacts import GRADING_FILE, TRIAL_FILE
from pytest_lemans.trial.restart import Restart, plan_restart

_GRADE = (
    "reward",
    "rewards",
    "credit",
    "features",
    "grade_detail",
    "outcome",
    "isolation",
)
_DIGESTS = ("task_digest", "files_digest", "profile_digest")


class IncompleteWork(ConfigError):
    """A replay has shown that the stored grade must stand."""


@dataclass(frozen=True)
class Replayed:
    result: Result
    """The stored result with its new grade."""
    files: dict[str, bytes]
    """What the new grading left."""
    resumable: bool
    """Whether the agent worked under today's settings, so that a resume may count the trial."""


def plan_replay(trial: StoredTrial, task: Task) -> Restart:
    """Raises `ConfigError` with the reason why this trial cannot be graded again."""
    result = trial.result
    if not result.scored and result.outcome.name != "verifier_error":
        raise ConfigError(f"it is invalid ({result.outcome.name}), and not through its grader")
    if result.instruction_digest not in (None, instruction_digest(task)):
        raise ConfigError("the instruction has changed since, so its agent was given another task")
    return plan_restart(trial, task, "replay")


def regraded_by(source: StoredTrial, replay: StoredTrial) -> Replayed:
    """Changes nothing on disk. Raises `ConfigError` if there is no new grade."""
    old, new, folder = source.result, replay.result, replay.directory.path
    if not new.scored:
        raise ConfigError(f"{new.outcome.name}: {one_line(' '.join((new.outcome.detail or '').split()), 300)}")
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    files = {name: path.read_bytes() for name, path in found.items() if not TRIAL_FILE.fullmatch(name)}
    if _lost_work(source, new, files):
        raise IncompleteWork(
            f"the same tests give its patch {new.reward:g} where they gave its sandbox {old.reward:g}, "
            "so the patch lacks some of its work, or the tests are flaky"
        )
    identity, resumable = _identity(old, new)
    return Replayed(old.model_copy(update={key: getattr(new, key) for key in _GRADE} | identity), files, resumable)


def _identity(old: Result, new: Result) -> tuple[dict[str, Any], bool]:
    """What the trial has measured once it has the new grade, and whether that is today's task."""
    if not old.settings:
        if _same_tests(old, new):
            return {}, True
        # The gem does not say what its agent was given, so the trial is neither of the old task nor of today's.
        both = [str(digest) for each in (old, new) for digest in (each.task_digest, each.profile_digest)]
        return {"task_digest": short_digest(both)}, False
    identity = {key: getattr(new, key) for key in _DIGESTS}
    if not any(name.startswith(("agent.", "environment.")) for name in Identity.of(old).differences(Identity.of(new))):
        return identity | {"settings": new.settings, "settings_digest": new.settings_digest}, True
    # Its settings still tell it from a trial of today's.
    return identity | {"settings": {**old.settings, "verifier": _section(new, "verifier")}}, False


def _same_tests(old: Result, new: Result) -> bool:
    then, now = Identity.of(old), Identity.of(new)
    return not then.grading_differences(now) and BENCH_FILES not in then.differences(now)


def _lost_work(source: StoredTrial, new: Result, files: dict[str, bytes]) -> bool:
    """Work outside the workdir, or in its repository, is in no patch. It shows only when the grade falls."""
    old = source.result
    if not old.scored or (new.reward or 0) >= (old.reward or 0) or not _same_tests(old, new):
        return False
    # Where the grader says what it said then, it is the reading of its verdict that has changed.
    stated = graded_file(source.directory, old, REWARDS)
    return not (stated.is_file() and stated.read_bytes() == files.get(REWARDS))


def store_replayed(source: StoredTrial, replayed: Replayed) -> None:
    """The old grade is kept, with its files. None of them stays where it could pass for the new grading's."""
    stale = dict.fromkeys(path.name for path in source.directory.path.iterdir() if GRADING_FILE.fullmatch(path.name))
    revise(source.directory, replayed.result, reason="lemans regrade --run", files={**stale, **replayed.files})


def _section(result: Result, name: str) -> dict[str, Any]:
    return dict((result.settings or {}).get(name) or {})
