"""A task's files, packed before the trial spends anything, so that an edit during it cannot change the grade."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.task import EnvironmentSettings, Step, Task
from pytest_lemans.graders.grader import Grader, grader_for, is_graded
from pytest_lemans.graders.portable_pytest import list_plugins, plugins_in
from pytest_lemans.sandboxes.commands import run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.sandboxes.transfer import Parcel
from pytest_lemans.trial.restore import ProtectedPaths

ENVIRONMENT_PATCH = "environment.patch"


@dataclass(frozen=True)
class Tests:
    """What grades one step."""

    grader: Grader
    parcel: Parcel


@dataclass(frozen=True)
class TaskFiles:
    parcels: dict[tuple[TaskFile, ...], Parcel]
    """By their files: those of each environment, of its setup, and of each step."""
    verifier_setup: Parcel
    agent_files: dict[str, Parcel]
    """By what their names start with: `/`, `~/`, or nothing for the workdir."""
    protected: ProtectedPaths
    tests: list[Tests | None]
    """One for each step; None where it is not graded."""
    pytest_plugins: list[str] = field(default_factory=list)
    """Those that the agent's sandbox had before the agent came, and that a grader may therefore load."""

    def note_plugins(self, sandbox: Sandbox, workdir: str) -> None:
        graders = [each.grader for each in self.tests if each and each.grader.needs_pytest]
        if graders:
            command = list_plugins(dict.fromkeys(python for grader in graders for python in grader.pythons))
            listed = run_checked(sandbox, "listing pytest's plugins", f"{command}true", cwd=workdir)
            self.pytest_plugins[:] = plugins_in(listed)


@contextmanager
def packed(task: Task) -> Iterator[TaskFiles]:
    with ExitStack() as parcels:

        def tests_of(step: Step) -> Tests:
            grader = grader_for(task.during(step), step)
            return Tests(grader, parcels.enter_context(Parcel(step.tests, grader.support)))

        owns = (task.during(step).verifier.environment for step in task.steps)
        environments = [task.environment, *filter(None, owns)]
        groups = [*map(files_of_setup, environments), *(each.files for each in environments)]
        groups += [step.files for step in task.steps]
        yield TaskFiles(
            parcels={files: parcels.enter_context(Parcel(files)) for files in dict.fromkeys(groups)},
            verifier_setup=parcels.enter_context(Parcel(task.verifier.setup.files)),
            agent_files={
                root: parcels.enter_context(Parcel(files)) for root, files in _by_root(task.agent.files).items()
            },
            protected=parcels.enter_context(ProtectedPaths(task)),
            tests=[tests_of(step) if is_graded(task, step) else None for step in task.steps],
        )


def files_of_setup(environment: EnvironmentSettings) -> tuple[TaskFile, ...]:
    patches = [replace(environment.patch, name=ENVIRONMENT_PATCH)] if environment.patch else []
    return (*environment.setup.files, *patches)


def _by_root(files: tuple[TaskFile, ...]) -> dict[str, list[TaskFile]]:
    roots: dict[str, list[TaskFile]] = {}
    for file in files:
        root = next(root for root in ("/", "~/", "") if file.name.startswith(root))
        roots.setdefault(root, []).append(replace(file, name=file.name.removeprefix(root)))
    return roots
