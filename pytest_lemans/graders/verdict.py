"""The reward rules: from what a grading left behind to a grade."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import ALLOWED_FAILURE, CHECKS, Checks
from pytest_lemans.graders.grader import Grader
from pytest_lemans.graders.junit import JUNIT, parse_junit
from pytest_lemans.graders.required import REQUIRED_CHECKS, without_other_skips
from pytest_lemans.graders.rewards import REWARD, REWARD_FILES, REWARDS, read_rewards, reward_in_json, reward_of
from pytest_lemans.graders.scan.model import MINITEST_FILE, Declared
from pytest_lemans.text import one_line, tail

REPORTER_MARK = ".lemans-reporter"
"""The Minitest reporter leaves this when it loads."""
VERDICT_FILES = (*REWARD_FILES, CHECKS, JUNIT, REPORTER_MARK)

_ONLY_OPTIONAL = " though only optional checks failed; to allow that, it must exit 0 or write reward.txt"
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class Evidence:
    exit_code: int
    output: str = ""
    timed_out: bool = False
    in_preverify: bool = False
    """Whether `preverify` failed, so that the command never ran."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Those of VERDICT_FILES and of `deciding_files` that were in $LOGS."""

    @property
    def ending(self) -> str:
        who = "preverify" if self.in_preverify else "the grader"
        return f"{who} ran out of time" if self.timed_out else f"{who} exited with status {self.exit_code}"


@dataclass(frozen=True)
class Grade:
    reward: float
    credit: float
    features: dict[str, bool] = field(default_factory=dict)
    detail: str | None = None
    derived_checks: str | None = None
    """The text of a `checks.json`, when the checks came from `junit.xml`."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    """Every number of a reward file that is the whole verdict, as the grader wrote it."""


def deciding_files(grader: Grader) -> tuple[str, ...]:
    """The files of $LOGS that the grade may depend on."""
    return REWARD_FILES if grader.by_reward_file else VERDICT_FILES


def judge(grader: Grader, evidence: Evidence) -> Grade:
    """Raises `GradingError` when there is no verdict."""
    if grader.by_reward_file:
        return _judge_by_reward_file(evidence)
    stated = None if evidence.timed_out else _stated_reward(grader, evidence)
    if evidence.timed_out or (stated is None and evidence.exit_code not in (0, 1)):
        raise GradingError(f"{evidence.ending} and gave no verdict\n{tail(evidence.output)}".strip())
    reward = float(evidence.exit_code == 0) if stated is None else stated
    declared = _binding_declaration(grader, evidence)

    checks = Checks.parse(evidence.files[CHECKS]) if CHECKS in evidence.files else Checks()
    from_junit = _reports_by_junit(grader, evidence, declared)
    if from_junit:
        try:
            checks = parse_junit(evidence.files[JUNIT])
        except GradingError as error:
            # Broken code can take the runner down in mid-report. That is a failure, not a lost trial.
            if reward:
                raise
            return Grade(0.0, 0.0, detail=f"{evidence.ending}, and {error}")
        if grader.required:
            checks = without_other_skips(checks, grader.required)

    detail = None
    if not reward and (evidence.in_preverify or (stated is None and not checks.failed)):
        only_optional = from_junit and ALLOWED_FAILURE in checks.checks.values()
        detail = evidence.ending + (_ONLY_OPTIONAL if only_optional else "")
    if reward == 1 and (objection := _objection(evidence, checks, declared, grader.by_checks_alone or from_junit)):
        reward, detail = 0.0, f"the grader reported success, but {objection}"
    if reward == 1 and (absent := [name for name in grader.required if name not in checks.checks]):
        reward, detail = 0.0, f"these checks of {REQUIRED_CHECKS} did not run: {one_line(', '.join(absent))}"
    scanned = grader.declared.features if grader.declared and grader.declared.file == MINITEST_FILE else {}
    features = checks.feature_results(checks.features | scanned)
    derived = json.dumps(checks.stored(), indent=2) + "\n" if from_junit else None
    return Grade(reward, checks.credit(reward), features, detail, derived)


def _stated_reward(grader: Grader, evidence: Evidence) -> float | None:
    """Where both files give one, the lower."""
    if not grader.states_reward or grader.by_checks_alone:
        return None
    stated = parse_reward(evidence.files[REWARD]) if REWARD in evidence.files else None
    if REWARDS not in evidence.files or (stated is None and not grader.names_json and evidence.exit_code != 0):
        return stated
    try:
        in_json = reward_in_json(evidence.files[REWARDS])
    except GradingError:
        # Beside reward.txt it may be a log of any shape.
        if stated is None:
            raise
        return stated
    return in_json if stated is None else min(stated, in_json)


def _judge_by_reward_file(evidence: Evidence) -> Grade:
    if evidence.timed_out or evidence.files.keys().isdisjoint(REWARD_FILES):
        lack = "gave no verdict" if evidence.timed_out else f"wrote neither {' nor '.join(REWARD_FILES)}"
        raise GradingError(f"{evidence.ending} and {lack}\n{tail(evidence.output)}".strip())
    rewards = read_rewards(evidence.files)
    reward = reward_of(rewards)
    return Grade(reward, reward, rewards=rewards)


def parse_reward(content: bytes) -> float:
    text = content.decode("utf-8-sig", errors="replace")
    if _NUMBER.fullmatch(text.strip()) and 0 <= float(text) <= 1:
        return abs(float(text))
    raise GradingError(f"{REWARD} must hold one number from 0 to 1, but holds {text[:200]!r}")


def _binding_declaration(grader: Grader, evidence: Evidence) -> Declared | None:
    """The scan binds only a command that is known to report what it ran."""
    if grader.declared and grader.declared.file == MINITEST_FILE:
        # Code under test can delete the mark, but not the command's text.
        reporting = "-report-lemans" in grader.command or REPORTER_MARK in evidence.files
        return grader.declared if reporting else None
    return grader.declared if grader.by_checks_alone else None


def _reports_by_junit(grader: Grader, evidence: Evidence, declared: Declared | None) -> bool:
    """Where one of the harness's reporters is at work, `junit.xml` cannot stand in for it."""
    return JUNIT in evidence.files and CHECKS not in evidence.files and not grader.by_checks_alone and not declared


def _objection(evidence: Evidence, checks: Checks, declared: Declared | None, needs_checks: bool) -> str | None:
    """Why a full reward cannot be believed."""
    if evidence.in_preverify:
        return evidence.ending
    if checks.failed:
        return f"these checks failed: {one_line(', '.join(checks.failed))}"
    if declared and (missing := declared.missing_from(checks.checks)):
        return f"{declared.file} declares checks that did not run: {one_line(', '.join(missing))}"
    if needs_checks and not checks.checks:
        return "no check ran"
    return None
