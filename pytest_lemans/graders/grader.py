"""Which command grades a step, and what it needs beside the task's tests."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from pytest_lemans.bench.graders import entry_of
from pytest_lemans.bench.layout import GRADERS
from pytest_lemans.bench.task import Step, Task
from pytest_lemans.graders.required import required_checks
from pytest_lemans.graders.rewards import REWARDS
from pytest_lemans.graders.scan.declared import Declared, declared_checks
from pytest_lemans.graders.scan.model import MINITEST_FILE

TESTS = "/tests"
TEST_SCRIPT = f"{TESTS}/test.sh"
PYTEST_FILE = "verification_test.py"
PYTEST_COMMAND = f"{TESTS}/lemans-pytest"
RUN_COMMAND = f"{TESTS}/lemans-run"

_INSIDE = Path(__file__).with_name("inside")
_DEFAULT_COMMANDS = {
    "verify": f"chmod +x {TESTS}/verify && {TESTS}/verify",
    PYTEST_FILE: PYTEST_COMMAND,
    MINITEST_FILE: f"ruby -report-lemans {TESTS}/{MINITEST_FILE}",
    "test.sh": f"bash {TESTS}/test.sh",
}


@dataclass(frozen=True)
class Grader:
    command: str
    support: dict[str, bytes] = field(default_factory=dict)
    """The harness's own files for /tests."""
    declared: Declared | None = None
    states_reward: bool = True
    """False where nothing of the task would write `reward.txt`, so that one which appears was planted."""
    required: tuple[str, ...] = ()
    """The checks that the task's `required-checks.txt` lists."""
    by_reward_file: bool = False
    """Such a grader gets no file and no variable from the harness."""
    names_json: bool = False
    """Whether the task speaks of `reward.json`. Otherwise one may have been planted, and can only lower the reward."""
    pythons: tuple[str, ...] = ()
    """The interpreters that its command or script names, or whose virtual environment it enters."""

    @property
    def needs_pytest(self) -> bool:
        return "lemans-pytest" in self.support

    @property
    def by_checks_alone(self) -> bool:
        return self.command == PYTEST_COMMAND

    def wrap(self, command: str) -> str:
        """Shell text for the command or a preverify, under which Ruby finds the reporter and the tests' helpers."""
        return f'export RUBYOPT="${{RUBYOPT:+$RUBYOPT }}-I{TESTS}"; {command}'


def is_graded(task: Task, step: Step) -> bool:
    return bool(step.tests) or task.during(step).verifier.tests_in_image


def grader_for(task: Task, step: Step) -> Grader:
    task = task.during(step)
    if task.verifier.by_reward_file:
        return Grader(task.verifier.command or TEST_SCRIPT, by_reward_file=True)
    names = {file.name for file in step.tests}
    command = task.verifier.command or _DEFAULT_COMMANDS.get(entry_of(step) or "") or _grader_written_later()
    # /tests may hold both graders; the pytest command answers only for its own.
    scanned = [file for file in step.tests if command != PYTEST_COMMAND or not file.name.endswith(".rb")]
    support = _minitest_support() | (_python_support("lemans-pytest") if PYTEST_FILE in names else {})
    if _mentions(task, step, "lemans-run"):
        support |= _python_support("lemans-run")
    states_reward = _may_state_reward(task, step, command)
    declared, required = declared_checks(scanned), required_checks(step.tests)
    grader = Grader(command, support, declared, states_reward, required, names_json=_mentions(task, step, REWARDS))
    scripts = [file.read().decode(errors="replace") for file in step.tests if file.name in ("verify", "test.sh")]
    return replace(grader, pythons=_pythons("\n".join([command, *scripts]))) if grader.needs_pytest else grader


def _pythons(script: str) -> tuple[str, ...]:
    script = re.sub(r"\$\{?(?:WORKDIR|PWD)\}?", ".", script.replace('"', "").replace("'", ""))
    named = re.findall(r"\bPYTHON=([^\s;]+)", script)
    return (*named, *(f"{folder}/python" for folder in re.findall(r"([\w./-]+/bin)(?:/activate|:)", script)))


def _mentions(task: Task, step: Step, word: str) -> bool:
    verifier = task.verifier
    commands = (verifier.command or "", verifier.preverify or "", *verifier.setup.commands)
    files = (*step.tests, *verifier.setup.files)
    return any(word in command for command in commands) or any(word.encode() in file.read() for file in files)


def _may_state_reward(task: Task, step: Step, command: str) -> bool:
    """The gem lets Minitest graders write a reward too. One that never says the word does not."""
    if command != _DEFAULT_COMMANDS[MINITEST_FILE]:
        return True
    verifier = task.verifier
    return bool(verifier.preverify or verifier.setup.commands) or any(b"reward" in file.read() for file in step.tests)


def _grader_written_later() -> str:
    """For a task whose `verifier.setup` or `preverify` puts the grader into /tests."""
    names = [name for name in GRADERS if name != PYTEST_FILE]
    tries = "".join(f"if [ -f {TESTS}/{name} ]; then {_DEFAULT_COMMANDS[name]}; exit; fi; " for name in names)
    return f"{tries}echo '{TESTS} holds none of {', '.join(names)}; add one, or set verifier.command' >&2; exit 2"


@cache
def _minitest_support() -> dict[str, bytes]:
    """Every grader gets it, since any script may run Ruby."""
    return {path.name: path.read_bytes() for path in _INSIDE.glob("*.rb")}


@cache
def _python_support(program: str) -> dict[str, bytes]:
    package = {f".lemans/lemans_inside/{path.name}": path.read_bytes() for path in _INSIDE.glob("*.py")}
    return {program: (_INSIDE / program).read_bytes(), **package}
