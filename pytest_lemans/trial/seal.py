"""Where a step is graded, and whose fault it is when grading breaks."""

import re
from contextlib import suppress

from pytest_lemans.errors import GradingError, LemansError, TransferError
from pytest_lemans.graders.rewards import ScaleError
from pytest_lemans.graders.verdict import Grade
from pytest_lemans.sandboxes.commands import CommandError
from pytest_lemans.trial.collecting import collected, store_collected
from pytest_lemans.trial.grading import Grading, OutageError
from pytest_lemans.trial.handover import Handover, Work
from pytest_lemans.trial.kit import Tests
from pytest_lemans.trial.outcomes import DETAIL_LIMIT
from pytest_lemans.trial.provision import Environment, Trial, needs_preparing, prepare_step
from pytest_lemans.trial.stage import Stage

# At the end of a line, where tar and Docker give the cause. Earlier on it may be a name that the agent chose.
_DISK_FULL = re.compile(r': no space left on device("\})?$', re.IGNORECASE | re.MULTILINE)


def grade(trial: Trial, environment: Environment, handover: Handover, tests: Tests, stage: Stage) -> Grade:
    """Grade what the agent left in `environment`. Work that breaks a sound grader scores 0."""
    try:
        with collected(environment.main, trial.task, trial.run, trial.record.warn) as artifacts:
            store_collected(trial.record, stage, artifacts)
            with handover.open(trial, Work(environment, artifacts, stage.last, trial.record.warn)) as there:
                return Grading(trial.within(there), tests, stage, handover).of_the_work(there.main)
    except (GradingError, CommandError, TransferError) as breakage:
        if isinstance(breakage, ScaleError) or _is_outage(breakage):
            raise
        # Without gates, the agent may go on after a step that scored 0.
        if stage.last or trial.task.scoring == "gates":
            environment.stop()
        try:
            _grade_untouched(trial, handover, tests, stage)
        except LemansError as error:
            same = str(error).partition("\n")[0] == str(breakage).partition("\n")[0]
            also = "It broke on an untouched sandbox too" + ("." if same else f": {error}")
            raise GradingError(f"{breakage}\n{also}") from error
        detail = f"the work broke a grading that runs on an untouched sandbox: {breakage}"
        return Grade(0.0, 0.0, detail=detail[:DETAIL_LIMIT])


def _grade_untouched(trial: Trial, handover: Handover, tests: Tests, stage: Stage) -> None:
    """The control: the same grading, of a sandbox in which nobody has worked."""
    with trial.start() as untouched:
        for step in filter(needs_preparing, trial.task.steps[: stage.number]):
            # The grader may need a step's files, while its setup may need work that nobody did here.
            with suppress(CommandError):
                prepare_step(untouched.main, trial, step)
        # It may also need what a collector writes, and artifacts that the task begins with.
        with (
            collected(untouched.main, trial.task, trial.run, _ignore) as artifacts,
            handover.open(trial, Work(untouched, artifacts, True, _ignore)) as there,
        ):
            Grading(trial.within(there), tests, stage, handover).of_an_untouched(there.main)


def _ignore(warning: str) -> None:
    pass


def _is_outage(error: LemansError) -> bool:
    """A full disk can take an untouched sandbox and still refuse a second copy of an honest workdir."""
    return isinstance(error, OutageError) or (
        isinstance(error, TransferError) and _DISK_FULL.search(str(error)) is not None
    )
