"""Grading stored trials again."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from pytest_lemans.bench.digests import instruction_digest, short_digest
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import ConfigError, GradingError
from pytest_lemans.graders.checks import CHECKS, REWARD_FILES, REWARDS, Checks, Labels, OtherChecks, Unfit
from pytest_lemans.graders.grader import grader_for
from pytest_lemans.results.identity import BENCH_FILES, Identity
from pytest_lemans.results.model import Result
from pytest_lemans.results.regrades import graded_file, revise
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.text import one_line
from pytest_lemans.trial.record import GRADING_FILE, TRIAL_FILE
from pytest_lemans.trial.request import last_grading_name
from pytest_lemans.trial.restart import Restart, plan_restart

# Scores stored trials again from their `checks.json`. Nothing runs.

_REASON = "regraded from its stored checks"
_BLAMES_CHECKS = "the grader reported success, but these checks failed"
_REPORTERS_OWN = "LemansReport#"
_RUNS_MORE = re.compile(r"&&|[;|\n]|\b(ba)?sh\b|\.sh\b|/verify\b")
_MAY_REPORT_CHECKS = re.compile(r"\bTESTS\b|(?<![\w.])/tests\b|checks\.json")


@dataclass(frozen=True)
class Change:
    trial: StoredTrial
    revised: Result
    checks: Checks

    def store(self) -> None:
        stored = self.checks.stored()
        if not stored["features"]:
            del stored["features"]
        content = (json.dumps(stored, indent=2) + "\n").encode()
        revise(self.trial.directory, self.revised, reason=_REASON, files={CHECKS: content})


@dataclass
class RegradePlan:
    changes: list[Change] = field(default_factory=list)
    skipped: list[tuple[Result, str]] = field(default_factory=list)
    """Each with the reason."""
    unchanged: int = 0
    unnumbered: list[StoredTrial] = field(default_factory=list)
    """Skipped multistep trials, with the `total_steps` that they lacked."""

    def store(self) -> None:
        for change in self.changes:
            change.store()
        for trial in self.unnumbered:
            revise(trial.directory, trial.result, reason="its total_steps was filled in")


def scanned_labels(task: Task) -> Labels:
    step = task.steps[-1]
    declared = grader_for(task, step).declared
    if not declared or not declared.checks:
        raise ConfigError(
            f"task {task.name}: no checks were found in a verification_test.rb or verification_test.py; "
            "name them with --mapping"
        )
    return Labels.from_scan(declared, step.tests)


def plan_regrade(trials: Sequence[StoredTrial], labels: Labels, task: Task | None) -> RegradePlan:
    """What `labels` make of one task's trials. It writes nothing."""
    plan = RegradePlan()
    mismatches = []
    fits = False
    for trial in trials:
        try:
            stored = _stored_checks(trial, task)
            try:
                change = _change(trial, stored, labels, task)
            except OtherChecks as mismatch:
                mismatches.append(f"{trial.result.trial}: {mismatch}")
                raise
            except Unfit:
                fits = True
                raise
        except Unfit as reason:
            plan.skipped.append((trial.result, str(reason)))
            if trial.result.scored and (total := _total_steps(trial.result, task)) != trial.result.total_steps:
                plan.unnumbered.append(replace(trial, result=trial.result.model_copy(update={"total_steps": total})))
            continue
        fits = True
        if change:
            plan.changes.append(change)
        else:
            plan.unchanged += 1
    if labels.scanned and mismatches and not fits:
        raise ConfigError(f"no stored trial ran today's checks; name theirs with --mapping\n{mismatches[0]}")
    return plan


