"""Restarting a stored trial."""

import json
import os
import posixpath
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from pytest_lemans.bench.task import Bench, Task
from pytest_lemans.bench.values import parse_inner_path
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.gateway.traffic import TRAFFIC
from pytest_lemans.results.ledger import Spend, append_spend
from pytest_lemans.results.model import Outcome, OutcomeName, Phase, RestartSource, Result, StepResult, Usage
from pytest_lemans.results.redaction import FILTERED
from pytest_lemans.results.store import Store, StoredTrial
from pytest_lemans.text import one_line
from pytest_lemans.trial.agent import AgentTurns
from pytest_lemans.trial.environment import Trial
from pytest_lemans.trial.record import TrialRecord, blame
from pytest_lemans.trial.request import Stage, TrialRequest, stages_of
from pytest_lemans.trial.stored_work import WORK, redo
from pytest_lemans.trial.workspace import Workspace, is_by_product

# Where a new trial takes up a stored one, and whether it can.

Mode = Literal["recover", "reverify", "replay"]
"""`replay` grades every stored step again, and never calls the agent."""

_LIMITS: dict[str, OutcomeName] = {
    "step_limit": "step_limit_reached",
    "time_limit": "agent_timeout",
    "cost_limit": "cost_ceiling_reached",
}


@dataclass(frozen=True)
class Restart:
    source: StoredTrial
    step: int
    """The steps before it are settled: they are copied, and neither run nor graded."""
    mode: Mode | None = None

    def replays(self, stage: Stage) -> bool:
        """Whether the stored patch stands in for the agent."""
        return self.mode == "replay" or stage.number < self.step + (self.mode == "reverify")

    def recovers(self, stage: Stage) -> bool:
        return self.mode == "recover" and stage.number == self.step

    def needs_agent(self, task: Task) -> bool:
        return not all(map(self.replays, stages_of(task)))

    def file(self, stage: Stage, name: str) -> Path:
        return self.source.directory.path / stage.agent_name(name)

    def outcome(self, stage: Stage) -> Outcome:
        """How the agent ended. An invalid result of one step has the grader's failure in its place."""
        stored = (self._step(stage) or self.source.result).outcome
        if stored.scored:
            return stored
        return Outcome(name=_LIMITS.get(str(self._raw_result(stage).get("status")), "completed"))

    def usage(self, stage: Stage) -> Usage:
        stored = self._step(stage) if stage.multistep else self.source.result
        if stored and stored.usage:
            return stored.usage
        # The gem drops the usage of a step that fails, but its agent's own file has it.
        try:
            return Usage.model_validate({key: self._raw_result(stage).get(key) for key in Usage.model_fields})
        except ValueError:
            return Usage()

    def _step(self, stage: Stage) -> StepResult | None:
        steps = self.source.result.steps or []
        return steps[stage.number - 1] if stage.number <= len(steps) else None

    def _raw_result(self, stage: Stage) -> dict[str, Any]:
        try:
            raw = json.loads(self.file(stage, "agent.result.json").read_bytes())
        except (OSError, ValueError, RecursionError):
            return {}
        return raw if isinstance(raw, dict) else {}


def find_sources(names: list[str], runs: Path) -> list[StoredTrial]:
    """As in the gem, only the last segment of a path counts."""
    ids = dict.fromkeys(Path(name).name for name in names)
    stored = (found for found in Store(runs.absolute()).scan() if isinstance(found, StoredTrial))
    found = {name: trial for trial in stored for name in (trial.directory.id, trial.result.trial) if name in ids}
    if unknown := [name for name in ids if name not in found]:
        raise ConfigError(f"{', '.join(unknown)}: there is no such trial in {runs}; check the id, or set --runs-dir")
    return list({found[name].result.trial: found[name] for name in ids}.values())


