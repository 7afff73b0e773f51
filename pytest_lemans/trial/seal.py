"""Where a step is graded, and whose fault it is when grading breaks."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from pytest_lemans.errors import GradingError, LemansError, TransferError
from pytest_lemans.graders.verdict import Grade
from pytest_lemans.sandboxes.commands import CommandError
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.trial.crossing import exported, replace_workdir
from pytest_lemans.trial.grading import Grading, OutageError
from pytest_lemans.trial.kit import Exam, Kit
from pytest_lemans.trial.outcomes import DETAIL_LIMIT, blame
from pytest_lemans.trial.provision import provisioned
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.stage import Stage

# At the end of a line, where tar and Docker give the cause. Earlier on it may be a name that the agent chose.
_DISK_FULL = re.compile(r': no space left on device("\})?$', re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Seal:
    request: TrialRequest
    record: TrialRecord
    kit: Kit

    def grade(self, workspace: Sandbox, exam: Exam, stage: Stage) -> Grade:
        """Grade what the agent left in `workspace`. Work that breaks a sound grader scores 0."""
        grading = Grading(self.request.task, self.record, self.kit, exam, stage)
        try:
            if self.request.task.verifier.isolation == "fresh":
                return self._grade_in_a_new_sandbox(workspace, grading)
            return grading.of_the_work(workspace)
        except (GradingError, CommandError, TransferError) as breakage:
            if _is_outage(breakage):
                raise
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
                return grading.of_the_work(sandbox)

    def _require_a_sound_grader(self, grading: Grading, breakage: LemansError) -> None:
        with self._new_sandbox() as sandbox:
            try:
                grading.of_an_untouched(sandbox)
            except LemansError as error:
                same = str(error).partition("\n")[0] == str(breakage).partition("\n")[0]
                also = "It broke on an untouched sandbox too" + ("." if same else f": {error}")
                raise GradingError(f"{breakage}\n{also}") from error

    @contextmanager
    def _new_sandbox(self) -> Iterator[Sandbox]:
        with ExitStack() as stack:
            with blame("environment_error"):
                sandbox = stack.enter_context(provisioned(self.request, self.record, self.kit))
            yield sandbox


def _is_outage(error: LemansError) -> bool:
    """A full disk can take an untouched sandbox and still refuse a second copy of an honest workdir."""
    return isinstance(error, OutageError) or (
        isinstance(error, TransferError) and _DISK_FULL.search(str(error)) is not None
    )
