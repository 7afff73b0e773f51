"""Runs a cell's trial, and says what it came to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import pluggy

from pytest_lemans.agents.command import CommandAgent
from pytest_lemans.agents.protocol import Agent
from pytest_lemans.errors import ConfigError, LemansError, UnsupportedError
from pytest_lemans.gateway.client import GatewayClient
from pytest_lemans.results.files import await_room
from pytest_lemans.results.model import Result, Revision
from pytest_lemans.results.store import StoredTrial, TrialDirectory
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.sandboxes.leftovers import RUN, TRIAL, sweep
from pytest_lemans.sandboxes.protocol import Backend, Machine, capabilities, machine_of
from pytest_lemans.session.extensions import builtin_agents, merged
from pytest_lemans.session.plan import Cell, Plan
from pytest_lemans.text import listed, one_line, printable
from pytest_lemans.trial.environment import preflight
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.queue import Place, QueueLink
from pytest_lemans.trial.record import grading_lines, quoted
from pytest_lemans.trial.request import Proof, RunContext, TrialRequest
from pytest_lemans.waiting import wait_awake

if TYPE_CHECKING:
    import pytest

# How a trial reads as a pytest report.

Word = Literal["SOLVED", "PARTIAL", "UNSOLVED", "INVALID", "BROKEN", "REJECTED", "UNEARNED"]
PASSING = frozenset({"SOLVED", "REJECTED"})

# Attributes of a report, which is all that reaches the controller.
WORD = "lemans_word"
FATAL = "lemans_fatal"

_EXPLANATIONS = {
    "BROKEN": "the task is broken: its own solution scores 0",
    "UNEARNED": "the task is broken: it gives a reward for doing nothing",
}


def word_of(result: Result) -> Word:
    if not result.scored:
        return "INVALID"
    if result.agent == "nop":
        return "UNEARNED" if result.reward else "REJECTED"
    if result.solved:
        return "SOLVED"
    if result.reward:
        return "PARTIAL"
    return "BROKEN" if result.agent == "oracle" else "UNSOLVED"


@dataclass(frozen=True)
class Status:
    word: Word
    text: str = ""
    properties: tuple[tuple[str, object], ...] = ()
    fatal: str | None = None
    """The message of a config error, which stops the run."""
    untried: bool = False
    seconds: float | None = None
    queued: float = 0
    """Seconds that its item waited for its turn."""

    @property
    def is_error(self) -> bool:
        """It says nothing of the agent."""
        return self.word == "INVALID" or self.untried

    @classmethod
    def broken(cls, reason: str, evidence: str, *, unreadable: bool = False) -> Self:
        advice = "No model was called. Mend the task"
        advice += "." if unreadable else " or this machine; --lemans-no-proof tries it all the same."
        return cls("BROKEN", "\n".join(filter(None, [f"the task is broken: {reason}", evidence, advice])), untried=True)

    @classmethod
    def of(cls, trial: StoredTrial) -> Self:
        word = word_of(trial.result)
        text = "" if word in PASSING else _failure_text(trial, word)
        return cls(word, text, _properties(trial.result), seconds=trial.result.duration)

    @classmethod
    def stopped(cls, trial: StoredTrial | None, message: str) -> Self:
        """The message is shown once, at the end, however many trials met it."""
        text = "a config error stopped the run"
        if trial is None:
            return cls("INVALID", text, fatal=message)
        return cls(
            "INVALID", f"{text}\ntrial: {printable(str(trial.directory.path))}", _properties(trial.result), message
        )

    @classmethod
    def lost(cls, error: BaseException) -> Self:
        return cls(
            "INVALID", f"harness_crash: no result is stored: {one_line(f'{type(error).__name__}: {error}', 500)}"
        )

    def stamp(self, report: pytest.TestReport) -> None:
        """Make the report of an item's call say this."""
        report.outcome = "passed" if self.word in PASSING else "failed"
        report.longrepr = self.text or None
        report.duration = max(report.duration - self.queued, 0)
        if self.is_error:
            # JUnit and the terminal know an error from a failure only by its phase.
            report.when = "setup"
        setattr(report, WORD, self.word)
        if self.fatal:
            setattr(report, FATAL, printable(self.fatal))


def terminal_status(report: pytest.TestReport) -> tuple[str, str, str] | None:
    """pytest's own categories are kept: with others it leaves out the failures and the short summary."""
    word = getattr(report, WORD, None)
    if word is None:
        return None
    if report.when == "setup":
        return "error", "E", word
    return ("passed", ".", word) if word in PASSING else ("failed", "F", word)


