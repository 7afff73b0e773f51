"""Proves a task where it stands: its solution scores above 0, and doing nothing scores below 1. No model is called."""

import json
import os
import platform
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_lemans import __version__
from pytest_lemans.agents.nop import NopAgent
from pytest_lemans.agents.oracle import OracleAgent
from pytest_lemans.bench.settings import digest_of, stored_settings
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.files import write_atomically
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import StoredTrial, safe_name
from pytest_lemans.sandboxes.protocol import fingerprint
from pytest_lemans.text import one_line
from pytest_lemans.trial.evidence import end_of, grading_lines, quoted
from pytest_lemans.trial.preflight import preflight
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.provision import sandbox_spec
from pytest_lemans.trial.record import REFUSED_HOSTS
from pytest_lemans.trial.request import TrialRequest

_FOLDER = ".proofs"
_LIFETIME = 24 * 3600
# The agent's settings that its solution meets too. Variants that agree in these share a proof.
_AGENT_TERMS = ("timeout", "network", "files", "user")
_MAY_PASS = ("environment_error", "harness_crash")
_NOT_FOUND = re.compile(
    r"^.*(: (command )?not found|No module named|cannot load such file|Cannot find module).*$", re.M
)


@dataclass(frozen=True)
class Breakage:
    """Why a task is not tried."""

    reason: str
    evidence: str = ""


def halves(request: TrialRequest) -> list[TrialRequest]:
    """The trials that prove the task of `request`. One without a solution gets only the second."""

    def worked_by(name: str, agent: type[OracleAgent | NopAgent]) -> TrialRequest:
        task = replace(request.task, agent=replace(request.task.agent, name=name, options={}))
        run = replace(request.run, gateway=None, purse=None)
        return replace(request, task=task, model=None, agent=agent, run=run, restart=None)

    solution, nothing = worked_by("oracle", OracleAgent), worked_by("nop", NopAgent)
    try:
        OracleAgent(solution.task.agent, None).check(solution.task)
    except ConfigError:
        return [nothing]
    return [solution, nothing]


def subject_of(task: Task) -> str:
    """The same for all trials that one proof speaks for, on one machine."""
    settings = stored_settings(task, None)
    settings["agent"] = {key: settings["agent"][key] for key in _AGENT_TERMS}
    solutions = [(file.name, file.sha256) for step in task.steps for file in step.solution]
    return digest_of([task.name, task.files_digest, solutions, settings])


def record_of(request: TrialRequest) -> Path:
    """Where a proof that holds for this task, image and machine is kept. It may build the image."""
    task, run = request.task, request.run
    environments = [None, *filter(None, (task.during(step).verifier.environment for step in task.steps))]
    images = [fingerprint(request.backend, sandbox_spec(request, "proof", each)) for each in environments]
    machine = [platform.node(), os.cpu_count(), __version__, list(map(str, run.host_paths))]
    variables = {name: os.environ.get(name) for name in run.host_variables}
    key = digest_of([subject_of(task), images, machine, variables])
    return run.runs_directory / _FOLDER / f"{safe_name(task.name)}-{key}.json"


def is_kept(record: Path) -> bool:
    """Only a proof that held is kept, so that a mended machine is tried at once. A copy has a new time of change."""
    try:
        made = min(json.loads(record.read_bytes())["time"], record.stat().st_mtime)
    except (OSError, ValueError, LookupError, TypeError):
        return False
    return bool(0 <= time.time() - made < _LIFETIME)


def keep(record: Path, rewards: dict[str, float | None]) -> None:
    with suppress(OSError):
        record.parent.mkdir(exist_ok=True)
        write_atomically(record, json.dumps({"time": time.time(), "rewards": rewards}) + "\n")


def discard_expired(runs: Path) -> None:
    for record in (runs / _FOLDER).glob("*.json"):
        if not is_kept(record):
            with suppress(OSError):
                record.unlink()


def run_half(half: TrialRequest, scratch: Path, retries: int) -> StoredTrial:
    """Stored outside the runs directory: it is no trial, and its patch is the answer."""
    preflight(half)
    run = replace(half.run, runs_directory=scratch, hidden_paths=(*half.run.hidden_paths, scratch))
    # A sandbox that failed once to start must not cost a task all its trials.
    for _ in range(1 + max(retries, 1)):
        trial = run_trial(replace(half, run=run))
        if trial.result.outcome.name not in _MAY_PASS:
            break
    return trial


def breakage_in(trial: StoredTrial, task: Task) -> Breakage | None:
    result = trial.result
    if result.agent == "nop":
        if result.scored and not result.solved:
            return None
        fault = "doing nothing scores 1" if result.scored else "it cannot be graded here when nothing is done"
    else:
        # In a mean, the other steps would hide one that nobody can pass.
        steps = enumerate(result.steps or (), 1) if task.scoring == "mean" else ()
        where = next((f" in step {number}" for number, step in steps if step.reward == 0), "")
        if result.scored and result.reward and not where:
            return None
        fault = f"its own solution scores 0 here{where}" if result.scored else "its own solution fails here"
    evidence = quoted(result.outcome.detail) if result.outcome.detail else []
    evidence += grading_lines(trial)
    if result.scored and (log := end_of(trial.directory.path / "oracle.log")):
        evidence += ["end of the solution's output:", *quoted(log)]
    return Breakage(f"{fault}. Likely cause: {_likely_cause(trial, evidence)}", "\n".join(evidence))


def _likely_cause(trial: StoredTrial, evidence: list[str]) -> str:
    result = trial.result
    asked = (result.settings or {})["environment"]["resources"]
    if result.solved:
        return "its tests pass on the starting files, or its grader does not run them"
    if result.memory_kills:
        return f"a process was killed for want of memory; raise the task's memory{_of(asked['memory'], ' MB')}"
    if missing := _NOT_FOUND.search("\n".join(evidence)):
        local = "install it on this machine, or show its folder with --lemans-host-path"
        fix = "add it to the image" if result.image_id else local
        return f"a program or library is missing ({one_line(missing[0].strip(' |'), 120)}); {fix}"
    if refused := end_of(trial.directory.path / REFUSED_HOSTS).split():
        return f"the network refused {one_line(', '.join(refused[:3]))}; allow it in the task's network settings"
    if short := _short_of(result, asked):
        return f"it asks for more than this machine gives ({short})"
    if result.outcome.name != "completed":
        return one_line(f"{result.outcome.name}: {result.outcome.detail or 'see its log'}", 300)
    if result.grade_detail and not result.grade_detail.startswith("the grader exited"):
        return one_line(result.grade_detail, 300)
    return "the tests need something that this sandbox lacks, or they and the solution no longer agree"


def _of(amount: float | None, unit: str) -> str:
    return f", now {amount:g}{unit}" if amount else ""


def _short_of(result: Result, asked: dict[str, float | None]) -> str:
    given = {name: value for name, value in (result.granted or {}).items() if not isinstance(value, str)}
    return ", ".join(
        f"{name} {value:g} of {asked[name]:g}" for name, value in given.items() if value < (asked[name] or 0)
    )
