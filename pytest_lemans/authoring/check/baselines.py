"""The two trials that every task must get right: its own solution scores 1, and doing nothing scores 0."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pytest_lemans.agents.oracle import OracleAgent
from pytest_lemans.authoring.check.explaining import failure, invalid, located
from pytest_lemans.authoring.check.flakiness import flakiness
from pytest_lemans.authoring.check.inquiry import Answer, Inquiry
from pytest_lemans.authoring.findings import Finding
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import ConfigError, UnsupportedError
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.session.grid import CellSpec
from pytest_lemans.trial.evidence import grading_lines

_Judge = Callable[[Task, Sequence[StoredTrial]], Answer]


def worked_by(agent: str, task: Task) -> Task:
    """The sandbox stays as the bench's agent would find it. What only that agent understands is dropped."""
    settings = replace(task.agent, name=agent, options={}, expose_credentials=False)
    return replace(task, agent=settings, variants={}, variant=None)


def oracle_inquiry(task: Task, repeat: int) -> Inquiry:
    task = worked_by("oracle", task)
    try:
        OracleAgent(task.agent, None).check(task)
    except UnsupportedError as error:
        skipped = Answer("no solution", [Finding(task.name, "no-solution", "warning", str(error))])
        return Inquiry(task.name, "oracle", [], lambda trials: skipped)
    except ConfigError as error:
        cause, _, fix = str(error).removeprefix(f"{task.directory}: ").partition(". ")
        missing = Answer("no solution", [Finding(task.name, "no-solution", "fault", cause, fix)])
        return Inquiry(task.name, "oracle", [], lambda trials: missing)
    return Inquiry(task.name, "oracle", _cells(task, repeat), partial(_answer, task, "the solution", _of_the_oracle))


def nop_inquiry(task: Task, repeat: int) -> Inquiry:
    task = worked_by("nop", task)
    return Inquiry(task.name, "nop", _cells(task, repeat), partial(_answer, task, "doing nothing", _of_nop))


def _cells(task: Task, repeat: int) -> list[CellSpec]:
    return [CellSpec(task, None, attempt, task.agent.name) for attempt in range(1, repeat + 1)]


def _answer(task: Task, subject: str, judge: _Judge, trials: Sequence[StoredTrial]) -> Answer:
    """Of the trials that fail in one way, one is shown."""
    scored = [trial for trial in trials if trial.result.scored]
    parts = []
    if ungraded := [trial for trial in trials if not trial.result.scored]:
        finding = invalid(task, ungraded[0], subject + _share(ungraded, trials, ", in {},"))
        parts.append(Answer("invalid", [finding], [ungraded[0].directory.path]))
    if scored:
        parts += filter(None, [flakiness(task.name, subject, scored), judge(task, scored)])
    findings = [finding for part in parts for finding in part.findings]
    return Answer(parts[0].shown, findings, [path for part in parts for path in part.evidence])


def _of_the_oracle(task: Task, trials: Sequence[StoredTrial]) -> Answer:
    unsolved = [trial for trial in trials if not trial.result.solved]
    trial = (unsolved or trials)[0]
    result = trial.result
    shown = f"{result.reward:g} (credit {result.reward if result.credit is None else result.credit:g})"
    if not unsolved:
        return Answer(shown)
    message = f"the task's own solution scores {result.reward:g}{_share(unsolved, trials, ' in {}')}, and must score 1"
    finding = Finding(task.name, "broken-solution", "fault", message, "Mend the solution, or the checks that fail it.")
    return Answer(shown, [failure(task, trial, finding)], [trial.directory.path])


def _of_nop(task: Task, trials: Sequence[StoredTrial]) -> Answer:
    rewarded = [trial for trial in trials if trial.result.reward]
    trial = (rewarded or trials)[0]
    shown = f"{trial.result.reward:g}"
    gradings = [phase.name for phase in trial.result.phases if phase.name.startswith("verifier")]
    if rewarded:
        message = f"doing nothing scores {shown}{_share(rewarded, trials, ' in {}')}, and must score 0"
        fix = "Add a required check that the starting state fails."
        finding = Finding(task.name, "unearned-reward", "fault", "\n".join([message, *grading_lines(trial)]), fix)
    elif len(gradings) > 1 and task.scoring == "gates":
        steps = " and ".join(f"step {name.partition('.')[2]}" for name in gradings[:-1])
        fix = "Give each graded step a check that fails without that step's work."
        finding = Finding(task.name, "unearned-step", "warning", f"doing nothing passes {steps}", fix)
    else:
        return Answer(shown)
    return Answer(shown, [located(finding, trial)], [trial.directory.path])


def _share(some: Sequence[StoredTrial], trials: Sequence[StoredTrial], wording: str) -> str:
    return wording.format(f"{len(some)} of {len(trials)} trials") if len(trials) > 1 else ""
