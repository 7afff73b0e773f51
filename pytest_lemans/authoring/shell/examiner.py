"""Grades the user's sandbox as a trial would, and leaves it as it was."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from pytest_lemans.authoring.shell.loan import Loan
from pytest_lemans.authoring.shell.report import NO_GRADE, Report, describe
from pytest_lemans.authoring.shell.savepoint import Savepoints
from pytest_lemans.bench.task import Network, Task
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.graders.grader import grader_for, is_graded
from pytest_lemans.sandboxes.transfer import Parcel
from pytest_lemans.session.option_table import unprefixed
from pytest_lemans.text import printable
from pytest_lemans.trial.background import in_background, wait_awake
from pytest_lemans.trial.handover import handover_of
from pytest_lemans.trial.kit import Tests
from pytest_lemans.trial.outcomes import TrialFailure
from pytest_lemans.trial.provision import MAIN, Environment, Trial
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.seal import grade
from pytest_lemans.trial.stage import Stage, stages_of
from pytest_lemans.trial.workspace import Workspace

_INTERRUPTED = 130


class Examiner:
    def __init__(self, workspace: Workspace, reread: Callable[[], Task], network: Network) -> None:
        """`reread` gives the task as it is on disk now, so that its author can edit the tests between gradings."""
        self._request = workspace.trial.request
        self._files = workspace.trial.files
        self._settings = workspace.environment.settings
        self._sandbox = workspace.sandbox
        self._reread = reread
        task = self._request.task
        shared = any(task.during(step).verifier.isolation == "shared" for step in task.steps)
        self._savepoints = (
            Savepoints(task, self._sandbox, network, with_files=workspace.makes_patches) if shared else None
        )

    def grade(self, step: int, called_off: threading.Event) -> Report:
        """By the tests of `step`, or of the next step that has any."""
        try:
            task = replace(self._request.task, steps=self._reread().steps)
            stage = next((each for each in stages_of(task) if each.number >= step and is_graded(task, each.step)), None)
            if not stage or step < 1:
                raise ConfigError(f"{task.name} has {len(task.steps)} step(s), counted from 1")
            grader = grader_for(task, stage.step)
            with Parcel(stage.step.tests, grader.support) as tests:
                return self._grade(task.during(stage.step), Tests(grader, tests), stage, called_off)
        except (LemansError, TrialFailure) as error:
            return Report(f"grade: {printable(unprefixed(str(error)))}\n", NO_GRADE)

    def _grade(self, task: Task, tests: Tests, stage: Stage, called_off: threading.Event) -> Report:
        loan = Loan(self._request.backend, called_off)
        request = replace(self._request, task=task, backend=loan)
        record = TrialRecord(request)
        refused_before = self._sandbox.refused_hosts()
        trial, handover = Trial(request, record, self._files), handover_of(task)
        lent = Environment(self._settings, {MAIN: loan.of(self._sandbox)})
        savepoints = self._savepoints if handover.in_place else None
        if savepoints and not savepoints.with_files:
            record.warn("what the grader changed in your files stays: this workdir cannot be recorded")
        with savepoints.undoing() if savepoints else nullcontext() as end_processes:
            grading = in_background(lambda: grade(trial, lent, handover, tests, stage))
            while not grading.done():
                wait_awake(grading, 0.1)
                if called_off.is_set():
                    for sandbox in loan.started:
                        sandbox.stop()
                    if end_processes:
                        end_processes()
        if called_off.is_set():
            return Report("grade: interrupted\n", _INTERRUPTED)
        refused = [host for host in self._sandbox.refused_hosts() if host not in refused_before]
        refused += [host for sandbox in loan.started for host in sandbox.refused_hosts()]
        return describe(task, stage, record, grading.exception() or grading.result(), refused)
