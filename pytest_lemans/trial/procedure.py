"""One trial: set up a sandbox, let the agent work, seal the sandbox, grade, store."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.graders.verdict import Grade
from pytest_lemans.results.model import Outcome
from pytest_lemans.results.store import StoredTrial, TrialDirectory
from pytest_lemans.trial.agent_phase import run_agent
from pytest_lemans.trial.grading import grade
from pytest_lemans.trial.kit import packed
from pytest_lemans.trial.outcomes import TrialFailure, blame, outcome_of
from pytest_lemans.trial.processes import SetupProcesses
from pytest_lemans.trial.provision import provisioned
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.restore import ProtectedPaths
from pytest_lemans.trial.trees import Trees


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
    task = request.task
    with record.phase("environment_setup", "environment_error"):
        agent = request.agent(task.agent, request.model)
        kit = resources.enter_context(packed(task))
        sandbox = resources.enter_context(provisioned(request, record, kit))
        protected = resources.enter_context(ProtectedPaths(task))
        protected.snapshot(sandbox)
        trees = Trees(sandbox, task.environment.workdir)
        baseline = None
        with _only_the_patch_is_lost(record):
            baseline = trees.record()
        agent.install(task, sandbox)
        services = SetupProcesses.record(sandbox)
        sandbox.switch_network(task.agent.network)

    def seal() -> None:
        if not task.verifier.keep_processes:
            with blame("verifier_error"):
                services.kill_others()
        if baseline:
            with _only_the_patch_is_lost(record):
                record.directory.write("agent.patch", trees.patch(baseline, trees.record(baseline)))

    with record.phase("agent", "agent_error"):
        try:
            ending = run_agent(request, record, agent, sandbox, task.steps[0])
        except Exception:
            with suppress(TrialFailure):
                seal()
            raise
        seal()

    with record.phase("verifier", "verifier_error"):
        exam = kit.exams[0]
        assert exam
        return ending, grade(task, record, sandbox, kit, exam, protected)


@contextmanager
def _only_the_patch_is_lost(record: TrialRecord) -> Iterator[None]:
    try:
        yield
    except LemansError as error:
        record.warn(f"agent.patch is missing: {' '.join(str(error).split())}")
