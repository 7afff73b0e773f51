"""One trial: set up a sandbox, let the agent work, hand its work to the grader, grade, store."""

from collections.abc import Callable
from contextlib import ExitStack

from pytest_lemans.errors import ConfigError, TransferError
from pytest_lemans.graders.grader import Grade
from pytest_lemans.results.model import Outcome
from pytest_lemans.results.store import StoredTrial, TrialDirectory
from pytest_lemans.sandboxes.common import CommandError
from pytest_lemans.trial.agent import AgentTurns
from pytest_lemans.trial.environment import Trial, packed
from pytest_lemans.trial.grade import Score, grade
from pytest_lemans.trial.handover import handover_of
from pytest_lemans.trial.record import TrialRecord, blame, outcome_of
from pytest_lemans.trial.request import Stage, TrialRequest, stages_of
from pytest_lemans.trial.restart import Replay
from pytest_lemans.trial.workspace import Workspace


def run_trial(request: TrialRequest, on_start: Callable[[TrialDirectory], None] | None = None) -> StoredTrial:
    """Every failure is stored as an outcome. Only an interrupt and a `ConfigError` are then raised again."""
    record = TrialRecord(request)
    # The result is stored before the sandbox is taken down, which can be slow and can be interrupted.
    with ExitStack() as resources:
        try:
            if on_start:
                on_start(record.directory)
            ending, verdict = _work_and_grade(request, record, resources)
        except BaseException as error:
            record.finish(outcome_of(error))
            if isinstance(error, KeyboardInterrupt):
                raise
            if isinstance(error.__cause__, ConfigError):
                raise error.__cause__ from None
        else:
            record.finish(ending, verdict)
    return StoredTrial(record.directory, record.directory.load())


def _work_and_grade(request: TrialRequest, record: TrialRecord, resources: ExitStack) -> tuple[Outcome, Grade]:
    task, stages = request.task, stages_of(request.task)
    with record.phase("environment_setup", "environment_error"):
        agent = Replay(request, request.restart) if request.restart else AgentTurns(request)
        trial = Trial(request, record, resources.enter_context(packed(task)))
        environment = resources.enter_context(trial.start())
        trial = trial.within(environment)
        handovers = [handover_of(trial.task.during(step)) for step in task.steps]
        workspace = Workspace(trial, environment)
        agent.install(workspace)
        workspace.open()
        workspace.begin(stages[0])
    agent.begin(trial)

    score = Score(task.scoring)
    for stage, tests, handover in zip(stages, trial.files.tests, handovers, strict=True):
        ending = agent.take(workspace, stage)
        if tests and not agent.is_settled(stage):
            with record.phase(stage.grading_name("verifier"), "verifier_error"):
                verdict = grade(trial.during(stage.step), environment, handover, tests, stage)
            if task.scoring != "gates":
                record.grade_step(stage, verdict)
            if (stop := score.add(stage, verdict)) or stage.last:
                return ending, score.total(stop)
            if task.scoring == "gates" and handover.in_place:
                with blame("environment_error"):
                    workspace.undo_grading()
        following = stages[stage.number]
        if stop := _begin(workspace, following):
            score.add(following, Grade(0.0, 0.0))
            return ending, score.total(stop)
    raise AssertionError("a task's last step always has tests")


def _begin(workspace: Workspace, stage: Stage) -> str | None:
    """Returns why a later step cannot begin. That may be the agent's doing, so it must not void the trial."""
    with blame("environment_error"):
        try:
            workspace.begin(stage)
        except (CommandError, TransferError) as error:
            stop = f"step {stage.number} could not begin, so it counts as 0 and ends the trial: {error}"
            workspace.trial.record.warn(" ".join(stop.split()))
            return stop
    return None
