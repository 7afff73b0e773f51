"""`required-checks.txt`: the checks that a report must hold, since code under test can end a runner early."""

from collections.abc import Iterable

from pytest_lemans.bench.files import TaskFile
from pytest_lemans.graders.checks import Checks
from pytest_lemans.results.charsets import as_utf8

REQUIRED_CHECKS = "required-checks.txt"


def required_checks(tests: Iterable[TaskFile]) -> tuple[str, ...]:
    lines = (line for file in tests if file.name == REQUIRED_CHECKS for line in as_utf8(file.read()).splitlines())
    return tuple(name for line in lines if (name := line.decode(errors="replace").strip()))


def without_other_skips(checks: Checks, required: Iterable[str]) -> Checks:
    """A real suite skips some tests whatever the code does. The list says which may not be."""
    skipped = {name for name, status in checks.checks.items() if status == "skip"}.difference(required)
    statuses = {name: status for name, status in checks.checks.items() if name not in skipped}
    failures = [name for name in checks.failures if name not in skipped]
    return checks.model_copy(update={"checks": statuses, "failures": failures})
