"""What a grader reports: its checks, their labels and its reward files."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.errors import ConfigError, GradingError
from pytest_lemans.graders.scan import MINITEST_FILE, PYTEST_FILE, Declared, DeclaredCheck
from pytest_lemans.results.files import CharsetError, as_utf8, read_json
from pytest_lemans.results.model import Record
from pytest_lemans.text import one_line

# `checks.json`: what a grader found, check by check.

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
            return cls.model_validate(read_json(content))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "the top level"
            raise GradingError(f"{CHECKS} is wrong at {one_line(place)}: {fault['msg']}") from error
        except ValueError as error:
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


# `required-checks.txt`: the checks that a report must hold, since code under test can end a runner early.

REQUIRED_CHECKS = "required-checks.txt"


def required_checks(tests: Iterable[TaskFile]) -> tuple[str, ...]:
    lines = []
    for file in tests:
        try:
            lines += as_utf8(file.read()).splitlines() if file.name == REQUIRED_CHECKS else []
        except CharsetError as error:
            raise ConfigError(f"{file.source}: {error}") from error
    return tuple(name for line in lines if (name := line.decode(errors="replace").strip()))


def without_other_skips(checks: Checks, required: Iterable[str]) -> Checks:
    """A real suite skips some tests whatever the code does. The list says which may not be."""
    skipped = {name for name, status in checks.checks.items() if status == "skip"}.difference(required)
    statuses = {name: status for name, status in checks.checks.items() if name not in skipped}
    failures = [name for name in checks.failures if name not in skipped]
    return checks.model_copy(update={"checks": statuses, "failures": failures})


# The reward files, and the rule of a grader whose reward file is its whole verdict.

REWARD = "reward.txt"
REWARDS = "reward.json"
REWARD_FILES = (REWARDS, REWARD)
_MAIN_KEY = "reward"
_MAX_BYTES = 256 * 1024


class ScaleError(GradingError):
    """The grader works, but on a scale where nobody can say what counts as solved."""


def read_rewards(files: Mapping[str, bytes]) -> dict[str, float]:
    """The numbers of the first of REWARD_FILES that `files` holds."""
    name = next(name for name in REWARD_FILES if name in files)
    if len(files[name]) > _MAX_BYTES:
        raise GradingError(f"{name} is larger than {_MAX_BYTES // 1024} KB")
    text = files[name].decode("utf-8-sig", errors="replace")
    try:
        stated = read_json(text) if name == REWARDS else {_MAIN_KEY: float(text)}
        if isinstance(stated, dict) and stated and all(map(_is_number, stated.values())):
            return {key: float(value) for key, value in stated.items()}
    except (ValueError, OverflowError):
        pass
    shape = 'an object of finite numbers, such as {"reward": 1}' if name == REWARDS else "one finite number"
    raise GradingError(f"{name} must hold {shape}, but holds {text[:200]!r}")


def reward_of(rewards: Mapping[str, float]) -> float:
    """The key `reward`, else the mean of all keys. Below 0 counts as 0."""
    counted = {_MAIN_KEY: rewards[_MAIN_KEY]} if _MAIN_KEY in rewards else rewards
    for key, value in counted.items():
        # Each by itself: {"passed": 0, "total": 2} must not average to a solve.
        if value > 1:
            raise ScaleError(
                f"the grader gave {one_line(key, 100)} = {value!r}, which is above 1; "
                f"it must write a `{_MAIN_KEY}` from 0 to 1"
            )
    return max(0.0, sum(counted.values()) / len(counted))


def reward_in_json(content: bytes) -> float:
    """As `reward_of`, but a `reward` may have notes of any kind beside it."""
    with suppress(ValueError, OverflowError):
        stated = read_json(content, nan_as_null=True) if len(content) <= _MAX_BYTES else None
        if isinstance(stated, dict) and _is_number(stated.get(_MAIN_KEY)):
            return reward_of({_MAIN_KEY: float(stated[_MAIN_KEY])})
    return reward_of(read_rewards({REWARDS: content}))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


# Which checks are required and what the others are worth, and what that makes of a stored `checks.json`.

_FAILURE = "fail"
_MARKS_AT_RUN_TIME = re.compile(rb"\bmarks\s*=|add_marker|applymarker")
_ALLOW_FAILURE_CALL = re.compile(rb"^[^#\n]*\ballow_failure\b", re.MULTILINE)


class Unfit(Exception):
    """The labels do not say enough about these stored checks."""


class OtherChecks(Unfit):
    """The stored checks have other names."""


@dataclass(frozen=True)
class Labels:
    declared: Declared
    scanned: bool = True
    names_features: bool = True
    partly_hidden: bool = False
    """Whether the source makes checks optional in a way that the scan cannot follow."""
    computes_base_credit: bool = False

    @classmethod
    def from_scan(cls, declared: Declared, tests: Sequence[TaskFile]) -> "Labels":
        source = b"\n".join(file.read() for file in tests if file.name.endswith(Path(declared.file).suffix))
        if declared.file == PYTEST_FILE:
            hidden = bool(_MARKS_AT_RUN_TIME.search(source))
        else:
            hidden = len(_ALLOW_FAILURE_CALL.findall(source)) > sum(c.optional for c in declared.checks.values())
        computed = declared.base_credit is None and bool(re.search(rb"(?im)^[^#\n]*\bbase_credit\b", source))
        return cls(declared, partly_hidden=hidden, computes_base_credit=computed)

    @classmethod
    def from_mapping(cls, file: Path) -> "Labels":
        try:
            mapping = Checks.parse(as_utf8(file.read_bytes()))
        except OSError as error:
            raise ConfigError(f"--mapping {file} cannot be read: {error.strerror}") from error
        except (GradingError, ValueError) as error:
            raise ConfigError(f"--mapping {file}{str(error).removeprefix('checks.json')}") from error
        if fault := _fault_of(mapping):
            raise ConfigError(f"--mapping {file}: {one_line(fault, 400)}")
        grading = mapping.grading or Grading()
        checks = {}
        for name, label in mapping.checks.items():
            optional = label == ALLOWED_FAILURE
            features = tuple(feature for feature, names in mapping.features.items() if name in names)
            checks[name] = DeclaredCheck(True, optional, grading.points.get(name, 1) if optional else None, features)
        declared = Declared(str(file), checks, grading.base_credit)
        return cls(declared, scanned=False, names_features="features" in mapping.model_fields_set)

    def unreported(self, stored: Checks) -> list[str]:
        """The required checks that `stored` lacks, whether or not they are sure to run."""
        ran = {self._declared_name(name) for name in stored.checks}
        return sorted(name for name, check in self.declared.checks.items() if not check.optional and name not in ran)

    def apply(self, stored: Checks) -> tuple[Checks, dict[str, bool]]:
        """The relabelled checks and their features' results. Raises `Unfit`."""
        self._require_same_names(stored)
        labels = {name: self._label(name, stored) for name in stored.checks}
        statuses = {
            name: (ALLOWED_FAILURE if labels[name].optional else _FAILURE)
            if status in (_FAILURE, ALLOWED_FAILURE)
            else status
            for name, status in stored.checks.items()
        }
        # A grader may list a failure that no status explains. No label excuses that one.
        unexplained = [name for name in stored.failures if stored.checks.get(name) != _FAILURE]
        messages = stored.allowed_failures if isinstance(stored.allowed_failures, dict) else {}
        allowed = [name for name, status in statuses.items() if status == ALLOWED_FAILURE]
        features = Declared(self.declared.file, labels).features
        if self.declared.file == MINITEST_FILE or not self.names_features:
            kept_features, features = stored.features, stored.features | features
        else:
            kept_features = features
        relabelled = stored.model_copy(
            update={
                "checks": statuses,
                "failures": Checks(checks=statuses, failures=unexplained).failed,
                "allowed_failures": {name: messages.get(name, "") for name in allowed},
                "grading": self._grading(labels, stored.grading or Grading()),
                "features": kept_features,
            }
        )
        return relabelled, relabelled.feature_results(features)

    def _declared_name(self, name: str) -> str:
        return name.partition("[")[0] if self.declared.file == PYTEST_FILE else name

    def _require_same_names(self, stored: Checks) -> None:
        unknown = [name for name in stored.checks if self._declared_name(name) not in self.declared.checks]
        differences = {"did not run": self.declared.missing_from(stored.checks), "not declared": unknown}
        if found := [f"{kind}: {one_line(', '.join(names))}" for kind, names in differences.items() if names]:
            raise OtherChecks(f"its checks are not those of {self.declared.file} ({'; '.join(found)})")

    def _label(self, name: str, stored: Checks) -> DeclaredCheck:
        label = self.declared.checks[self._declared_name(name)]
        points = stored.grading.points.get(name) if stored.grading else None
        was_optional = points is not None or stored.checks[name] == ALLOWED_FAILURE
        in_pytest = self.declared.file == PYTEST_FILE
        if self.partly_hidden or (in_pytest and not label.certain):
            if was_optional and not label.optional:
                raise Unfit(f"the scan cannot tell whether {one_line(name)} is still optional; give a --mapping")
            if in_pytest:
                kept = [feature for feature, names in stored.features.items() if name in names]
                label = replace(label, features=(*label.features, *kept))
        if label.optional and label.points is None:
            raise Unfit(f"the points of {one_line(name)} are not written as a number; give a --mapping")
        return label

    def _grading(self, labels: dict[str, DeclaredCheck], stored: Grading) -> Grading | None:
        if self.computes_base_credit:
            raise Unfit("the base credit is not written as a number; give a --mapping")
        points = {name: label.points for name, label in sorted(labels.items()) if label.points is not None}
        if not points and self.declared.base_credit is None and not stored.model_extra:
            return None
        try:
            return Grading(**(stored.model_extra or {}), base_credit=self.declared.base_credit, points=points)
        except ValidationError as error:
            raise Unfit("the base credit must be from 0 to 1, and points must not be negative") from error


def _fault_of(mapping: Checks) -> str | None:
    if not mapping.checks:
        return 'it names no checks; write {"checks": {"A#test_x": "fail", "A#test_y": "fail (allowed)"}}'
    for name, label in mapping.checks.items():
        if label not in (_FAILURE, ALLOWED_FAILURE):
            return f'{name} is {label!r}; write "{_FAILURE}" if it is required, or "{ALLOWED_FAILURE}" if optional'
    for name in mapping.grading.points if mapping.grading else ():
        if mapping.checks.get(name) != ALLOWED_FAILURE:
            return f'{name} has points, so "checks" must list it as "{ALLOWED_FAILURE}"'
    for feature, names in mapping.features.items():
        if unlisted := [name for name in names if name not in mapping.checks]:
            return f'the feature {feature} names {unlisted[0]}, which "checks" does not list'
    return None
