"""`checks.json`: what a grader found, check by check."""

import json
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from pytest_lemans.errors import GradingError
from pytest_lemans.results.model import Record
from pytest_lemans.text import one_line

CHECKS = "checks.json"
PASSED = "pass"
ALLOWED_FAILURE = "fail (allowed)"


class Grading(Record):
    base_credit: Annotated[float, Field(ge=0, le=1)] | None = None
    points: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}


class Checks(Record):
    checks: dict[str, str] = {}
    failures: list[str] = []
    allowed_failures: Any = {}
    """Messages by check. Nothing is graded by them, so any shape will do."""
    grading: Grading | None = None
    features: dict[str, list[str]] = {}
    """Each feature's checks, where the grader itself knows them."""

    @classmethod
    def parse(cls, content: bytes) -> "Checks":
        try:
            return cls.model_validate(json.loads(content.decode("utf-8-sig", errors="replace")))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "the top level"
            raise GradingError(f"{CHECKS} is wrong at {one_line(place)}: {fault['msg']}") from error
        except (ValueError, RecursionError) as error:
            raise GradingError(f"{CHECKS} is not JSON: {error}") from error

    @property
    def failed(self) -> list[str]:
        by_status = {name for name, status in self.checks.items() if status not in (PASSED, ALLOWED_FAILURE)}
        return sorted(by_status.union(self.failures))

    def credit(self, reward: float) -> float:
        if self.grading is None or self.grading.base_credit is None or reward == 0:
            return reward
        # Decimals, since halves round up as written: 2.675 is 2.68.
        points = {name: Decimal(str(value)) for name, value in self.grading.points.items()}
        total = sum(points.values())
        if not total:
            return reward
        earned = sum((value for name, value in points.items() if self.checks.get(name) == PASSED), Decimal(0))
        base = Decimal(str(self.grading.base_credit))
        return float((base + (1 - base) * earned / total).quantize(Decimal("0.01"), ROUND_HALF_UP))

    def feature_results(self, features: dict[str, list[str]]) -> dict[str, bool]:
        """A feature is left out unless all its checks were reported."""
        return {
            feature: all(self.checks[name] == PASSED for name in names)
            for feature, names in sorted(features.items())
            if names and all(name in self.checks for name in names)
        }


def failed_checks(file: Path) -> list[str]:
    """The checks that failed by a stored checks.json."""
    try:
        return Checks.parse(file.read_bytes()).failed
    except (OSError, GradingError):
        return []
