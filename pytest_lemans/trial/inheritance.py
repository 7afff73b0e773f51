"""A restart is an agent that replays what a stored trial did."""

import os
import posixpath
from datetime import UTC, datetime, timedelta

from pytest_lemans.bench.task import Task
from pytest_lemans.errors import LemansError
from pytest_lemans.results.ledger import Spend, append_spend
from pytest_lemans.results.model import Outcome, Phase, RestartSource, StepResult
from pytest_lemans.trial.agent_phase import AgentTurns
from pytest_lemans.trial.outcomes import blame
from pytest_lemans.trial.provision import Trial
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.request import TrialRequest
from pytest_lemans.trial.restart import Restart
from pytest_lemans.trial.stage import Stage, stages_of
from pytest_lemans.trial.workspace import Workspace

_AGENT_FILES = ("trajectory.json", "agent.result.json", "agent.history.jsonl")


class Replay(AgentTurns):
    """A restart's agent. It applies the stored patches, and lets the real one work from where those end."""

    def __init__(self, request: TrialRequest, restart: Restart) -> None:
        super().__init__(request)
        self._restart = restart

    def install(self, workspace: Workspace) -> None:
        if self._restart.needs_agent(workspace.trial.task):
            super().install(workspace)

    def begin(self, trial: Trial) -> None:
        _inherit(self._restart, trial.task, trial.record)

    def is_settled(self, stage: Stage) -> bool:
        return stage.number < self._restart.step

    def take(self, workspace: Workspace, stage: Stage, history: str | None = None) -> Outcome:
        restart = self._restart
        with blame("environment_error"):
            if restart.replays(stage):
                if not restart.file(stage, "agent.patch").exists():
                    advice = "use `lemans restart --reverify`"
                    raise LemansError(f"step {stage.number} is now reached, and was never run; {advice}")
                workspace.apply(_stored_bytes(restart, stage, "agent.patch"))
                workspace.close(stage)
                return restart.outcome(stage)
            if restart.recovers(stage):
                workspace.apply(_stored_bytes(restart, stage, "agent.patch"))
                history = _stored_bytes(restart, stage, "agent.result.json").decode(errors="replace")
        return super().take(workspace, stage, history)


def _inherit(restart: Restart, task: Task, record: TrialRecord) -> None:
    """Copies what the source already did. Patches are not copied: applying them makes them anew."""
    result, source = record.result, restart.source.result
    result.restarted_from = RestartSource(trial=source.trial, step=restart.step, mode=restart.mode)
    if restart.mode == "replay":
        return
    stages = [stage for stage in stages_of(task) if restart.replays(stage) or restart.recovers(stage)]
    phases = set()
    for stage in stages:
        usage = restart.usage(stage)
        append_spend(record.ledger, Spend.of(usage, stage.number))
        phases.add(stage.agent_name("agent"))
        if restart.recovers(stage):
            continue
        settled = stage.number < restart.step
        phases |= {stage.grading_name("verifier")} if settled else set()
        _copy(restart, record, _numbered(restart, stage) if settled else list(map(stage.agent_name, _AGENT_FILES)))
        if result.steps is not None:
            stored = (source.steps or [])[stage.number - 1 : stage.number]
            result.steps += stored or [StepResult(outcome=restart.outcome(stage), usage=usage)]
    result.inherited_usage = record.usage()
    result.agent_notes = source.agent_notes
    result.phases = _joined(result.phases[0], [phase for phase in source.phases if phase.name in phases])


def _stored_bytes(restart: Restart, stage: Stage, name: str) -> bytes:
    try:
        return restart.file(stage, name).read_bytes()
    except OSError as error:
        raise LemansError(f"{restart.file(stage, name)} cannot be read: {error.strerror}") from error


def _numbered(restart: Restart, stage: Stage) -> list[str]:
    root, number = restart.source.directory.path, f".{stage.number}"
    names = [os.path.relpath(os.path.join(folder, file), root) for folder, _, files in os.walk(root) for file in files]
    artifacts = [name for name in names if name.startswith(f"{stage.artifacts_folder}/")]
    others = [name for name in names if not name.startswith("artifacts/step-")]
    numbered = [name for name in others if name.endswith(number) or posixpath.splitext(name)[0].endswith(number)]
    return artifacts + numbered


def _copy(restart: Restart, record: TrialRecord, names: list[str]) -> None:
    for name in names:
        file = restart.source.directory.path / name
        if file.is_file() and not file.is_symlink():
            record.directory.write(name, file.read_bytes())


def _joined(setup: Phase, earlier: list[Phase]) -> list[Phase]:
    """The earlier phases keep their lengths and gaps and end now, with the new setup in front."""
    spans = [(phase, phase.started_at, phase.finished_at) for phase in earlier]
    timed = [(phase, start, finish) for phase, start, finish in spans if start and finish]
    if not timed or not setup.started_at or not setup.finished_at:
        return [setup]

    def moved(phase: Phase, start: datetime, finish: datetime, by: timedelta) -> Phase:
        return phase.model_copy(update={"started_at": start + by, "finished_at": finish + by})

    shift = datetime.now(UTC) - timed[-1][2].astimezone(UTC)
    setup_shift = (timed[0][1] + shift).astimezone(UTC) - setup.finished_at
    return [moved(setup, setup.started_at, setup.finished_at, setup_shift), *(moved(*span, shift) for span in timed)]
