"""One step's place in its trial, and the names that its phases and files get there."""

import posixpath
from dataclasses import dataclass

from pytest_lemans.bench.task import Step, Task
from pytest_lemans.results.model import Result


@dataclass(frozen=True)
class Stage:
    number: int
    step: Step
    multistep: bool
    last: bool

    @property
    def artifacts_folder(self) -> str:
        return f"artifacts/step-{self.number}" if self.multistep else "artifacts"

    def agent_name(self, name: str) -> str:
        return indexed(name, self.number) if self.multistep else name

    def grading_name(self, name: str) -> str:
        """The last grading is the trial's own, so it has no number."""
        return name if self.last else indexed(name, self.number)


def stages_of(task: Task) -> list[Stage]:
    return [Stage(number, step, task.multistep, number == len(task.steps)) for number, step in enumerate(task.steps, 1)]


def last_grading_name(result: Result, name: str) -> str:
    """What a file of the trial's latest grading is called: it has a number if the trial stopped at a gate."""
    gradings = [phase.name for phase in result.phases if phase.name.startswith("verifier")]
    number = gradings[-1].partition(".")[2] if gradings else ""
    return indexed(name, int(number)) if number.isdecimal() else name


def indexed(name: str, number: int) -> str:
    """`checks.json` becomes `checks.2.json`, and `agent` becomes `agent.2`."""
    stem, extension = posixpath.splitext(name)
    return f"{stem}.{number}{extension}"
