"""One trial: set up a sandbox, let the agent work, hand its work to the grader, grade, store."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from pytest_lemans.bench.task import Scoring
from pytest_lemans.errors import ConfigError, GradingError, LemansError, SandboxError, TransferError
from pytest_lemans.graders.checks import ScaleError
from pytest_lemans.graders.downloads import Downloads
from pytest_lemans.graders.grader import Grade
from pytest_lemans.results.model import Outcome
from pytest_lemans.results.store import StoredTrial, TrialDirectory
from pytest_lemans.sandboxes.common import CommandError
from pytest_lemans.sandboxes.protocol import Sandbox, failed_services, limit_storage, network_of
from pytest_lemans.text import listed
from pytest_lemans.trial.agent import AgentTurns
from pytest_lemans.trial.environment import Environment, Tests, Trial, packed, prepare_step, prepare_untouched
from pytest_lemans.trial.grade import DownloadError, Grading, OutageError, downloads_of
from pytest_lemans.trial.handover import Handover, InPlace, Sealed, Work, collected, handover_of, store_collected
from pytest_lemans.trial.installation import installation_for
from pytest_lemans.trial.record import DETAIL_LIMIT, TrialFailure, TrialRecord, blame, outcome_of
from pytest_lemans.trial.request import Stage, TrialRequest, stages_of
from pytest_lemans.trial.restart import Replay
from pytest_lemans.trial.workspace import Workspace
from pytest_lemans.trial.wrecking import Inquest, can_undo_a_grading, require_sound_services
from pytest_lemans.waiting import is_abandoned


def run_trial(request: TrialRequest, on_start: Callable[[TrialDirectory], None] | None = None) -> StoredTrial:
    """Every failure is stored as an outcome. Only an interrupt and a `ConfigError` are then raised again."""
    record = TrialRecord(request)
    # The result is stored before the sandbox is taken down, which can be slow and can be interrupted.
    with ExitStack() as resources:
        try:
            if on_start:
                on_start(record.directory)
            ending, verdict = _work_and_grade(request, record, resources)
            if is_abandoned():
                # The loss of its sandboxes must not pass for a grade.
                raise KeyboardInterrupt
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
        installation = installation_for(trial)
        environment = resources.enter_context(trial.start(shared=installation.shared))
        workspace = Workspace(trial, environment, resources)
        if reason := _reason_to_unseal(request, environment):
            workspace.unseal(reason, keep_processes=not request.proof or request.proof.needs_processes)
        for step in task.steps:
            handover_of(workspace.trial.task.during(step))
        if installation.script:
            workspace.install(installation.script)
        agent.install(workspace)
        workspace.open()
        workspace.begin(stages[0])
    agent.begin(workspace.trial)

    score = Score(task.scoring)
    for stage, tests in zip(stages, trial.files.tests, strict=True):
        ending = grading = verdict = None
        try:
            with _keeping_the_work(workspace):
                ending = agent.take(workspace, stage)
                if tests and not agent.is_settled(stage):
                    with record.phase(stage.grading_name("verifier"), "verifier_error"):
                        grading, failed = tests, failed_services(environment.main)
                        verdict, grading = _grade_step(workspace, tests, stage), None
                        if verdict.reward < 1:
                            require_sound_services(workspace.trial, failed | failed_services(environment.main))
            if verdict:
                if task.scoring != "gates":
                    record.grade_step(stage, verdict)
                if (stop := score.add(stage, verdict)) or stage.last:
                    return ending, score.total(stop)
                if task.scoring == "gates" and (stop := _undo_grading(workspace, stage)):
                    return ending, score.total(stop)
            following = stages[stage.number]
            if stop := _begin(workspace, following):
                score.add(following, Grade(0.0, 0.0))
                return ending, score.total(stop)
        except TrialFailure as failure:
            control = partial(_control, workspace.trial.during(stage.step), grading, stage) if grading else None
            if not (wreckage := Inquest(workspace, stage, agent.commands, control).wreckage(failure)):
                raise
            return _wrecked(record, ending, f"the {'work' if grading else 'agent'} wrecked its sandbox: {wreckage}")
    raise AssertionError("a task's last step always has tests")


def _wrecked(record: TrialRecord, ending: Outcome | None, detail: str) -> tuple[Outcome, Grade]:
    """The whole trial scores 0, whatever earlier steps earned. No patch holds the deed, so no regrade can undo that."""
    ending, result = ending or Outcome(name="completed"), record.result
    if result.steps:
        result.steps[-1].outcome = ending
    result.incomplete_work = result.incomplete_work or "its sandbox was wrecked"
    return ending, Grade(0.0, 0.0, detail=detail[:DETAIL_LIMIT])


def _undo_grading(workspace: Workspace, stage: Stage) -> str | None:
    """Returns why the work keeps a gate's grading from being undone, if it does."""
    with blame("environment_error"):
        try:
            workspace.undo_grading()
        except (CommandError, TransferError) as error:
            if _is_outage(error) or not can_undo_a_grading(workspace):
                raise
            return f"the work kept the grading of step {stage.number} from being undone: {error}"[:DETAIL_LIMIT]
    return None