def _stored_checks(trial: StoredTrial, task: Task | None) -> Checks:
    """Raises `Unfit` unless the trial's grade follows from them."""
    result = trial.result
    if not result.scored:
        raise Unfit("it was invalidated" if result.invalidated else f"it has no grade ({result.outcome.name})")
    if result.rewards or (task and task.during(task.steps[-1]).verifier.by_reward_file):
        raise Unfit("its reward file is its whole verdict, whatever the checks say")
    if any(step.reward is not None for step in result.steps or ()):
        raise Unfit("its grade is from several steps, not from checks")
    if result.reward not in (0, 1):
        raise Unfit(f"its grader stated the reward of {result.reward:g} itself")
    if result.reward == 0:
        if _stopped_at_a_gate(result, task):
            raise Unfit("it failed a step's gate, so its last tests never ran")
        if result.grade_detail and not result.grade_detail.startswith(_BLAMES_CHECKS):
            raise Unfit(f"its 0 is not from a check: {one_line(result.grade_detail)}")
    try:
        checks = Checks.parse(graded_file(trial.directory, result, CHECKS).read_bytes())
    except FileNotFoundError as error:
        raise Unfit(f"it has no {CHECKS}") from error
    except (OSError, GradingError) as error:
        raise Unfit(one_line(str(error))) from error
    if rejections := [name for name in checks.failed if name.startswith(_REPORTERS_OWN)]:
        raise Unfit(f"the reporter rejected its run ({one_line(rejections[0])})")
    if result.reward == 0 and not checks.failed:
        raise Unfit("its 0 is not from a check: none of them failed")
    if not checks.checks:
        raise Unfit(f"its {CHECKS} names no check")
    return checks


def _total_steps(result: Result, task: Task | None) -> int | None:
    return result.total_steps or (len(task.steps) if task and task.multistep and result.steps else None)


def _stopped_at_a_gate(result: Result, task: Task | None) -> bool:
    total = _total_steps(result, task) or 0
    return last_grading_name(result, CHECKS) != CHECKS or 0 < len(result.steps or ()) < total


def _change(trial: StoredTrial, stored: Checks, labels: Labels, task: Task | None) -> Change | None:
    old = trial.result
    checks, features = labels.apply(stored)
    reward = float(not checks.failed)
    stating = [name for name in REWARD_FILES if graded_file(trial.directory, old, name).exists()]
    if reward != old.reward and stating:
        raise Unfit(f"its grader stated the reward itself, in {stating[-1]}")
    if reward and not old.reward and not _lowered_by_labels(old) and (doubt := _doubt(stored, labels, task)):
        raise Unfit(doubt)
    grade = {
        "reward": reward,
        "credit": checks.credit(reward),
        "features": (features or None) if labels.names_features else old.features,
        "total_steps": _total_steps(old, task),
    }
    same_checks = (checks.checks, checks.grading, checks.features) == (stored.checks, stored.grading, stored.features)
    if same_checks and all((getattr(old, name) or None) == (value or None) for name, value in grade.items()):
        return None
    detail = old.grade_detail if reward == old.reward and checks.failed == stored.failed else None
    return Change(trial, old.model_copy(update={**grade, "grade_detail": detail}), checks)


def _lowered_by_labels(result: Result) -> bool:
    """Whether this very grading once passed."""
    relabellings = takewhile(lambda grade: grade.reason == _REASON, reversed(result.previous_grades or ()))
    return any(grade.reward == 1 for grade in relabellings)


def _doubt(stored: Checks, labels: Labels, task: Task | None) -> str | None:
    """What else may have failed, hidden behind the checks that did."""
    if unreported := labels.unreported(stored):
        return f"these required checks did not run: {one_line(', '.join(unreported))}"
    if task and _MAY_REPORT_CHECKS.search(task.verifier.preverify or ""):
        return "its failed checks may be those of preverify, after which the grader never ran"
    if task and labels.scanned and _RUNS_MORE.search(grader_for(task, task.steps[-1]).command.strip()):
        return "its grader is a script, which may test more than these checks; if it does not, give a --mapping"
    return None


# Grades stored patches with today's tests, in new sandboxes, calling no model.

_GRADE = (
    "reward",
    "rewards",
    "credit",
    "features",
    "grade_detail",
    "outcome",
    "isolation",
    "in_place",
    "held_back",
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
    grade = {key: getattr(new, key) for key in _GRADE}
    if old.steps and new.steps:
        pairs = zip(old.steps, new.steps, strict=False)
        grade["steps"] = [then.model_copy(update={"reward": now.reward, "rewards": now.rewards}) for then, now in pairs]
    return Replayed(old.model_copy(update=grade | identity), files, resumable)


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
