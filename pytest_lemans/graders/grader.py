"""Which command grades a step, and what it needs beside the task's tests."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pytest_lemans.bench.task import Step, Task
from pytest_lemans.errors import ConfigError

TESTS = "/tests"
PYTEST_FILE = "verification_test.py"
PYTEST_COMMAND = f"{TESTS}/lemans-pytest"

_INSIDE = Path(__file__).with_name("inside")
_DEFAULT_COMMANDS = {
    "verify": f"chmod +x {TESTS}/verify && {TESTS}/verify",
    PYTEST_FILE: PYTEST_COMMAND,
    "test.sh": f"bash {TESTS}/test.sh",
}


@dataclass(frozen=True)
class Grader:
    command: str
    support: dict[str, bytes] = field(default_factory=dict)
    """The harness's own files for /tests."""

    @property
    def needs_pytest(self) -> bool:
        return "lemans-pytest" in self.support

    @property
    def by_checks_alone(self) -> bool:
        """A pytest grader has no use for `reward.txt`, so one that appears was planted."""
        return self.command == PYTEST_COMMAND


def grader_for(task: Task, step: Step) -> Grader:
    names = {file.name for file in step.tests}
    default = next((command for name, command in _DEFAULT_COMMANDS.items() if name in names), None)
    command = task.verifier.command or default
    if not command:
        raise ConfigError(
            f"{task.directory}: nothing says how to grade this task. "
            f"Add one of {', '.join(_DEFAULT_COMMANDS)} to its tests, or set verifier.command."
        )
    return Grader(command, _pytest_support() if PYTEST_FILE in names else {})


@cache
def _pytest_support() -> dict[str, bytes]:
    package = {f".lemans/lemans_inside/{path.name}": path.read_bytes() for path in _INSIDE.glob("*.py")}
    return {"lemans-pytest": (_INSIDE / "lemans-pytest").read_bytes(), **package}