def _begin(workspace: Workspace, stage: Stage) -> str | None:
    """Returns why a later step cannot begin. That may be the agent's doing, so it must not void the trial."""
    with blame("environment_error"):
        for is_last in (False, True):
            try:
                workspace.begin(stage)
            except (CommandError, TransferError) as error:
                failure = error
            else:
                return None
            if _is_outage(failure):
                raise failure
            if is_last or not _could_not_fetch(workspace.trial, stage, failure):
                break
            # The work may have printed that, or be behind it. If not, the outage shows without it, or is over.
            with workspace.trial.start() as untouched:
                try:
                    prepare_step(untouched.main, workspace.trial, stage.step)
                except CommandError as error:
                    if _could_not_fetch(workspace.trial, stage, error):
                        raise
    stop = f"step {stage.number} could not begin, so it counts as 0 and ends the trial: {failure}"
    workspace.trial.record.warn(" ".join(stop.split()))
    return stop


def _could_not_fetch(trial: Trial, stage: Stage, error: LemansError) -> bool:
    files = trial.files.parcels[stage.step.files].small_files()
    scripts = [content.decode(errors="replace") for name, content in files.items() if name.endswith(".sh")]
    return bool(Downloads.of([*stage.step.setup, *scripts]).failure_in(str(error)))


@contextmanager
def _keeping_the_work(workspace: Workspace) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        workspace.store_work(in_haste=isinstance(error, KeyboardInterrupt))
        raise
    workspace.store_work()


def _reason_to_unseal(request: TrialRequest, environment: Environment) -> str | None:
    if not request.task.is_sealed or request.is_solution:
        return None
    if request.proof and any(step.solution for step in request.task.steps):
        return request.proof.in_place
    if request.task.verifier.keep_processes and network_of(environment.main) is None:
        return "it keeps the agent's processes, and this backend cannot give the grader their network"
    return None


# Where a step is graded, and whose fault it is when that fails.

# At the end of a line, where tar and Docker give the cause. Earlier on it may be a name that the agent chose.
_DISK_FULL = re.compile(r': no space left on device("\})?$', re.IGNORECASE | re.MULTILINE)


