"""From the grades of a trial's steps to its own, and when it stops before its last step."""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from pytest_lemans.bench.task import Scoring
from pytest_lemans.graders.verdict import Grade
from pytest_lemans.trial.outcomes import DETAIL_LIMIT
from pytest_lemans.trial.stage import Stage


@dataclass
class Score:
    scoring: Scoring
    grades: dict[int, Grade] = field(default_factory=dict)
    """By the number of the step."""

    def add(self, stage: Stage, grade: Grade) -> str | None:
        """Returns why the trial stops at this step, if that is early."""
        self.grades[stage.number] = grade
        if stage.last:
            return None
        if self.scoring == "gates":
            return None if grade.reward else f"step {stage.number} failed: {grade.detail or 'see its checks'}"
        got = {**grade.rewards, "reward": grade.reward}
        for key, least in stage.step.min_rewards.items():
            if got.get(key, -math.inf) < least:
                found = f"a {key} of {got[key]:g}" if key in got else f"no {key}"
                return f"step {stage.number} got {found}, and the next step takes {least:g}"
        return None

    def total(self, stop: str | None = None) -> Grade:
        """`stop` is why the trial ended early."""
        if not self.grades or (stop and self.scoring == "gates"):
            return Grade(0.0, 0.0, detail=stop)
        number, last = max(self.grades.items())
        counted = self.grades if self.scoring == "mean" else {number: last}
        if len(counted) == 1 and not stop:
            return last
        grades = counted.values()
        details = [f"step {number}: {grade.detail}" for number, grade in counted.items() if grade.detail]
        if len(counted) > 1:
            rewards = ", ".join(f"{grade.reward:g}" for grade in grades)
            details.insert(0, f"the mean of the rewards of {len(counted)} steps: {rewards}")
        keys = dict.fromkeys(key for grade in grades for key in grade.rewards)
        return replace(
            last,
            reward=fmean(grade.reward for grade in grades),
            credit=fmean(grade.credit for grade in grades),
            rewards={key: fmean(grade.rewards.get(key, 0) for grade in grades) for key in keys},
            detail="; ".join(filter(None, [stop, *details]))[:DETAIL_LIMIT],
        )