def task_as_it_was_run(
    bench: Bench,
    result: Result,
    *,
    agent: str | None = None,
    backend: str | None = None,
    max_output_tokens: int | None = None,
) -> Task:
    """Today's task, with what flags had chosen for the stored trial unless they are given anew."""
    task = next((task for task in bench.tasks if task.name == result.task), None)
    if task is None:
        raise ConfigError(f"{bench.directory} has no task {result.task!r}; name its bench with --bench")
    if result.variant and result.variant not in task.variants:
        raise ConfigError(f"{bench.directory} no longer has the variant {result.variant!r}")
    task = task.as_variant(result.variant)
    name, options = agent or result.agent, task.agent.options
    stored = (result.settings or {}).get("agent") or {}
    if max_output_tokens is None:
        max_output_tokens = stored.get("max_output_tokens", task.agent.max_output_tokens)
    if name == result.agent == "command" and "command" not in options:
        options = stored.get("options", options)
    # The stored work was done in a workdir that lacked these, and only these.
    remove = tuple(map(parse_inner_path, stored.get("remove", ())))
    return replace(
        task,
        agent=replace(task.agent, name=name, options=options, max_output_tokens=max_output_tokens, remove=remove),
        environment=replace(task.environment, backend=backend or result.backend or task.environment.backend),
    )


def plan_restart(source: StoredTrial, task: Task, mode: Mode | None, *, allow_scored: bool = False) -> Restart:
    """Raises `ConfigError` with the reason why `source` cannot be taken up that way."""
    result = source.result
    stages = stages_of(task)
    phases = {phase.name for phase in result.phases}
    if task.multistep and task.scoring != "gates" and task.environment.needs_git:
        raise ConfigError("its steps build on what their gradings left, which no patch holds; run it anew")
    if result.scored and mode not in ("reverify", "replay") and not allow_scored:
        raise ConfigError("it is scored; pass --allow-scored to run it again all the same")
    if result.total_steps not in (None, len(stages)) or ("agent" if task.multistep else "agent.1") in phases:
        raise ConfigError("its task has a different number of steps now")

    begun = [stage for stage in stages if stage.agent_name("agent") in phases]
    graded = [stage for stage in stages if stage.grading_name("verifier") in phases]
    if mode in ("reverify", "replay"):
        if not graded:
            raise ConfigError("it never reached grading")
        needed = stages[: graded[-1].number]
        restart = Restart(source, needed[-1].number if mode == "reverify" else 1, mode)
    else:
        restart = Restart(source, begun[-1].number if begun else 1, mode)
        needed = stages[: restart.step - (mode != "recover")]
        if not needed:
            raise ConfigError("none of its steps is settled; use --recover or --reverify, or `lemans run --resume`")

    names = [(stage, _work_file(task)) for stage in needed]
    if mode == "recover":
        names.insert(0, (needed[-1], "agent.result.json"))
    for stage, name in names:
        if not restart.file(stage, name).is_file() and (task.environment.needs_git or not result.incomplete_work):
            raise ConfigError(f"it has no {stage.agent_name(name)}")
    if flaw := _flaw_of_the_work(restart, needed):
        raise ConfigError(f"its stored work is incomplete ({flaw}); run it anew")
    if mode != "replay" and any(restart.usage(stage).cost_usd is None for stage in needed):
        raise ConfigError("the cost of what it would pass on is unknown, so the new trial could not be scored")
    return restart


def _work_file(task: Task) -> str:
    """A task that may lack git may also be solved outside its workdir."""
    return "agent.patch" if task.environment.needs_git else WORK


def _flaw_of_the_work(restart: Restart, needed: list[Stage]) -> str | None:
    """Why the patches of those steps would not bring back what the agent left."""
    result = restart.source.result
    if result.incomplete_work:
        step = re.match(r"(?:agent|work)\.(\d+)\.(?:patch|tgz)", result.incomplete_work)
        return None if step and int(step[1]) > needed[-1].number else one_line(result.incomplete_work, 500)
    # Older results do not say, so their files must.
    flaws = (_flaw_of_an_older_patch(restart, stage) for stage in needed if result.format in (None, 1))
    return next(filter(None, flaws), None)