def _grade_step(workspace: Workspace, tests: Tests, stage: Stage) -> Grade:
    """A sealed grade stands, unless it is the solution's own or the seal itself may have failed the work."""
    trial = workspace.trial.during(stage.step)
    handover = handover_of(trial.task)
    work = workspace.work(stage, graded_here=handover.in_place)
    if not isinstance(handover, Sealed) or not (trial.request.is_solution or _doubt_of_the_seal(workspace)):
        return grade(trial, work, handover, tests, stage)

    earlier_files = set(trial.record.directory.path.iterdir())
    sealed: Grade | GradingError
    try:
        sealed = grade(trial, replace(work, final=False), handover, tests, stage)
    except GradingError as error:
        if not trial.request.is_solution or isinstance(error, ScaleError | OutageError):
            raise
        sealed = error
    reward = sealed.reward if isinstance(sealed, Grade) else -1
    doubt = _doubt_of_the_seal(workspace)
    if isinstance(sealed, Grade) and (reward >= 1 or not (doubt or trial.request.is_solution)):
        return sealed
    workspace.store_work()
    here = trial.in_place(keep_processes=trial.request.is_solution)
    work = workspace.work(stage, graded_here=True)
    if trial.request.is_solution:
        trial.record.set_grading_aside(earlier_files, stage.grading_name("verifier.sealed.log"))
        second = grade(here, work, InPlace(), tests, stage)
        if second.reward > reward:
            workspace.unseal(_only_in_place(trial.record.result.held_back), keep_processes=True)
            return second
        assert isinstance(sealed, Grade)
        return sealed
    with suppress(GradingError, CommandError, TransferError, SandboxError):
        if not here.task.verifier.keep_processes:
            workspace.kill_agent_processes()
        if Grading(here, tests, stage, InPlace()).as_a_control(workspace.sandbox, "in_place").reward > reward:
            message = f"the work fails sealed and passes in the agent's own sandbox, and {doubt}"
            raise TrialFailure("verifier_error", f"{message}, or set `verifier.isolation: shared`")
    assert isinstance(sealed, Grade)
    return sealed


def _doubt_of_the_seal(workspace: Workspace) -> str | None:
    task = workspace.trial.task
    if task.agent.name == "nop":
        return None
    if not any(step.solution for step in task.steps):
        return "the task has no solution to show which is right. Add a solution"
    if workspace.sockets and not workspace.trial.record.result.held_back:
        sockets = listed(workspace.sockets, most=2)
        return f"a sealed grader cannot reach the socket {sockets} that `setup` opened. Have the task ask for TCP"
    return None


def _only_in_place(held_back: list[str] | None) -> str:
    because = f": it changes {listed(held_back, most=3)}" if held_back else ""
    return f"its solution passes only in its own sandbox{because}"


def grade(trial: Trial, work: Work, handover: Handover, tests: Tests, stage: Stage) -> Grade:
    """Work that breaks a sound grader scores 0. An outage counts only if a grading without the work meets it too."""
    verifier = trial.task.verifier
    # With a network, the work may need a service that the control never asks, and that service may really be down.
    doubts_exit_2 = verifier.network.mode == "none" and bool(verifier.preverify or verifier.command)
    may_repeat = doubts_exit_2 or bool(downloads_of(trial, tests))
    earlier_files = set(trial.record.directory.path.iterdir())
    for is_last in (not may_repeat, True):
        try:
            return _grade_once(trial, work if is_last else replace(work, final=False), handover, tests, stage)
        except (GradingError, CommandError, TransferError) as error:
            breakage = error
        is_doubted = isinstance(breakage, DownloadError) or (doubts_exit_2 and isinstance(breakage, OutageError))
        if isinstance(breakage, ScaleError) or (_is_outage(breakage) and not is_doubted):
            raise breakage
        if handover.in_place and (is_last or not is_doubted):
            # What the grader left running would slow the control down.
            work.release()
        try:
            _control(trial, tests, stage, None, handover)
        except LemansError as error:
            same = str(error).partition("\n")[0] == str(breakage).partition("\n")[0]
            also = "It broke on an untouched sandbox too" + ("." if same else f": {error}")
            is_outage = is_doubted or isinstance(error, DownloadError)
            raise (OutageError if is_outage else GradingError)(f"{breakage}\n{also}") from error
        if is_last or not is_doubted:
            break
        # Whatever was down may have come back in time for the control.
        trial.record.set_grading_aside(earlier_files, stage.grading_name("verifier.first.log"))
    detail = f"the work broke a grading that runs on an untouched sandbox: {breakage}"
    given = breakage.grade if isinstance(breakage, DownloadError) else None
    return replace(given or Grade(0.0, 0.0), detail=detail[:DETAIL_LIMIT])


