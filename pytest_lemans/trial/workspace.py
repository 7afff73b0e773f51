"""The agent's sandbox between its turns: closing it after a step, and opening it for the next."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_lemans.bench.task import Task
from pytest_lemans.errors import LemansError
from pytest_lemans.graders.grader import TESTS
from pytest_lemans.sandboxes.commands import CommandError, remove_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.trial.outcomes import blame
from pytest_lemans.trial.processes import Processes
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.shell import STAGING
from pytest_lemans.trial.stage import Stage
from pytest_lemans.trial.trees import Trees


class Workspace:
    def __init__(self, task: Task, record: TrialRecord, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._task = task
        self._record = record
        self._trees = Trees(sandbox, task.environment.workdir)
        self._spared: Processes
        self._baseline: str | None = None
        with self._losing_only("agent.patch"):
            self._baseline = self._trees.record()
        self._savepoint: str | None = self._baseline

    def open(self) -> None:
        """Hand it to the agent. What runs now belongs to the task, and is never killed."""
        self._spared = Processes.record(self.sandbox)
        self.sandbox.switch_network(self._task.agent.network)

    def apply(self, patch: bytes) -> None:
        """Redo work that an earlier trial stored."""
        self._trees.apply(patch)

    def kill_agent_processes(self) -> None:
        self._spared.kill_others()

    def close(self, stage: Stage) -> None:
        """End the agent's processes and store its work as a patch."""
        with blame("verifier_error"):
            if not self._task.verifier.keep_processes:
                self._spared.kill_others()
            elif not stage.last:
                self._spared = Processes.record(self.sandbox)
        before, self._savepoint = self._savepoint, None
        name = stage.agent_name("agent.patch")
        with self._losing_only(name):
            self._savepoint = self._trees.record(before or "", final=stage.last)
            if left_out := self._trees.left_out:
                self._record.warn(f"{name} leaves out {len(left_out)} path(s): {', '.join(left_out)}")
            if before:
                self._record.directory.write(name, self._trees.patch(before, self._savepoint))
        if stage.multistep and stage.last and self._baseline and self._savepoint:
            with self._losing_only("agent.patch"):
                self._record.directory.write("agent.patch", self._trees.patch(self._baseline, self._savepoint))
        if self._task.agent.network.mode != "none":
            # A backend learns that its proxy has died at a switch. An agent that was cut off must not score.
            with blame("environment_error"):
                self.sandbox.switch_network(self._task.agent.network)

    def undo_grading(self) -> None:
        """Take away all that a step's grading left, before the agent returns."""
        self._spared.kill_others()
        if not self._savepoint:
            raise CommandError("the workdir could not be recorded before grading, so it cannot be put back")
        self._trees.reset(self._savepoint)
        wipe = remove_directories(TESTS, self._task.verifier.logs_dir, STAGING)
        run_checked(self.sandbox, f"removing {TESTS} and $LOGS", wipe)
        self.sandbox.switch_network(self._task.agent.network)

    @contextmanager
    def _losing_only(self, patch: str) -> Iterator[None]:
        try:
            yield
        except LemansError as error:
            self._record.warn(f"{patch} is missing: {' '.join(str(error).split())}")
