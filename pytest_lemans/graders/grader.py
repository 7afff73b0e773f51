"""A step's grader: its command, and the grade that follows from what it leaves."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from pytest_lemans.bench.layout import GRADERS, entry_of
from pytest_lemans.bench.task import Step, Task
from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import (
    ALLOWED_FAILURE,
    CHECKS,
    REQUIRED_CHECKS,
    REWARD,
    REWARD_FILES,
    REWARDS,
    Checks,
    read_rewards,
    required_checks,
    reward_in_json,
    reward_of,
    without_other_skips,
)
from pytest_lemans.graders.junit import JUNIT, parse_junit
from pytest_lemans.graders.scan import MINITEST_FILE, Declared, declared_checks
from pytest_lemans.text import one_line, tail

# What an image has of pytest, and the harness's own for one that has Python 3.10 or later and none.

MISSING = "lemans: no pytest"
PROBE = f"""
for name in python3 python; do
    while IFS= read -r python; do
        [[ $python == /* && $(cd -P "${{python%/*}}" && pwd)/ != "$WORKDIR"/* && $python != "$WORKDIR"/* ]] || continue
        "$python" -I -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("pytest"))' || echo '{MISSING}'
        break 2
    done <<<"$(type -aP $name)"
done
"""
"""Needs $WORKDIR: a Python in there is the agent's, and is not run."""

KNOWN_PLUGINS = "LEMANS_PLUGINS"
"""The variable that tells the grader what `plugins_in` found before the agent came."""

# Without importlib.metadata, which takes longer to load than Python to start.
_LIST_PLUGINS = """
import os, sys
for folder in filter(os.path.isdir, sys.path):
    for name in os.listdir(folder):
        file, section = os.path.join(folder, name, "entry_points.txt"), ""
        for line in open(file, errors="replace") if name.endswith("-info") and os.path.isfile(file) else ():
            line = "".join(line.split())
            section = line if line.startswith("[") else section
            if section == "[pytest11]" and "=" in line:
                print("lemans-plugin", line)
"""

_DISTRIBUTIONS = ("pytest", "pluggy", "iniconfig", "packaging", "pygments")
_FOR_PYTHON_310 = ("exceptiongroup", "tomli", "typing_extensions")
# The other lexers are most of the megabytes, and pytest highlights only Python and diffs.
_LEXERS = ("__init__.py", "_mapping.py", "diff.py", "python.py", "special.py")


def list_plugins(pythons: Iterable[str]) -> str:
    """Shell text for the workdir. It asks `pythons`, and each Python that `lemans-pytest` may choose by itself."""
    return f"""
ask() {{ "$1" -I -B -c {shlex.quote(_LIST_PLUGINS)} </dev/null 2>/dev/null; }}
for python in {shlex.join(pythons)} $PYTHON .venv/bin/python venv/bin/python; do ask "$python"; done
while IFS= read -r python; do
    ask "$python"
    [[ $python != /* || $python == "$PWD"/* ]] || break
done <<<"$(type -aP python3 python)"
"""


def plugins_in(output: str) -> list[str]:
    return sorted(set(re.findall(r"^lemans-plugin (\S+)$", output, re.MULTILINE)))


@cache
def pytest_packages() -> dict[str, bytes]:
    """Files for /tests. They are sources only, so any Python and CPU can run them."""
    return {
        f".lemans/packages/{file}": file.read_binary()
        for name in (*_DISTRIBUTIONS, *_FOR_PYTHON_310)
        for file in distribution(name).files or ()
        if (file.suffix == ".py" or file.name == "METADATA")
        and (file.parts[:2] != ("pygments", "lexers") or file.name in _LEXERS)
    }


# Which command grades a step, and what it needs beside the task's tests.

TESTS = "/tests"
TEST_SCRIPT = f"{TESTS}/test.sh"
PYTEST_FILE = "verification_test.py"
PYTEST_COMMAND = f"{TESTS}/lemans-pytest"
RUN_COMMAND = f"{TESTS}/lemans-run"
CONFINED = "LemansReport::Confined"
"""The module that gives a Minitest class `submission`."""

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
    """Such a grader gets no reporter and no variable of its own from the harness."""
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
    support = minitest_support() | (_python_support("lemans-pytest") if PYTEST_FILE in names else {})
    if _mentions(task, step, "lemans-run") or _mentions(task, step, CONFINED):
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
def minitest_support() -> dict[str, bytes]:
    """Every grader gets it, since any script may run Ruby."""
    return {path.name: path.read_bytes() for path in _INSIDE.glob("*.rb")}


@cache
def python_package() -> dict[str, bytes]:
    return {f".lemans/lemans_inside/{path.name}": path.read_bytes() for path in _INSIDE.glob("*.py")}


@cache
def _python_support(program: str) -> dict[str, bytes]:
    return {program: (_INSIDE / program).read_bytes(), **python_package()}


# The reward rules: from what a grading left behind to a grade.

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
    stated = _parse_reward(evidence.files[REWARD]) if REWARD in evidence.files else None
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


def _parse_reward(content: bytes) -> float:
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
