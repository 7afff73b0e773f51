"""Where a step is graded, and whose fault it is when grading breaks."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from pytest_lemans.bench.task import EnvironmentSettings
from pytest_lemans.errors import GradingError, LemansError, TransferError
from pytest_lemans.graders.rewards import ScaleError
from pytest_lemans.graders.verdict import Grade
from pytest_lemans.sandboxes.commands import CommandError
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.trial.collecting import Collected, Warn, collected, has_own_sandbox, store_collected
from pytest_lemans.trial.crossing import exported, replace_workdir, require_crossable
from pytest_lemans.trial.grading import Grading, OutageError
from pytest_lemans.trial.kit import Exam, Kit
from pytest_lemans.trial.landing import land
from pytest_lemans.trial.outcomes import DETAIL_LIMIT, blame
from pytest_lemans.trial.ownership import hand_over, other_user_id
from pytest_lemans.trial.provision import needs_preparing, prepare_step, provisioned
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.stage import Stage
from pytest_lemans.trial.workdir import workdir_of

# At the end of a line, where tar and Docker give the cause. Earlier on it may be a name that the agent chose.
_DISK_FULL = re.compile(r': no space left on device("\})?$', re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Seal:
    request: TrialRequest
    record: TrialRecord
    kit: Kit

    def grade(self, workspace: Sandbox, exam: Exam, stage: Stage) -> Grade:
        """Grade what the agent left in `workspace`. Work that breaks a sound grader scores 0."""
        task = self.request.task
        require_crossable(task)
        grading = Grading(task, self.record, self.kit, exam, stage, self.request.run)
        try:
            with collected(workspace, task, self.request.run, self.record.warn) as artifacts:
                store_collected(self.record, stage, artifacts)
                if has_own_sandbox(task):
                    if stage.last:
                        workspace.stop()
                    with self._graders_own(grading, artifacts, self.record.warn) as (sandbox, there):
                        return there.of_the_work(sandbox)
            if task.verifier.isolation == "fresh":
                return self._grade_in_a_new_sandbox(workspace, grading)
            return grading.of_the_work(workspace)
        except (GradingError, CommandError, TransferError) as breakage:
            if isinstance(breakage, ScaleError) or _is_outage(breakage):
                raise
            # Without gates, the agent may go on after a step that scored 0.
            if stage.last or task.scoring == "gates":
                workspace.stop()
            self._require_a_sound_grader(grading, breakage)
            detail = f"the work broke a grading that runs on an untouched sandbox: {breakage}"
            return Grade(0.0, 0.0, detail=detail[:DETAIL_LIMIT])

    def _grade_in_a_new_sandbox(self, workspace: Sandbox, grading: Grading) -> Grade:
        environment = self.request.task.environment
        with exported(workspace, environment) as workdir:
            if grading.stage.last:
                workspace.stop()
            with self._new_sandbox() as sandbox:
                replace_workdir(sandbox, environment.workdir, workdir, self.record.warn)
                hand_over(sandbox, other_user_id(sandbox, grading.task.verifier.user), environment.workdir)
                return grading.of_the_work(sandbox)

    @contextmanager
    def _graders_own(
        self, grading: Grading, artifacts: Sequence[Collected], warn: Warn
    ) -> Iterator[tuple[Sandbox, Grading]]:
        """A sandbox of the verifier's environment that holds `artifacts`, and the grading as it runs there."""
        environment = grading.task.verifier.environment
        assert environment
        with self._new_sandbox(environment) as sandbox:
            with blame("environment_error"):
                environment = replace(environment, workdir=workdir_of(sandbox, environment))
            land(sandbox, artifacts, grading.task.verifier, warn)
            yield sandbox, replace(grading, task=replace(grading.task, environment=environment))

    def _require_a_sound_grader(self, grading: Grading, breakage: LemansError) -> None:
        with self._new_sandbox() as sandbox:
            try:
                self._grade_untouched(sandbox, grading)
            except LemansError as error:
                same = str(error).partition("\n")[0] == str(breakage).partition("\n")[0]
                also = "It broke on an untouched sandbox too" + ("." if same else f": {error}")
                raise GradingError(f"{breakage}\n{also}") from error

    def _grade_untouched(self, untouched: Sandbox, grading: Grading) -> None:
        for step in filter(needs_preparing, grading.task.steps[: grading.stage.number]):
            # The grader may need a step's files, while its setup may need work that nobody did here.
            with suppress(CommandError):
                prepare_step(untouched, self.request, self.kit, step)
        # It may also need what a collector writes, and artifacts that the task begins with.
        with collected(untouched, grading.task, self.request.run, _ignore) as artifacts:
            if not has_own_sandbox(grading.task):
                grading.of_an_untouched(untouched)
                return
            untouched.stop()
            with self._graders_own(grading, artifacts, _ignore) as (sandbox, there):
                there.of_an_untouched(sandbox)

    @contextmanager
    def _new_sandbox(self, environment: EnvironmentSettings | None = None) -> Iterator[Sandbox]:
        with ExitStack() as stack:
            with blame("environment_error"):
                sandbox = stack.enter_context(provisioned(self.request, self.record, self.kit, environment))
            yield sandbox


def _ignore(warning: str) -> None:
    pass


def _is_outage(error: LemansError) -> bool:
    """A full disk can take an untouched sandbox and still refuse a second copy of an honest workdir."""
    return isinstance(error, OutageError) or (
        isinstance(error, TransferError) and _DISK_FULL.search(str(error)) is not None
    )
