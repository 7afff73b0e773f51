"""Runs a change's tests with and without it, and finds those that decide a task."""

import json
import re
import shlex
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pytest_lemans.authoring.mine.environments import SOURCE, WORKDIR, Environment, Sandboxes
from pytest_lemans.bench.task import Network
from pytest_lemans.results.files import as_list, json_object
from pytest_lemans.sandboxes.archive import MEGABYTE, Parcel, fetch_files
from pytest_lemans.sandboxes.common import APPLY_PATCH, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import tail
from pytest_lemans.trial.leaks import products_of

SCRIPTS = Path(__file__).with_name("scripts")
START = f"cp -RnP /environment/generated/. {WORKDIR} || true"
_FILES = "/tmp/mined"
# An environment puts the workdir on Python's path. Without -S, a sitecustomize.py there would run as the grader.
_PYTHON = "python3 -I -S"
_WHOLE_SUITE_TIMEOUT = 120
_TIMEOUT = 300
# Every trial pays for these seconds.
_SUITE_SECONDS = 30
_QUICK_SECONDS = 3

Tests = dict[str, tuple[bool, float]]
"""Whether each passed, and its seconds where the runner tells."""


class Dropped(Exception):
    def __init__(self, reason: str, evidence: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.evidence = evidence


class DoesNotRun(Dropped):
    """Another environment might do."""


@dataclass(frozen=True)
class Patches:
    start: bytes
    """From the environment's source to the change's parent."""
    tests: bytes
    solution: bytes
    plan: dict[str, Sequence[str]]
    """What the grader needs to put the tests in place."""


@dataclass(frozen=True)
class Deciding:
    command: str
    fail_to_pass: list[str]
    pass_to_pass: list[str]
    left_out: list[str]
    """They fail with the real fix, or now and then."""
    seconds: float


def grader_files(patches: Patches) -> dict[str, bytes]:
    scripts = {"grade.py": SCRIPTS / "grade.py.template", "report.rb": SCRIPTS / "report.rb"}
    own = {"verify": f'#!/bin/bash\nexec {_PYTHON} "$TESTS/grade.py"\n'.encode(), "hidden/tests.diff": patches.tests}
    return {name: path.read_bytes() for name, path in scripts.items()} | own


def survey(
    sandboxes: Sandboxes, environment: Environment, patches: Patches, commands: tuple[str, str], changed: Sequence[str]
) -> Deciding:
    """`commands` run all tests, and only the `changed` ones. Raises `Dropped`."""
    with sandboxes.started(sandboxes.spec(environment.stack, environment.image)) as sandbox:
        runs = _Runs(sandbox, environment, patches)
        if copy := _installed_fix(sandbox, environment, patches.solution):
            raise Dropped("an installed release has its fix", copy)
        about = patches.tests.decode(errors="replace")
        with environment.trying:
            after = None if environment.whole_suite is not None else _time_the_suite(runs, environment, commands[0])
        command = commands[0] if environment.whole_suite else commands[1]
        slow = {name for name in environment.slow if not _is_named_in(name, about)}
        after = after if after and environment.whole_suite else runs.tests(command, skip=slow)
        if after is None:
            raise Dropped("its tests take too long", f"over {_TIMEOUT} s")
        passing = {name for name, (passed, _) in after.items() if passed} - slow
        _require_health(after, changed, runs.output)

        runs.solution(applied=False)
        before = runs.tests(command, only=passing, timeout=min(_TIMEOUT, 30 + 5 * runs.seconds))
        if before is None:
            raise Dropped("its tests hang without the fix")
        failing = passing - _passed(before)
        if not failing:
            broken = any(not passed and _is_named_in(name, about) for name, (passed, _) in after.items())
            raise (DoesNotRun if broken else Dropped)("no test goes from fail to pass", tail(runs.first_output))

        again = _passed(runs.tests(command, only=failing) or {})
        runs.solution(applied=True)
        passing &= _passed(runs.tests(command, only=passing) or {})
        passing -= failing & again
        if not passing & failing:
            raise Dropped("its deciding tests are flaky")
        left_out = sorted(after.keys() - passing - slow)
        return Deciding(command, sorted(passing & failing), sorted(passing - failing), left_out, runs.seconds)


def _installed_fix(sandbox: Sandbox, environment: Environment, solution: bytes) -> str | None:
    """Where an agent could read it. On `local`, a run's proof does not search this machine's own packages."""
    code = [file for file in products_of(solution) if file.name.endswith(environment.stack.suffixes)]
    found = []
    for file in code:
        ending = re.sub(r"^(src|lib)/", "", file.name)
        if ending not in environment.copies:
            skipped = rf"\( -path /proc -o -path {_FILES} -o -path {WORKDIR} \) -prune"
            search = f"find / {skipped} -o -type f -path {shlex.quote(f'*/{ending}')} -print 2>/dev/null | head -20"
            environment.copies[ending] = sandbox.exec(search, timeout=_TIMEOUT).output.splitlines()
        added, removed = file.fix()
        for path in environment.copies[ending] if added else ():
            lines = sandbox.exec(shlex.join(["grep", "-Fx", "--", "\n".join(added + removed), path])).output.split("\n")
            if set(added) <= set(lines) and set(removed).isdisjoint(lines):
                found.append(path)
                break
    return found[0] if 2 * len(found) > len(code) else None


def _time_the_suite(runs: "_Runs", environment: Environment, command: str) -> Tests | None:
    tests = runs.tests(command, timeout=_WHOLE_SUITE_TIMEOUT)
    left = sum(seconds for _, seconds in (tests or {}).values())
    saved = 0.0
    for name, (_, seconds) in sorted((tests or {}).items(), key=lambda test: -test[1][1]):
        if left - saved <= _QUICK_SECONDS or seconds < 0.1:
            break
        environment.slow.add(name)
        saved += seconds
    environment.whole_suite = bool(tests) and runs.seconds - saved <= _SUITE_SECONDS
    return tests


def _require_health(after: Tests, changed: Sequence[str], output: str) -> None:
    if len(_passed(after)) * 2 <= len(after):
        raise DoesNotRun("its tests do not run here", tail(output))
    # Only pytest's names hold their file.
    of_pytest = [path for path in changed if re.fullmatch(r"test_.*\.py|.*_test\.py", PurePosixPath(path).name)]
    files = {name.partition("::")[0] for name in after}
    if of_pytest and any(name.endswith(".py") for name in files) and files.isdisjoint(of_pytest):
        raise DoesNotRun("its tests do not run here", tail(output))


def _passed(tests: Tests) -> set[str]:
    return {name for name, (passed, _) in tests.items() if passed}


def _is_named_in(test: str, patch: str) -> bool:
    """By its own name or its class's, which the head of a hunk gives."""
    names = re.findall(r"\w{4,}", test.partition("[")[0].partition("::")[2] or test)[-2:]
    return any(re.search(rf"\b{name}\b", patch) for name in names)


class _Runs:
    """One sandbox, at the change's parent with its solution applied, and with no network."""

    def __init__(self, sandbox: Sandbox, environment: Environment, patches: Patches) -> None:
        self._sandbox = sandbox
        self._plan = patches.plan
        self._first = True
        self.output = self.first_output = ""
        self.seconds = 0.0
        files = {"start": patches.start, "solution": patches.solution, **grader_files(patches)}
        with Parcel(generated={SOURCE: (environment.folder / SOURCE).read_bytes(), **files}) as parcel:
            parcel.deliver(sandbox, _FILES)
        sandbox.switch_network(Network("none"))
        start = f"tar -xzf {_FILES}/{SOURCE} --no-same-owner || exit\n"
        start += f"[[ ! -s {_FILES}/start ]] || {APPLY_PATCH} {_FILES}/start || exit\n"
        start += "git init -q && git add -A && git -c user.name=x -c user.email=x@x commit -qm x || exit\n"
        run_checked(sandbox, "unpacking the commit", start + START, timeout=_TIMEOUT, cwd=WORKDIR)
        self.solution(applied=True)

    def solution(self, *, applied: bool) -> None:
        # Python would miss an edit that keeps a file's size and falls in the same second.
        command = (
            f"{APPLY_PATCH} {'' if applied else '-R'} {_FILES}/solution && find . -name '*.pyc' ! -name '*pytest*'"
        )
        if self._sandbox.exec(f"{command} -delete", cwd=WORKDIR).exit_code:
            raise Dropped("its tests change its code")

    def tests(
        self, command: str, *, only: Collection[str] = (), skip: Collection[str] = (), timeout: float = _TIMEOUT
    ) -> Tests | None:
        """None if they hang."""
        plan = {**self._plan, "command": command, "only": list(only), "skip": list(skip), "first": self._first}
        with Parcel(generated={"survey": json.dumps(plan).encode()}) as parcel:
            parcel.deliver(self._sandbox, f"{_FILES}/run")
        began = time.monotonic()
        grader = f"{_PYTHON} {_FILES}/grade.py --survey {_FILES}/run/survey"
        ran = self._sandbox.exec(grader, timeout=timeout, cwd=WORKDIR)
        self.seconds, self.output, self._first = time.monotonic() - began, ran.output, False
        self.first_output = self.first_output or ran.output
        if ran.timed_out or ran.exit_code:
            return None if ran.timed_out else {}
        seen = json_object(fetch_files(self._sandbox, f"{_FILES}/run", limit=32 * MEGABYTE).get("survey", b""))
        pairs = ((name, as_list(pair)) for name, pair in seen.items())
        return {name: (pair[0] is True, pair[1]) for name, pair in pairs if [*map(type, pair)][1:] in ([int], [float])}
