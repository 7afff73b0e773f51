"""Scores stored trials again from their `checks.json`. Nothing runs."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from pytest_lemans.bench.task import Task
from pytest_lemans.errors import ConfigError, GradingError
from pytest_lemans.graders.checks import CHECKS, Checks
from pytest_lemans.graders.grader import grader_for
from pytest_lemans.graders.labels import Labels, OtherChecks, Unfit
from pytest_lemans.graders.rewards import REWARD_FILES
from pytest_lemans.results.model import Result
from pytest_lemans.results.revisions import graded_file, revise
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.text import one_line
from pytest_lemans.trial.stage import last_grading_name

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
class Plan:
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


def plan_regrade(trials: Sequence[StoredTrial], labels: Labels, task: Task | None) -> Plan:
    """What `labels` make of one task's trials. It writes nothing."""
    plan = Plan()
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
