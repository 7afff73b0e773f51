"""How the agent's work reaches the grader."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import ClassVar, Protocol

from pytest_lemans.bench.task import EnvironmentSettings, Task
from pytest_lemans.trial.collecting import Collected, Warn
from pytest_lemans.trial.crossing import exported, replace_workdir
from pytest_lemans.trial.landing import land
from pytest_lemans.trial.outcomes import TrialFailure
from pytest_lemans.trial.ownership import hand_over, other_user_id
from pytest_lemans.trial.provision import Environment, Trial
from pytest_lemans.trial.workdir import holds_the_system


@dataclass(frozen=True)
class Work:
    """What an agent has left."""

    environment: Environment
    artifacts: Sequence[Collected]
    final: bool
    """Nobody comes back to the environment, so it may be stopped."""
    warn: Warn

    def release(self) -> None:
        if self.final:
            self.environment.stop()


class Handover(Protocol):
    in_place: ClassVar[bool] = False
    """Whether the grader runs in the agent's own sandbox."""

    def open(self, trial: Trial, work: Work) -> AbstractContextManager[Environment]:
        """The environment in which the grader finds the work."""


class InPlace(Handover):
    """`shared`: the grader gets everything."""

    in_place = True

    @contextmanager
    def open(self, trial: Trial, work: Work) -> Iterator[Environment]:
        yield work.environment


class Workdir(Handover):
    """`fresh`: a new sandbox gets the workdir, and nothing else."""

    @contextmanager
    def open(self, trial: Trial, work: Work) -> Iterator[Environment]:
        settings = work.environment.settings
        with exported(work.environment.main, settings) as workdir:
            work.release()
            with trial.start() as new:
                replace_workdir(new.main, settings.workdir, workdir, work.warn)
                hand_over(new.main, other_user_id(new.main, trial.task.verifier.user), settings.workdir)
                yield new


@dataclass(frozen=True)
class Artifacts(Handover):
    """A sandbox of the grader's own gets the artifacts that the task names."""

    settings: EnvironmentSettings

    @contextmanager
    def open(self, trial: Trial, work: Work) -> Iterator[Environment]:
        work.release()
        with trial.start(self.settings) as own:
            land(own.main, work.artifacts, trial.task.verifier, work.warn)
            yield own


def handover_of(task: Task) -> Handover:
    """`task` has a step's settings, and its sandbox's real workdir."""
    verifier, workdir = task.verifier, task.environment.workdir
    if verifier.isolation == "shared":
        return InPlace()
    if verifier.environment:
        return Artifacts(verifier.environment)
    if holds_the_system(workdir):
        raise TrialFailure(
            "environment_error",
            f"`fresh` isolation replaces the workdir, and {workdir} holds the system itself; "
            "give the task a workdir of its own, or grade it with `shared` isolation",
        )
    return Workdir()
