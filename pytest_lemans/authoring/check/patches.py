"""A task's `mutants/*.patch`, which must score 0, and its `alternatives/*.patch`, which must score 1."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_lemans.authoring.check.baselines import worked_by
from pytest_lemans.authoring.check.experiments import counting
from pytest_lemans.authoring.check.explaining import failure, invalid
from pytest_lemans.authoring.check.inquiry import Inquiry
from pytest_lemans.authoring.experiment import Experiment
from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.spelling import toml_of
from pytest_lemans.bench.candidates import ALTERNATIVES, MUTANTS, SUFFIX, Kind, candidates
from pytest_lemans.bench.digests import sha256
from pytest_lemans.bench.encodings import for_sandbox
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.task import Task
from pytest_lemans.results.charsets import CharsetError
from pytest_lemans.results.model import Outcome, Result
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.trial.evidence import grading_lines, quoted

_SOLUTION = "solution.patch"
_REMAKE = "Make it again with `git diff --binary`, against the task's starting state and not its solution."


def patch_inquiry(task: Task, kind: Kind) -> Inquiry:
    experiments: list[Experiment] = []
    known: list[Finding] = []

    def unreadable(name: str, reason: str | None) -> None:
        known.append(Finding(task.name, "unreadable-patch", "fault", f"{name} cannot be read: {reason}"))

    def warn(name: str, rule: str, message: str) -> None:
        known.append(Finding(task.name, rule, "warning", f"{name}: {message}"))

    try:
        files = candidates(task, kind)
    except OSError as error:
        files = []
        unreadable(f"{kind}/", error.strerror)
    for file in files:
        name = f"{kind}/{file.name}"
        if file.suffix != SUFFIX:
            warn(name, "ignored-patch", f"it is not tried, since its name does not end in {SUFFIX}")
            continue
        if not file.is_file():
            unreadable(name, "it is not a regular file")
            continue
        try:
            content = file.read_bytes()
            for_sandbox(_SOLUTION, content, partial(warn, name, "patch-encoding"))
        except OSError as error:
            unreadable(name, error.strerror)
        except CharsetError as error:
            unreadable(name, str(error))
        else:
            patched = _solved_by(task, file, content)
            # Numbered, since a file's name may hold what an item's id cannot.
            label = f"{kind}.{len(experiments) + 1}"
            experiments.append(Experiment(label, patched, partial(_judge, patched, kind, name)))
    return counting(task.name, kind, experiments, known)


def _solved_by(task: Task, file: Path, content: bytes) -> Task:
    """In a multistep task the patch is the whole task's work, as an unnumbered solution is."""
    first, *later = (replace(step, solution=()) for step in task.steps)
    first = replace(first, solution=(TaskFile(_SOLUTION, file, sha256(content)),))
    if toml_of(task):
        first = replace(first, solution=(*first.solution, _script("apply.sh")))
        later = [replace(step, solution=(_script("idle.sh"),)) for step in later]
    return replace(worked_by("oracle", task), steps=(first, *later))


def _script(name: str) -> TaskFile:
    """The oracle of such a task runs solve.sh, and nothing else."""
    path = Path(__file__).with_name("scripts") / name
    return TaskFile("solve.sh", path, sha256(path.read_bytes()))


def _judge(task: Task, kind: Kind, name: str, trial: StoredTrial) -> list[Finding]:
    result = trial.result
    if unapplied := _failure_to_apply(result):
        output = (unapplied.detail or "").partition("\n")[2]
        output = "Applying it ran out of time." if unapplied.name == "agent_timeout" else output
        message = "\n".join([f"{name} does not apply, so it proves nothing", *quoted(output)])
        return [Finding(task.name, "patch-does-not-apply", "fault", message, _REMAKE)]
    if not result.scored:
        return [invalid(task, trial, name)]
    if kind == MUTANTS and result.reward:
        message = "\n".join([f"{name} is a wrong solution, and scores {result.reward:g}", *grading_lines(trial)])
        return [Finding(task.name, "surviving-mutant", "fault", message, "Add a required check that it fails.")]
    if kind == ALTERNATIVES and not result.solved:
        message = f"{name} is a right solution, and scores {result.reward:g}"
        fix = "Check only what the instruction asks for, or ask there for what these checks need."
        return [failure(task, trial, Finding(task.name, "rejected-alternative", "fault", message, fix))]
    return []


def _failure_to_apply(result: Result) -> Outcome | None:
    """A task that is graded by its reward file is graded all the same, and its 0 would pass for a killed mutant."""
    for outcome in (result.outcome, *(step.outcome for step in result.steps or ())):
        if outcome.name == "agent_timeout" or "own solution exited" in (outcome.detail or "").partition("\n")[0]:
            return outcome
    return None