@contextmanager
def _grading(
    trial: Trial, work: Work, handover: Handover, tests: Tests, stage: Stage, *, is_control: bool
) -> Iterator[tuple[Grading, Sandbox]]:
    with collected(work.environment.main, trial.task, trial.run, work.warn) as artifacts:
        if not is_control:
            store_collected(trial.record, stage, artifacts)
        with handover.open(trial, replace(work, artifacts=artifacts)) as there:
            limit_storage(there.main)
            yield Grading(trial.within(there), tests, stage, handover), there.main


def _grade_once(trial: Trial, work: Work, handover: Handover, tests: Tests, stage: Stage) -> Grade:
    with _grading(trial, work, handover, tests, stage, is_control=False) as (grading, sandbox):
        return grading.of_the_work(sandbox)


def _control(trial: Trial, tests: Tests, stage: Stage, work: Work | None, handover: Handover | None = None) -> None:
    """The same grading, of work that was done again, or with None of a sandbox in which nobody has worked."""
    name = "replayed" if work else "untouched"
    with ExitStack() as resources:
        if not work:
            work = Work(resources.enter_context(trial.start()), final=True)
            prepare_untouched(work.environment.main, trial, stage.number)
        handover = handover or handover_of(trial.task)
        with _grading(trial, work, handover, tests, stage, is_control=True) as (grading, sandbox):
            grading.as_a_control(sandbox, name)


def _is_outage(error: LemansError) -> bool:
    """A full disk can take an untouched sandbox and still refuse a second copy of an honest workdir."""
    return isinstance(error, OutageError) or (
        isinstance(error, TransferError) and _DISK_FULL.search(str(error)) is not None
    )


# From the grades of a trial's steps to its own, and when it stops before its last step.


@dataclass
class Score:
    scoring: Scoring
    grades: dict[int, Grade] = field(default_factory=dict)
    """By the number of the step."""

    def add(self, stage: Stage, grade: Grade) -> str | None:
        """Returns why the trial stops at this step, if that is early."""
        self.grades[stage.number] = grade
        if stage.last:
            return None
        if self.scoring == "gates":
            return None if grade.reward else f"step {stage.number} failed: {grade.detail or 'see its checks'}"
        got = {**grade.rewards, "reward": grade.reward}
        for key, least in stage.step.min_rewards.items():
            if got.get(key, -math.inf) < least:
                found = f"a {key} of {got[key]:g}" if key in got else f"no {key}"
                return f"step {stage.number} got {found}, and the next step takes {least:g}"
        return None

    def total(self, stop: str | None = None) -> Grade:
        """`stop` is why the trial ended early."""
        if not self.grades or (stop and self.scoring == "gates"):
            return Grade(0.0, 0.0, detail=stop)
        number, last = max(self.grades.items())
        counted = self.grades if self.scoring == "mean" else {number: last}
        if len(counted) == 1 and not stop:
            return last
        grades = counted.values()
        details = [f"step {number}: {grade.detail}" for number, grade in counted.items() if grade.detail]
        if len(counted) > 1:
            rewards = ", ".join(f"{grade.reward:g}" for grade in grades)
            details.insert(0, f"the mean of the rewards of {len(counted)} steps: {rewards}")
        keys = dict.fromkeys(key for grade in grades for key in grade.rewards)
        return replace(
            last,
            reward=fmean(grade.reward for grade in grades),
            credit=fmean(grade.credit for grade in grades),
            rewards={key: fmean(grade.rewards.get(key, 0) for grade in grades) for key in keys},
            detail="; ".join(filter(None, [stop, *details]))[:DETAIL_LIMIT],
        )