def _properties(result: Result) -> tuple[tuple[str, object], ...]:
    usage = result.usage
    counted = [count for count in (usage.input_tokens, usage.output_tokens) if count is not None] if usage else []
    values = {
        "trial": result.trial,
        "task": result.task,
        "agent": result.agent,
        "model": result.model,
        "variant": result.variant,
        "reward": result.reward,
        "credit": result.credit,
        "outcome": result.outcome.name,
        "cost_usd": usage and usage.cost_usd,
        "known_cost_usd": usage and usage.known_cost_usd,
        "unknown_calls": usage and usage.unknown_calls,
        "steps": usage and usage.steps,
        "tokens": sum(counted) if counted else None,
        "profile_digest": result.profile_digest,
        "task_digest": result.task_digest,
        "settings_digest": result.settings_digest,
    }
    return tuple(
        (name, one_line(value, 500) if isinstance(value, str) else value)
        for name, value in values.items()
        if value is not None
    )


def _failure_text(trial: StoredTrial, word: Word) -> str:
    result = trial.result
    detail = (result.outcome.detail or "").strip()
    if word == "INVALID":
        lines = [": ".join(filter(None, [result.outcome.name, one_line(detail)]))]
        if detail != one_line(detail):
            lines += quoted(detail)
    else:
        lines = [_EXPLANATIONS.get(word) or f"reward {result.reward:g}"]
        if result.outcome.name != "completed" or detail:
            lines.append(": ".join(filter(None, [result.outcome.name, one_line(detail, 500)])))
    return "\n".join([*lines, *grading_lines(trial), f"trial: {printable(str(trial.directory.path))}"])


# Turns a cell into a trial, in whichever process is to run it.


class Skip(Exception):
    """Its text is the reason."""


@dataclass(frozen=True)
class Untried:
    """Why a cell gets no trial."""

    kind: Literal["broken", "unsupported", "skipped"]
    reason: str
    evidence: str = ""


Ending = TrialDirectory | Untried
STOPPING = "the run is stopping"


@dataclass(frozen=True)
class Admission:
    proof: Proof | None


class RunLink(QueueLink, Protocol):
    """The run, as a runner sees it. In a worker, these calls reach the controller."""

    def admit(self, nodeid: str) -> Future[Admission | Ending]:
        """Ends with an `Admission` when a try may start, or else with what the cell comes to without one."""

    def started(self, nodeid: str, directory: TrialDirectory) -> int:
        """Returns the number of this try."""

    def ended(self, nodeid: str) -> None: ...

    def tell(self, line: str) -> None:
        """Show a line of progress."""


