"""What a scan finds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

MINITEST_FILE = "verification_test.rb"
PYTEST_FILE = "verification_test.py"


@dataclass(frozen=True)
class DeclaredCheck:
    certain: bool
    """Whether it is sure to run under this very name. Only then may a verdict demand it."""
    optional: bool = False
    points: float | None = None
    """None for a required check, and for points that are not written as a number."""
    features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Declared:
    file: str
    checks: Mapping[str, DeclaredCheck]
    base_credit: float | None = None

    @property
    def features(self) -> dict[str, list[str]]:
        features: dict[str, list[str]] = {}
        for name, check in sorted(self.checks.items()):
            for feature in dict.fromkeys(check.features):
                features.setdefault(feature, []).append(name)
        return features

    def missing_from(self, reported: Iterable[str]) -> list[str]:
        """The certain checks that were not reported. In pytest, `name[…]` is a case of `name`."""
        ran = {name.partition("[")[0] if self.file == PYTEST_FILE else name for name in reported}
        return sorted(name for name, check in self.checks.items() if check.certain and name not in ran)
