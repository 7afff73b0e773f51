"""Tells a sandbox that the agent wrecked, which scores 0, from one that failed it, which voids the trial.

Nothing counts against an agent without a witness: a new sandbox of the task, which works all the while.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import LemansError, SandboxError, TransferError
from pytest_lemans.reports.actions import commands_run
from pytest_lemans.sandboxes.common import CommandError
from pytest_lemans.sandboxes.protocol import (
    DiskFull,
    FailedService,
    Sandbox,
    Wrecked,
    failed_services,
    fate_of,
    limit_storage,
)
from pytest_lemans.text import listed
from pytest_lemans.trial.commands import Processes
from pytest_lemans.trial.environment import Trial, needs_preparing, prepare_step
from pytest_lemans.trial.handover import Work
from pytest_lemans.trial.record import TrialFailure, blame
from pytest_lemans.trial.request import Stage, stages_of
from pytest_lemans.trial.sealed import changes_of
from pytest_lemans.trial.workspace import Trees, Workspace
from pytest_lemans.waiting import pause

_SANDBOX_FAILURES = ("agent_error", "environment_error", "verifier_error")
_REPLAYS = 2
"""Whoever killed the first sandbox may hit another by chance."""
_SERVICE_PATIENCE = 120
_LINGER = 0.5
"""Seconds for what the last command has set off."""


@dataclass(frozen=True)
class Command:
    """One that the agent ran."""

    text: str
    timeout: float
    env: Mapping[str, str] | None
    cwd: str | None
    user: str | None = None


def commands_in(trajectory: Mapping[str, Any], timeout: float, workdir: str) -> list[Command]:
    """Those of an agent that runs inside the sandbox, where the harness does not see them pass."""
    return [Command(text, timeout, None, workdir) for text in commands_run(trajectory)]


@dataclass(frozen=True)
class Inquest:
    """Into a trial that has failed since its agent began."""

    workspace: Workspace
    stage: Stage
    commands: Mapping[int, Sequence[Command]]
    """By the number of the step."""
    control: Callable[[Work | None], object] | None
    """Only if it failed in a grading: grades that work in the same way, or with None an untouched sandbox."""

    def wreckage(self, failure: TrialFailure) -> str | None:
        """What the agent did, or None where that is not shown."""
        cause, fate = failure.__cause__, fate_of(self.workspace.sandbox)
        if failure.outcome.name not in _SANDBOX_FAILURES or isinstance(cause, DiskFull) or fate is None:
            return None
        # A grader that gave no verdict in a sound sandbox has had its control.
        if self.control and not _is_death(failure):
            return None
        if not self.control and (fate.state == "failed" or (fate.state == "running" and not self._trouble())):
            return None
        if fate.state != "running":
            # It may hold the memory or the disk that the witness needs.
            self.workspace.environment.stop()
        with suppress(LemansError, TrialFailure), self._trial.start() as witness:
            self._try_out(witness.main, Processes.record(witness.main).kill_others)
            known = str(cause) if isinstance(cause, Wrecked) else fate.cause if fate.state == "wrecked" else None
            found = known or (fate.state == "running" and self._trouble()) or self._replayed(failure)
            if found and self.control:
                self.control(None)
            self._try_out(witness.main, Processes.record(witness.main).kill_others)
            return found or None
        return None

    @property
    def _trial(self) -> Trial:
        return self.workspace.trial.during(self.stage.step)

    def _try_out(self, sandbox: Sandbox, end_processes: Callable[[], None]) -> None:
        """What the harness needs of a sandbox after an agent's turn."""
        self._trial.acting(sandbox, self._trial.task.agent.user).exec(":", cwd="/")
        Processes.record(sandbox)
        end_processes()

    def _trouble(self) -> str | None:
        """Why the agent's sandbox is of no use though it runs."""
        try:
            self._try_out(self.workspace.sandbox, self.workspace.kill_agent_processes)
        except (SandboxError, CommandError) as error:
            if (fate := fate_of(self.workspace.sandbox)) and fate.state in ("running", "wrecked"):
                return f"it takes no more commands, while a new one does: {error}"
        return None

    def _replayed(self, failure: TrialFailure) -> str | None:
        """An outsider's SIGKILL looks like one that the agent brought about. Only the second comes back."""
        fate = fate_of(self.workspace.sandbox)
        ways: dict[str, Callable[[Sandbox, Stage], None]] = {}
        if self.control and self.workspace.makes_patches:
            ways["its patch is graded"] = self._apply_patch
        if any(self.commands.values()) and (self.control or (fate and fate.state == "killed")):
            ways["its commands are run again, with no network,"] = self._run_commands
        for words, redo in ways.items():
            if all(self._dies_of(redo) for _ in range(_REPLAYS)):
                return f"the same happens whenever {words} in a new one: {failure.outcome.detail}"
        return None

    def _dies_of(self, redo: Callable[[Sandbox, Stage], None]) -> bool:
        trial = self.workspace.trial
        with trial.start() as new, ExitStack() as resources:
            sandbox, baseline = new.main, None
            try:
                for stage in stages_of(trial.task)[: self.stage.number]:
                    if needs_preparing(stage.step):
                        with suppress(CommandError):
                            prepare_step(sandbox, trial, stage.step)
                    sandbox.switch_network(Network("none"))
                    if self.control and trial.task.is_sealed and not baseline:
                        baseline = resources.enter_context(changes_of(trial, new))
                    limit_storage(sandbox)
                    redo(sandbox, stage)
                time.sleep(_LINGER)
                sandbox.exec(":", cwd="/")
                if self.control:
                    self.control(Work(new, final=False, baseline=baseline))
            except (LemansError, TrialFailure) as error:
                return _is_death(error)
        return False

    def _run_commands(self, sandbox: Sandbox, stage: Stage) -> None:
        trial = self.workspace.trial.during(stage.step)
        as_agent = trial.acting(sandbox, trial.task.agent.user)
        for each in self.commands.get(stage.number, ()):
            as_agent.exec(each.text, timeout=each.timeout, env=each.env, cwd=each.cwd, user=each.user)

    def _apply_patch(self, sandbox: Sandbox, stage: Stage) -> None:
        with suppress(FileNotFoundError):
            patch = (self._trial.record.directory.path / stage.agent_name("agent.patch")).read_bytes()
            Trees(sandbox, self._trial.task.environment.workdir).apply(patch)