class Runner:
    def __init__(self, plan: Plan, hook: pluggy.HookRelay, link: RunLink) -> None:
        self._plan = plan
        self._hook = hook
        self._link = link
        self._built_backends: dict[str, Backend] = {}
        self._machines: dict[str, Machine | None] = {}

    def run(self, cell: Cell) -> Status:
        """Try the cell until it has a result that stands. Raises `Skip` if it gets none, through nobody's fault."""
        tries: list[tuple[int, TrialDirectory]] = []
        places: list[Place] = []
        try:
            ending = self._try_until_it_stands(cell, tries, places)
            if isinstance(ending, TrialDirectory):
                queued = sum(place.waited for place in places)
                return replace(Status.of(StoredTrial(ending, ending.load())), queued=queued)
        except ConfigError as error:
            last = StoredTrial(tries[-1][1], tries[-1][1].load()) if tries else None
            # A backend may find only at the start that it cannot serve one task.
            return Status.of(last) if last and isinstance(error, UnsupportedError) else Status.stopped(last, str(error))
        except Exception as error:
            return Status.lost(error)
        if ending.kind == "broken":
            return Status.broken(ending.reason, ending.evidence, unreadable=cell.task.broken)
        raise Skip(ending.reason)

    def _try_until_it_stands(self, cell: Cell, tries: list[tuple[int, TrialDirectory]], places: list[Place]) -> Ending:
        plan, link = self._plan, self._link
        while True:
            try:
                wait_awake(admission := link.admit(cell.nodeid))
                if not isinstance(answer := admission.result(), Admission):
                    return answer
                request = self.queued(replace(self.request(cell), proof=answer.proof), cell.nodeid)
                places.append(request.place)
                if not request.place.start():
                    return tries[-1][1] if tries else Untried("skipped", STOPPING)
                await_room([plan.options.runs_directory, plan.scratch])
                trial = run_trial(request, lambda new: tries.append((link.started(cell.nodeid, new), new)))
            finally:
                for place in places:
                    place.leave()
                link.ended(cell.nodeid)
            if not plan.wants_another_try(trial.result, tries[-1][0]):
                return trial.directory

    def queued(self, request: TrialRequest, name: str) -> TrialRequest:
        """With a place in the run's queue for the machine."""
        backend, environment = request.backend, request.task.environment
        if self._plan.at_once == 1 and name in self._plan.cells:
            return request
        if environment.backend not in self._machines:
            self._machines[environment.backend] = machine_of(backend)
        # An engine takes a while to get a command going.
        first_look = 0.5 if capabilities(backend).runs_image else 0.04
        machine = self._machines[environment.backend]
        return replace(request, place=Place(self._link, name, machine, environment.resources, first_look=first_look))

    def unsupported(self, cells: Sequence[Cell], *, lenient: bool = False) -> dict[str, str]:
        """Why each cell that cannot run here is skipped, by node id. Any other fault is raised, unless `lenient`."""
        reasons = {}
        for kind, cell in {_kind(cell): cell for cell in cells}.items():
            if cell.task.unsupported:
                reasons[kind] = cell.task.unsupported
                continue
            request = self.request(cell)
            try:
                preflight(request)
            except UnsupportedError as error:
                reasons[kind] = str(error)
            except LemansError:
                if not lenient:
                    raise
        return {cell.nodeid: one_line(reasons[_kind(cell)], 600) for cell in cells if _kind(cell) in reasons}

    def sweep(self, trial: str | None = None) -> list[str]:
        """Remove what is left of this run's sandboxes, or of one trial's. Returns what went wrong."""

        def chosen(labels: Mapping[str, str]) -> bool:
            return labels.get(RUN) == self._plan.run_id and trial in (None, labels.get(TRIAL))

        failures = []
        for name, backend in list(self._built_backends.items()):
            try:
                failures += sweep(backend, chosen).failures
            except LemansError as error:
                failures.append(f"the sandboxes on {name} could not be listed: {error}")
        return failures

    def needs_model(self, cell: Cell) -> bool:
        agent = None if cell.task.unsupported else self._agents.get(cell.task.agent.name)
        if agent is None or not (agent.uses_model or issubclass(agent, CommandAgent)):
            return False
        if cell.restart and not cell.restart.needs_agent(cell.task):
            return False
        try:
            return agent(cell.task.agent, cell.model).uses_gateway
        except ConfigError:
            # The check before the first trial reports it.
            return False

    def runs_a_command(self, cell: Cell) -> bool:
        agent = None if cell.restart else self._agents.get(cell.task.agent.name)
        return agent is not None and issubclass(agent, CommandAgent)

    def request(self, cell: Cell) -> TrialRequest:
        plan, task = self._plan, cell.task
        replays = cell.restart and cell.restart.mode == "replay"
        agent = self._known("agent", "nop" if replays else task.agent.name, self._agents, "agent.name")
        if agent.uses_model and cell.model is None:
            raise ConfigError(
                f"the agent {task.agent.name} needs a model: "
                f"set agent.model in the bench file of {plan.bench.directory}, or pass --lemans-model"
            )
        name = task.environment.backend
        if name not in self._built_backends:
            self._built_backends.setdefault(name, self._known("backend", name, self._backends, "environment.backend")())
        runs, revision = plan.options.runs_directory, plan.revision
        if task.commit and not (revision and revision.commit == task.commit):
            revision = Revision(commit=task.commit, dirty=None)
        context = RunContext(
            run_id=plan.run_id,
            runs_directory=runs,
            revision=revision,
            gateway=GatewayClient(plan.gateway_address) if plan.gateway_address else None,
            host_paths=plan.options.host_paths,
            hidden_paths=(*plan.bench.source_directories, runs, *plan.hidden),
            host_variables=plan.options.host_variables,
            trusts_compose=plan.options.trusts_compose,
            progress=self._link.tell,
            shared_budget=plan.shared_budget if cell.is_paid else None,
            scratch=plan.scratch,
        )
        return TrialRequest(task, cell.model, cell.attempt, agent, self._built_backends[name], context, cell.restart)

    @cached_property
    def _agents(self) -> Mapping[str, type[Agent]]:
        return merged(builtin_agents(), self._hook.pytest_lemans_agents())

    @cached_property
    def _backends(self) -> Mapping[str, type[Backend]]:
        return merged(builtin_backends(), self._hook.pytest_lemans_backends())

    def _known(self, kind: str, name: str, known: Mapping[str, Any], key: str) -> Any:
        if name not in known:
            raise ConfigError(
                f"unknown {kind} {name!r}. Give --lemans-{kind}, or {key} in the bench file of "
                f"{self._plan.bench.directory}, one of: {listed(known, most=50)}"
            )
        return known[name]


def _kind(cell: Cell) -> tuple[object, ...]:
    """Cells that one check speaks for. A probe or a mutant has its task's name, and steps with needs of their own."""
    return cell.place, id(cell.task.steps), cell.task.environment.backend