def _flaw_of_an_older_patch(restart: Restart, stage: Stage) -> str | None:
    result, name = restart.source.result, stage.agent_name("agent.patch")
    for warning in result.warnings or ():
        paths = warning.partition(": ")[2].split(", ")
        if warning.startswith(f"{name} leaves out") and not all(map(is_by_product, paths)):
            return one_line(warning, 500)
    try:
        patch = restart.file(stage, "agent.patch").read_bytes()
    except OSError as error:
        return f"{name} cannot be read: {error.strerror}"
    if FILTERED.encode() in patch:
        return f"{name} holds {FILTERED} in place of some text"
    if re.search(rb"^\+Subproject commit ", patch, re.MULTILINE):
        return f"{name} lacks the files of a nested repository"
    if result.format is None and re.search(rb'^\+\+\+ "?b/(.*/)?\.gitignore"?\s*$', patch, re.MULTILINE):
        return f"{name} changes a .gitignore, and the gem left out what that ignores"
    return None


# A restart is an agent that replays what a stored trial did.

_AGENT_FILES = ("trajectory.json", "agent.result.json", "agent.history.jsonl", TRAFFIC)


class Replay(AgentTurns):
    """A restart's agent. It applies the stored patches, and lets the real one work from where those end."""

    def __init__(self, request: TrialRequest, restart: Restart) -> None:
        super().__init__(request)
        self._restart = restart
        self._task = request.task

    def install(self, workspace: Workspace) -> None:
        if self._restart.needs_agent(workspace.trial.task):
            super().install(workspace)

    def begin(self, trial: Trial) -> None:
        _inherit(self._restart, trial.task, trial.record)

    def is_settled(self, stage: Stage) -> bool:
        """Unless the steps are gates, each one's grade counts, and today's tests give it."""
        return stage.number < self._restart.step and self._task.scoring == "gates"

    def take(self, workspace: Workspace, stage: Stage, history: str | None = None) -> Outcome:
        restart = self._restart
        with blame("environment_error"):
            if restart.replays(stage):
                if not restart.file(stage, _work_file(self._task)).exists():
                    advice = "use `lemans restart --reverify`"
                    raise LemansError(f"step {stage.number} is now reached, and was never run; {advice}")
                self._redo(workspace, stage)
                workspace.close(stage)
                return restart.outcome(stage)
            if restart.recovers(stage):
                self._redo(workspace, stage)
                history = _stored_bytes(restart, stage, "agent.result.json").decode(errors="replace")
        return super().take(workspace, stage, history)

    def _redo(self, workspace: Workspace, stage: Stage) -> None:
        if _work_file(self._task) == WORK:
            redo(workspace.sandbox, self._restart.file(stage, WORK))
        else:
            workspace.apply(_stored_bytes(self._restart, stage, "agent.patch"))


def _inherit(restart: Restart, task: Task, record: TrialRecord) -> None:
    """Copies what the source already did. Patches are not copied: applying them makes them anew."""
    result, source = record.result, restart.source.result
    result.restarted_from = RestartSource(trial=source.trial, step=restart.step, mode=restart.mode)
    if restart.mode == "replay":
        if task.scoring != "gates":
            result.steps = [StepResult(outcome=restart.outcome(stage)) for stage in stages_of(task)]
        return
    stages = [stage for stage in stages_of(task) if restart.replays(stage) or restart.recovers(stage)]
    phases = set()
    for stage in stages:
        usage = restart.usage(stage)
        append_spend(record.ledger, Spend.of(usage, stage.number))
        phases.add(stage.agent_name("agent"))
        if restart.recovers(stage):
            continue
        settled = stage.number < restart.step and task.scoring == "gates"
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
