"""Proof before payment."""

import json
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from pytest_lemans import __version__
from pytest_lemans.agents.reference import NopAgent, OracleAgent
from pytest_lemans.bench.digests import digest_of, stored_settings
from pytest_lemans.bench.task import Task
from pytest_lemans.errors import ConfigError, LemansError, UnsupportedError
from pytest_lemans.reports.audit.report import excuses_in
from pytest_lemans.results.files import write_atomically
from pytest_lemans.results.model import Result
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.results.store import StoredTrial, safe_name
from pytest_lemans.sandboxes.protocol import fingerprint
from pytest_lemans.session.plan import Cell, Plan
from pytest_lemans.session.runner import Runner
from pytest_lemans.text import counted, one_line
from pytest_lemans.trial.environment import preflight, sandbox_spec
from pytest_lemans.trial.leaks import ProofSearch
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.queue import Queue
from pytest_lemans.trial.record import REFUSED_HOSTS, end_of, grading_lines, quoted
from pytest_lemans.trial.request import Proof, TrialRequest
from pytest_lemans.waiting import Cancellation

# Proves a task where it stands: its solution scores above 0, doing nothing scores below 1, and its answer is not lying
# about. No model is called.

_FOLDER = ".proofs"
_LIFETIME = 24 * 3600
# The agent's settings that its solution meets too. Variants that agree in these share a proof.
_AGENT_TERMS = ("timeout", "network", "files", "user", "removed_skills", "remove")
_MAY_PASS = ("environment_error", "harness_crash")
_MOST_LEAKS = 10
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
        run = replace(request.run, gateway=None, shared_budget=None)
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
    settings["agent"] = {key: settings["agent"][key] for key in _AGENT_TERMS if key in settings["agent"]}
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