def _is_death(error: BaseException) -> bool:
    cause = error.__cause__ if isinstance(error, TrialFailure) else error
    return isinstance(cause, SandboxError) and not isinstance(cause, TransferError | DiskFull)


def require_sound_services(trial: Trial, failed: Mapping[str, FailedService]) -> None:
    """For work that has lost points. A service without a health check may fail only after it seemed to be up."""
    if not failed:
        return
    for service in failed.values():
        if service.lifetime is None:
            raise TrialFailure("environment_error", f"A service was ended from outside. {service.cause}")
    patience = min(2 * max(each.lifetime or 0 for each in failed.values()) + 2, _SERVICE_PATIENCE)
    with blame("environment_error"), trial.start() as witness:
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            for name in failed.keys() & failed_services(witness.main).keys():
                raise SandboxError(f"A service fails by itself, also where nobody works. {failed[name].cause}")
            with trial.request.place.idle():
                pause(_LINGER)
    trial.record.warn(f"the service {listed(sorted(failed))} failed during the work, and does not in a new sandbox")


def can_undo_a_grading(workspace: Workspace) -> bool:
    """Whether a sandbox in which nobody has worked can be put back, as it must be after a gate."""
    with suppress(LemansError, TrialFailure), workspace.trial.start() as untouched:
        trees = Trees(untouched.main, untouched.settings.workdir)
        trees.reset(trees.record())
        return workspace.makes_patches
    return False
