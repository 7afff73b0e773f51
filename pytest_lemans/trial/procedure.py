"""One trial: set up a sandbox, let the agent work, seal the sandbox, grade, store."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.errors import ConfigError, LemansError, TransferError
from pytest_lemans.graders.verdict import Grade
from pytest_lemans.results.model import Outcome
from pytest_lemans.results.store import StoredTrial, TrialDirectory
from pytest_lemans.sandboxes.commands import CommandError
from pytest_lemans.trial.acting import Acting
from pytest_lemans.trial.agent_phase import run_agent
from pytest_lemans.trial.crossing import require_crossable
from pytest_lemans.trial.inheritance import inherit, stored_bytes
from pytest_lemans.trial.kit import Kit, packed
from pytest_lemans.trial.outcomes import TrialFailure, blame, outcome_of
from pytest_lemans.trial.provision import deliver_agent_files, provisioned
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.restart import Restart
from pytest_lemans.trial.score import Score
from pytest_lemans.trial.seal import Seal
from pytest_lemans.trial.stage import Stage, stages_of
from pytest_lemans.trial.variables import resolve
from pytest_lemans.trial.workdir import with_workdir
from pytest_lemans.trial.workspace import Workspace


def run_trial(request: TrialRequest, on_start: Callable[[TrialDirectory], None] | None = None) -> StoredTrial:
    """Every failure is stored as an outcome. Only an interrupt and a `ConfigError` are then raised again."""
    record = TrialRecord(request)
    # The result is stored before the sandbox is taken down, which can be slow and can be interrupted.
    with ExitStack() as resources:
        try:
            if on_start:
                on_start(record.directory)
            ending, verdict = _attempt(request, record, resources)
        except BaseException as error:
            record.finish(outcome_of(error))
            if isinstance(error, KeyboardInterrupt):
                raise
            if isinstance(error.__cause__, ConfigError):
                raise error.__cause__ from None
        else:
            record.finish(ending, verdict)
    return StoredTrial(record.directory, record.directory.load())


def _attempt(request: TrialRequest, record: TrialRecord, resources: ExitStack) -> tuple[Outcome, Grade]:
    restart = request.restart
    with record.phase("environment_setup", "environment_error"):
        agent = request.agent(request.task.agent, request.model)
        kit = resources.enter_context(packed(request.task))
        sandbox = resources.enter_context(provisioned(request, record, kit))
        request = with_workdir(request, sandbox)
        task, stages = request.task, stages_of(request.task)
        for step in task.steps:
            require_crossable(task.during(step))
        kit.protected.snapshot(sandbox)
        deliver_agent_files(sandbox, task, kit)
        workspace = Workspace(task, record, sandbox)
        if not restart or restart.needs_agent(task):
            agent.install(task, Acting(sandbox, resolve(task.environment.variables, request.run)))
        workspace.open()
        workspace.begin(stages[0], request, kit)
    if restart:
        inherit(restart, task, record)

    score = Score(task.scoring)
    for stage, exam in zip(stages, kit.exams, strict=True):
        during = replace(request, task=task.during(stage.step))
        if restart and restart.replays(stage):
            ending = _replay(restart, workspace, stage)
        else:
            ending = _work(during, record, agent, workspace, stage)
        if exam and not (restart and stage.number < restart.step):
            with record.phase(stage.grading_name("verifier"), "verifier_error"):
                verdict = Seal(during, record, kit).grade(sandbox, exam, stage)
            if task.scoring != "gates":
                record.grade_step(stage, verdict)
            stop = score.add(stage, verdict)
            if stop or stage.last:
                return ending, score.total(stop)
            if task.scoring == "gates" and during.task.verifier.isolation == "shared":
                with blame("environment_error"):
                    workspace.undo_grading()
        following = stages[stage.number]
        if stop := _begin(request, record, kit, workspace, following):
            score.add(following, Grade(0.0, 0.0))
            return ending, score.total(stop)
    raise AssertionError("a task's last step always has tests")


def _begin(request: TrialRequest, record: TrialRecord, kit: Kit, workspace: Workspace, stage: Stage) -> str | None:
    """Returns why a later step cannot begin. That may be the agent's doing, so it must not void the trial."""
    with blame("environment_error"):
        try:
            workspace.begin(stage, request, kit)
        except (CommandError, TransferError) as error:
            stop = f"step {stage.number} could not begin, so it counts as 0 and ends the trial: {error}"
            record.warn(" ".join(stop.split()))
            return stop
    return None


def _replay(restart: Restart, workspace: Workspace, stage: Stage) -> Outcome:
    with blame("environment_error"):
        if not restart.file(stage, "agent.patch").exists():
            raise LemansError(f"step {stage.number} is now reached, and was never run; use `lemans restart --reverify`")
        workspace.apply(stored_bytes(restart, stage, "agent.patch"))
        workspace.close(stage)
    return restart.outcome(stage)


def _work(request: TrialRequest, record: TrialRecord, agent: Agent, workspace: Workspace, stage: Stage) -> Outcome:
    history = None
    if request.restart and request.restart.recovers(stage):
        with blame("environment_error"):
            workspace.apply(stored_bytes(request.restart, stage, "agent.patch"))
            history = stored_bytes(request.restart, stage, "agent.result.json").decode(errors="replace")
    try:
        with record.phase(stage.agent_name("agent"), "agent_error"):
            try:
                ending = run_agent(request, record, agent, workspace, stage, history)
            except Exception:
                # What was paid for is kept even when it cannot be graded.
                with suppress(TrialFailure):
                    workspace.close(stage)
                raise
            workspace.close(stage)
    except BaseException as error:
        record.add_step(stage, outcome_of(error))
        raise
    record.add_step(stage, ending)
    return ending