def kept_proof(record: Path) -> Proof | None:
    """Only a proof that held is kept, so that a mended machine is tried at once. A copy has a new time of change."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads(record.read_bytes())
        if 0 <= time.time() - min(kept["time"], record.stat().st_mtime) < _LIFETIME:
            return Proof(**kept["found"])
    return None


def keep(record: Path, found: Proof) -> None:
    with suppress(OSError):
        record.parent.mkdir(exist_ok=True)
        write_atomically(record, json.dumps({"time": time.time(), "found": asdict(found)}) + "\n")


def discard_expired(runs: Path) -> None:
    for record in (runs / _FOLDER).glob("*.json"):
        if not kept_proof(record):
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


def prove(request: TrialRequest, run: Callable[[TrialRequest], StoredTrial]) -> tuple[Proof, str] | Breakage:
    """With what it showed, in words. The solution goes first: the other half searches for what it made."""
    *solving, nothing = halves(request)
    solution = run(solving[0]) if solving else None
    proof = Proof()
    if solution:
        if breakage := breakage_in(solution, request.task):
            return breakage
        proof = Proof(solution.result.in_place, solution.result.left_running is not False, excuses_in(solution))
    # Doing nothing must fail where the task will be graded.
    search = ProofSearch(replace(nothing, proof=proof) if proof.in_place else nothing, solution)
    idle = run(search.request)
    if breakage := breakage_in(idle, request.task):
        return breakage
    if leaks := search.leaks():
        others = "\n".join(leak.message for leak in leaks[1:_MOST_LEAKS])
        return Breakage(f"{leaks[0].message}. To mend that, {leaks[0].fix}", "\n".join(quoted(others)))
    shown = f"doing nothing scores {idle.result.reward:g}"
    shown = f"its solution scores {solution.result.reward:g}, {shown}" if solution else f"{shown}; it has no solution"
    gap = search.gap()
    return proof, f"{shown}; the search for its answer was cut short: {gap}" if gap else shown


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
    if result.outcome.name == "environment_error":
        fault = "its sandbox cannot be set up on this machine"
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


# Proves the tasks of a run side by side, before its first paid trial.

_Key = TypeVar("_Key")
_Found = TypeVar("_Found")

_SECONDS_TO_STOP = 10


class Proofs:
    def __init__(self, plan: Plan, runner: Runner, say: Callable[[str], None], queue: Queue) -> None:
        self._plan = plan
        self._runner = runner
        self._queue = queue
        # With no trials side by side, two proofs still are.
        self._at_once = max(plan.at_once, 2)
        self._say = say

    def of(self, selected: Sequence[Cell], to_run: Sequence[Cell]) -> dict[str, Proof | Breakage]:
        """By node id. A broken task is in no rate, so its trials that a resume would reuse are among them."""
        tasks = {id(task): task for cell in selected if (task := cell.task_to_prove)}
        subjects = {key: subject_of(task) for key, task in tasks.items()}
        due = {subjects[id(task)]: (cell, task) for cell in to_run if (task := cell.task_to_prove)}
        if not due:
            return {}
        found = self._prove({key: replace(self._runner.request(cell), task=task) for key, (cell, task) in due.items()})
        names = {subject: task.name for subject, (_, task) in due.items()}
        for name, reason in {
            names[key]: each.in_place for key, each in found.items() if isinstance(each, Proof)
        }.items():
            if reason:
                self._say(f"{name} is graded in place, not sealed: {reason}")
        cells = ((cell, subjects[id(task)]) for cell in selected if (task := cell.task_to_prove))
        return {cell.nodeid: found[subject] for cell, subject in cells if subject in found}

    def _prove(self, requests: dict[str, TrialRequest]) -> dict[str, Proof | Breakage]:
        discard_expired(self._plan.options.runs_directory)
        found: dict[str, Proof | Breakage] = {}
        records: dict[str, Path] = {}
        for subject, record in self._each({key: partial(record_of, each) for key, each in requests.items()}):
            if isinstance(record, Breakage):
                found[subject] = record
                self._say(f"{requests[subject].task.name} is BROKEN: {record.reason}")
            elif proof := kept_proof(record):
                found[subject] = proof
            else:
                records[subject] = record
        if kept := sum(isinstance(each, Proof) for each in found.values()):
            self._say(f"{counted(kept, 'task')} proven here within a day")
        if records:
            self._say(f"proving {counted(len(records), 'task')} before any model is called, {self._at_once} at a time")
        jobs = {subject: partial(prove, requests[subject], partial(self._run_half, subject)) for subject in records}
        for done, (subject, ending) in enumerate(self._each(jobs), 1):
            step = f"proof {done}/{len(jobs)}: {requests[subject].task.name}"
            if isinstance(ending, Breakage):
                found[subject] = ending
                self._say(f"{step} is BROKEN: {ending.reason}")
                continue
            proof, shown = ending
            found[subject] = proof
            keep(records[subject], proof)
            self._say(f"{step} holds: {shown}")
        return found

    def _run_half(self, name: str, half: TrialRequest) -> StoredTrial:
        half = self._runner.queued(half, name)
        try:
            half.place.start()
            return run_half(half, self._plan.scratch / "proofs", self._plan.options.retries)
        finally:
            self._queue.forget(name)

    def _each(self, jobs: Mapping[_Key, Callable[[], _Found]]) -> Iterator[tuple[_Key, _Found | Breakage]]:
        """As they end. An executor's threads would hold the process after Ctrl-C, for as long as a build takes."""
        waiting = list(jobs)[::-1]
        ended: SimpleQueue[tuple[_Key, _Found | BaseException]] = SimpleQueue()

        cancellation = Cancellation()

        def work() -> None:
            with cancellation.heeded(), suppress(IndexError):
                while True:
                    key = waiting.pop()
                    try:
                        ended.put((key, jobs[key]()))
                    except BaseException as error:
                        ended.put((key, error))

        threads = [threading.Thread(target=work, daemon=True) for _ in range(min(self._at_once, len(jobs)))]
        try:
            for thread in threads:
                thread.start()
            for _ in jobs:
                key, found = ended.get()
                yield key, _as_breakage(found) if isinstance(found, BaseException) else found
        except BaseException:
            waiting.clear()
            cancellation.ask()
            deadline = time.monotonic() + _SECONDS_TO_STOP
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(max(deadline - time.monotonic(), 0))
            cancellation.is_abandoned = True
            self._runner.sweep()
            raise


def _as_breakage(error: BaseException) -> Breakage:
    """What concerns more than one task is raised again, and stops the run."""
    if not isinstance(error, LemansError) or (
        isinstance(error, ConfigError) and not isinstance(error, UnsupportedError)
    ):
        raise error
    message = Redactor.from_environment().text(str(error))
    return Breakage(f"it cannot be proven here: {one_line(message, 400)}", "\n".join(quoted(message)))
