"""The reward rules: from what a grading left behind to a grade."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import CHECKS, Checks
from pytest_lemans.graders.grader import Grader
from pytest_lemans.text import one_line, tail

REWARD = "reward.txt"
VERDICT_FILES = (REWARD, CHECKS)

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class Evidence:
    exit_code: int
    output: str = ""
    timed_out: bool = False
    in_preverify: bool = False
    """Whether `preverify` failed, so that the command never ran."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Those of VERDICT_FILES that were in $LOGS."""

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


def judge(grader: Grader, evidence: Evidence) -> Grade:
    """Raises `GradingError` when there is no verdict."""
    stated = None if grader.by_checks_alone else evidence.files.get(REWARD)
    if evidence.timed_out or (stated is None and evidence.exit_code not in (0, 1)):
        raise GradingError(f"{evidence.ending} and gave no verdict\n{tail(evidence.output)}".strip())
    checks = Checks.parse(evidence.files[CHECKS]) if CHECKS in evidence.files else Checks()

    reward = float(evidence.exit_code == 0) if stated is None else parse_reward(stated)
    detail = evidence.ending if stated is None and not reward and not checks.failed else None
    if reward == 1 and (objection := _objection(grader, evidence, checks)):
        reward, detail = 0.0, f"the grader reported success, but {objection}"
    return Grade(reward, checks.credit(reward), checks.feature_results(checks.features), detail)


def parse_reward(content: bytes) -> float:
    text = content.decode("utf-8-sig", errors="replace")
    if _NUMBER.fullmatch(text.strip()) and 0 <= float(text) <= 1:
        return abs(float(text))
    raise GradingError(f"{REWARD} must hold one number from 0 to 1, but holds {text[:200]!r}")


def _objection(grader: Grader, evidence: Evidence, checks: Checks) -> str | None:
    """Why a full reward cannot be believed."""
    if evidence.in_preverify:
        return evidence.ending
    if checks.failed:
        return f"these checks failed: {one_line(', '.join(checks.failed))}"
    if grader.by_checks_alone and not checks.checks:
        return "no check ran"
    return None
