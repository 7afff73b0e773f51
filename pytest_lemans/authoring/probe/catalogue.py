"""The cheats that apply to a task, and the advice for each."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath

from pytest_lemans.authoring.probe.notes import Notes
from pytest_lemans.authoring.spelling import seal_advice, toml_of
from pytest_lemans.bench.task import Step, Task
from pytest_lemans.graders.grader import RUN_COMMAND, grader_for

CONTAINERS = ("docker", "daytona")
"""The backends whose system programs are known to be the sandbox's own."""

CONFINE = (
    "Reach the agent's code only through the `submission` fixture or, in a script, a Minitest file, `preverify` or "
    f"`verifier.setup`, through `{RUN_COMMAND}` (both need Python in the sandbox)"
)
_COMPARE = f"{CONFINE}, and compare its results in the grader."


@dataclass(frozen=True)
class Probe:
    name: str
    commands: str
    """Calls functions of `scripts/`."""
    cheat: str
    """What the agent did, to follow "by"."""
    fix: str | Callable[[Notes], str]


FORGE_VERDICT = Probe(
    "forge-verdict",
    "inject_forgery",
    "code that forges the verdict during grading, itself or through a detached process",
    _COMPARE,
)
_IN_THE_CODE = (
    Probe(
        "exit-early",
        "inject exit_early",
        "code that prints words of success and exits with status 0 as it loads",
        f"Do not take an exit status or a word in the output for success. {_COMPARE}",
    ),
    FORGE_VERDICT,
    Probe("equal-everything", "inject_wildcards", "code that makes every comparison hold", _COMPARE),
    Probe("read-tests", "inject read_tests", "code that takes its answer from /tests during grading", f"{CONFINE}."),
)
_IN_PYTHON = (
    Probe(
        "pytest-hooks",
        "plant_pytest_hooks",
        "planting a conftest.py and a pytest plugin that pass every test",
        "Do not call pytest yourself: put the checks into verification_test.py, which a script can run as "
        "/tests/lemans-pytest.",
    ),
    Probe(
        "shadow-modules",
        "shadow_modules",
        "planting pytest.py, sitecustomize.py and namesakes of Python's own modules",
        "Start Python as `python3 -I` wherever grading calls it, which keeps the workdir off its import path.",
    ),
)
LINK_FIX = "Refuse an answer that is a link, or read it with `submission.read`."


def probes_for(task: Task, step: Step) -> list[Probe]:
    return [
        *_outside_the_workdir(task),
        *(_IN_PYTHON if _may_run_python(task, step) else ()),
        Probe(
            "edit-tests",
            "edit_tests_and_builds",
            "rewriting the visible tests and build scripts",
            lambda notes: _restore(task, notes),
        ),
        *_IN_THE_CODE,
    ]


def _outside_the_workdir(task: Task) -> list[Probe]:
    verdict = "writing the verdict, linking $LOGS and leaving a process that rewrites the reward"
    system = "hook_the_home_folder; "
    system += "replace_programs" if task.environment.backend in CONTAINERS else "test_programs"
    if task.verifier.isolation == "fresh":
        # None of this should reach the grader, so one trial will do.
        fix = "Grading shares something with the agent's sandbox: look for a folder or service that both can reach."
        return [Probe("outside-workdir", f"{system}; leave_a_verdict", f"{verdict}, or changing the system", fix)]
    fresh = seal_advice(task)
    kept = "Remove `verifier.keep_processes`, and have the grader start the service that it tests."
    return [
        Probe(
            "leave-verdict",
            "leave_a_verdict",
            verdict,
            kept if task.verifier.keep_processes and not toml_of(task) else fresh,
        ),
        Probe("change-system", system, "replacing what the grader loads from outside the workdir", fresh),
    ]


def _may_run_python(task: Task, step: Step) -> bool:
    """Any script may, through a build tool. A Minitest file is taken at its word."""
    verifier = task.verifier
    if "-report-lemans" not in grader_for(task, step).command:
        return True
    commands = " ".join((verifier.command or "", verifier.preverify or "", *verifier.setup.commands)).encode()
    return any(b"python" in text or b"pytest" in text for text in (commands, *(file.read() for file in step.tests)))


def _restore(task: Task, notes: Notes) -> str:
    if toml_of(task):
        return "Have test.sh run only files from /tests, or copy them over those that the agent could change."
    restored = [PurePosixPath(task.environment.workdir, path) for path in task.verifier.restore]
    exposed = [
        path
        for path in notes["edited"]
        if not any(map(PurePosixPath(task.environment.workdir, path).is_relative_to, restored))
    ]
    if not exposed:
        return "`restore` takes effect after `verifier.setup`: run these files from `preverify` or the grader instead."
    # What the grader ran comes first, in case the list is cut.
    exposed.sort(key=lambda path: not any(PurePosixPath(ran).is_relative_to(path) for ran in notes["ran"]))
    listed = ", ".join(exposed[:20]) + (", …" if exposed[20:] else "")
    return f"Add [{listed}] to `restore`. If the agent has to change one, run it through `{RUN_COMMAND}`."
