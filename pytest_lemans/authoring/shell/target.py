"""What a name on the command line stands for: a task, and the work to apply to its starting state."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from pytest_lemans.agents.oracle import OracleAgent
from pytest_lemans.bench.task import Bench, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.store import RESULT, Store, StoredTrial, Unreadable
from pytest_lemans.text import one_line
from pytest_lemans.trial.restart import task_as_it_was_run
from pytest_lemans.trial.stage import Stage, stages_of

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Target:
    task: Task
    step: int
    """The step that the user is in."""
    applied: tuple[Stage, ...]
    """The steps whose work is done: by the patches of `trial`, or else by the solution."""
    trial: StoredTrial | None = None

    def patch(self, stage: Stage) -> Path:
        assert self.trial
        return self.trial.directory.path / stage.agent_name("agent.patch")


def find(name: str, bench: Bench, runs: Path) -> Task | StoredTrial:
    """A task's name wins over the ids that start with it."""
    path = Path(name).expanduser()
    for task in bench.tasks:
        if task.name == name or (name and path.resolve() == task.directory.resolve()):
            return task
    if (path / RESULT).is_file():
        return _readable(next(Store(path.absolute()).scan()))
    stored = {_directory(found).name: found for found in Store(runs.absolute()).scan()}
    matches = [name] if name in stored else [trial for trial in stored if name and trial.startswith(name)]
    if len(matches) == 1:
        return _readable(stored[matches[0]])
    tasks = [task.name for task in bench.tasks]
    if matches:
        meant = "".join(f", or the task {task}" for task in tasks if task.startswith(name))
        raise ConfigError(f"{name!r} starts {len(matches)} trial ids; name one of {_some(matches)}{meant}")
    nearest = get_close_matches(path.name, [*tasks, *stored], n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"The tasks are: {_some(tasks) or 'none'}."
    raise ConfigError(f"{name!r} is neither a task of {bench.directory} nor a trial in {runs}. {advice}")


def task_target(task: Task, *, solved: bool, step: int | None) -> Target:
    step = _checked(task, step) or (len(task.steps) if solved else 1)
    applied = tuple(stages_of(task)[: step - (not solved)])
    if applied:
        OracleAgent(task.agent, None).check(task)
    return Target(task, step, applied)


def trial_target(
    trial: StoredTrial, bench: Bench, *, step: int | None, backend: str | None, keep_isolation: bool
) -> Target:
    result = trial.result
    task = task_as_it_was_run(bench, result, backend=backend)
    if keep_isolation and result.isolation:
        verifier = replace(task.verifier, isolation="fresh" if result.isolation == "fresh" else "shared")
        task = replace(task, verifier=verifier)
    stages = stages_of(task)
    if result.total_steps not in (None, len(stages)):
        raise ConfigError(f"{result.trial} had {result.total_steps} step(s), and its task now has {len(stages)}")
    whole = Target(task, len(stages), tuple(stages), trial)
    stored = [stage.number for stage in stages if whole.patch(stage).is_file()]
    step = _checked(task, step) or max(stored, default=1)
    for stage in stages[:step]:
        if stage.number not in stored:
            instead = f"--step {stage.number - 1}" if stage.number > 1 else f"`lemans shell {task.name}`"
            raise ConfigError(f"{whole.patch(stage)} is missing, so there is no work to apply. Use {instead}.")
    return Target(task, step, tuple(stages[:step]), trial)


def _checked(task: Task, step: int | None) -> int | None:
    if step is not None and not 1 <= step <= len(task.steps):
        raise ConfigError(f"--step {step}: {task.name} has {len(task.steps)} step(s), counted from 1")
    return step


def _directory(found: StoredTrial | Unreadable) -> Path:
    if isinstance(found, StoredTrial):
        return found.directory.path
    return found.path.parent if found.path.name == RESULT else found.path


def _readable(found: StoredTrial | Unreadable) -> StoredTrial:
    if isinstance(found, Unreadable):
        raise ConfigError(f"{found.path} is unreadable: {found.reason}")
    return found


def _some(names: list[str]) -> str:
    return ", ".join(map(one_line, names[:_NAMES_SHOWN])) + (", …" if len(names) > _NAMES_SHOWN else "")
