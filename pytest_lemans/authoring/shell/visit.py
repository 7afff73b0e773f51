"""One visit to a sandbox: a trial's setup and the target's work, then the user in the agent's place."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pytest_lemans.agents.oracle import OracleAgent
from pytest_lemans.authoring.shell.console import converse, window_size
from pytest_lemans.authoring.shell.desk import DESK, LONGEST_SESSION, Desk
from pytest_lemans.authoring.shell.examiner import Examiner
from pytest_lemans.authoring.shell.signals import Signalled, ending_once
from pytest_lemans.authoring.shell.target import Target
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.sandboxes.protocol import Backend
from pytest_lemans.sandboxes.sweep import remove_strays
from pytest_lemans.sandboxes.terminal import TerminalBackend, TerminalSpec
from pytest_lemans.session.option_table import unprefixed
from pytest_lemans.trial.agent_phase import run_agent
from pytest_lemans.trial.kit import packed
from pytest_lemans.trial.outcomes import TrialFailure
from pytest_lemans.trial.provision import Trial, sandbox_spec
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.request import RunContext, TrialRequest
from pytest_lemans.trial.stage import Stage, stages_of
from pytest_lemans.trial.variables import resolve
from pytest_lemans.trial.workspace import Workspace

_INTERACTIVE = f'exec -a bash "$BASH" --rcfile {DESK}/startup -i'
_PIPED = f'source {DESK}/startup; exec -a bash "$BASH" -s'


def visit(
    target: Target, backend: Backend, run: RunContext, reread: Callable[[], Task], banner: Callable[[], None]
) -> int:
    """Returns the shell's exit status. What a trial would store goes to a temporary folder."""
    environment = target.task.environment
    if not isinstance(backend, TerminalBackend):
        raise ConfigError(f"the {environment.backend} backend cannot open a terminal. Add --backend docker or local.")
    task = replace(target.task, environment=replace(environment, sandbox_ttl=LONGEST_SESSION))
    with ending_once() as ignore_signals, ExitStack() as resources:
        try:
            scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="lemans-shell-")))
            request = TrialRequest(task, None, 1, OracleAgent, backend, replace(run, runs_directory=scratch))
            backend.check(sandbox_spec(request, "preflight"))
            resources.callback(remove_strays, backend, run.run_id)
            trial = Trial(request, TrialRecord(request), resources.enter_context(packed(task)))
            workspace = Workspace(trial, resources.enter_context(trial.start()))
            _apply_work(target, workspace)
            sandbox, here = workspace.sandbox, workspace.trial.task.during(task.steps[target.step - 1])
            # Registered first, to be closed once the sandbox has stopped.
            host_end = resources.enter_context(ExitStack())
            examiner = Examiner(workspace, reread, here.agent.network)
            resources.enter_context(Desk(sandbox, examiner, target.step).open(to_all=here.agent.user is not None))
            size = window_size()
            variables = resolve(environment.variables, run) | {"LEMANS_DESK": DESK, "LEMANS_TASK": task.name}
            variables |= {"TERM": os.environ.get("TERM") or "xterm"} if size else {}
            command = _INTERACTIVE if size else _PIPED
            spec = TerminalSpec(command, here.environment.workdir, variables, size, here.agent.user)
            terminal = backend.open_terminal(sandbox, spec)
            host_end.callback(terminal.close)
            if size:
                banner()
            return converse(terminal, size)
        except Signalled as signalled:
            return signalled.status
        finally:
            ignore_signals()


def _apply_work(target: Target, workspace: Workspace) -> None:
    task = workspace.trial.task
    workspace.open()
    for stage in target.applied:
        work = target.patch(stage) if target.trial else "the solution"
        try:
            workspace.begin(stage)
            if isinstance(work, Path):
                workspace.apply(work.read_bytes())
            else:
                _solve(workspace, stage)
            workspace.close(stage)
        except (LemansError, TrialFailure, OSError) as error:
            step = f" --step {stage.number}" if stage.multistep else ""
            start = f"`lemans shell {task.name}{step}` opens the state before it."
            raise LemansError(f"{work} could not be applied: {unprefixed(str(error))}\n{start}") from error
    if len(target.applied) < target.step:
        workspace.begin(stages_of(task)[target.step - 1])


def _solve(workspace: Workspace, stage: Stage) -> None:
    ending = run_agent(OracleAgent(workspace.trial.task.agent, None), workspace, stage)
    if ending.name != "completed":
        raise LemansError("it ran out of time; raise agent.timeout")
    # Where the grader alone judges a solution, its failure does not stop the trial.
    if ending.detail:
        workspace.trial.run.progress(f"warning: {' '.join(ending.detail.split())}")
