"""Which checks are required and what the others are worth, and what that makes of a stored `checks.json`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from pytest_lemans.bench.files import TaskFile
from pytest_lemans.errors import ConfigError, GradingError
from pytest_lemans.graders.checks import ALLOWED_FAILURE, Checks, Grading
from pytest_lemans.graders.scan.model import MINITEST_FILE, PYTEST_FILE, Declared, DeclaredCheck
from pytest_lemans.results.charsets import as_utf8
from pytest_lemans.text import one_line

FAILURE = "fail"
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
            name: (ALLOWED_FAILURE if labels[name].optional else FAILURE)
            if status in (FAILURE, ALLOWED_FAILURE)
            else status
            for name, status in stored.checks.items()
        }
        # A grader may list a failure that no status explains. No label excuses that one.
        unexplained = [name for name in stored.failures if stored.checks.get(name) != FAILURE]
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
        if label not in (FAILURE, ALLOWED_FAILURE):
            return f'{name} is {label!r}; write "{FAILURE}" if it is required, or "{ALLOWED_FAILURE}" if optional'
    for name in mapping.grading.points if mapping.grading else ():
        if mapping.checks.get(name) != ALLOWED_FAILURE:
            return f'{name} has points, so "checks" must list it as "{ALLOWED_FAILURE}"'
    for feature, names in mapping.features.items():
        if unlisted := [name for name in names if name not in mapping.checks]:
            return f'the feature {feature} names {unlisted[0]}, which "checks" does not list'
    return None
