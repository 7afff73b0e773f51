"""The agent's turn."""

import json
import math
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from pytest_lemans.agents.protocol import Agent, AgentContext, AgentResponse
from pytest_lemans.agents.reference import OracleAgent
from pytest_lemans.bench.task import Network, Task
from pytest_lemans.errors import AccountingError, ConfigError, GatewayError, SandboxError
from pytest_lemans.gateway.client import Grant, GrantReport, SharedBudget
from pytest_lemans.gateway.traffic import TRAFFIC
from pytest_lemans.gateway.trajectory import trajectory_of
from pytest_lemans.reports.actions import side_conversations
from pytest_lemans.results.ledger import Spend, append_spend, presumed_cost, read_spend, reserve_for, usage_of
from pytest_lemans.results.model import Outcome
from pytest_lemans.sandboxes.egress.rules import unreached_hosts
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, TIMEOUT_EXIT_CODE, ExecResult, Sandbox, limit_storage
from pytest_lemans.text import counted, one_line
from pytest_lemans.trial.commands import FOR_EVER, TaskSandbox
from pytest_lemans.trial.environment import Trial
from pytest_lemans.trial.queue import LOOK_SECONDS, Place
from pytest_lemans.trial.record import TrialFailure, TrialRecord, outcome, outcome_of, store_artifacts
from pytest_lemans.trial.request import Stage, TrialRequest, with_server_variables
from pytest_lemans.trial.workspace import Workspace
from pytest_lemans.trial.wrecking import Command, commands_in
from pytest_lemans.waiting import in_background, wait_awake

# The agent's time limit, enforced by the harness.

_MOST_HOSTS = 20
_REPLAY_PATIENCE = 10
_FRESH_FOR = 1.0
"""Seconds for which the gateway's answer is reused, since a turn reads the clock several times."""


class AgentClock:
    """Stands still while the gateway waits for the provider to take calls again, and while a command is queued."""

    def __init__(self, limit: float, grant: Grant | None, place: Place) -> None:
        self._limit = limit or float("inf")
        self._grant = grant
        self._place = place
        self._started = self._asked = self._now()
        self._waited = 0.0

    def elapsed(self) -> float:
        now = self._now()
        # Time is never up on an old answer.
        nearly_up = now - self._started - self._waited > self._limit - 1
        if self._grant and (nearly_up or now - self._asked > _FRESH_FOR):
            self._asked = now
            # A gateway that has gone shows in the agent's next call.
            with suppress(GatewayError):
                self._waited = max(self._waited, self._grant.waited())
        return self._now() - self._started - self._waited

    def remaining(self) -> float:
        return self._limit - self.elapsed()

    def _now(self) -> float:
        return time.monotonic() - self._place.waited


class AgentSandbox:
    """The sandbox as an agent gets it: no command outlasts the clock, and nothing works after `stop`."""

    def __init__(
        self, sandbox: TaskSandbox, clock: AgentClock, kill_agent_processes: Callable[[], None], network: Network
    ) -> None:
        self._network = network
        self._refused_before = set(sandbox.refused_hosts())
        self._unreached: dict[str, None] = {}
        self._kill_agent_processes = kill_agent_processes
        self._sandbox = sandbox
        self._clock = clock
        self._stopped = False
        self.ran_out_of_time = False
        self.commands: list[Command] = []
        """Without programs that call the model themselves, which cannot be run again."""
        self.ran_a_program = False

    @property
    def image_id(self) -> str | None:
        return self._sandbox.image_id

    def exec(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
    ) -> ExecResult:
        with self._sandbox.place.command():
            return self._exec(command, timeout, env, cwd, user)

    def _exec(
        self, command: str, timeout: float, env: Mapping[str, str] | None, cwd: str | None, user: str | None
    ) -> ExecResult:
        remaining = self._clock.remaining()
        if remaining <= 0:
            self.ran_out_of_time = True
            return ExecResult(TIMEOUT_EXIT_CODE, "", 0, timed_out=True)
        run = partial(self._open().exec, command, env=env, cwd=cwd, user=user)
        if timeout == math.inf:
            self.ran_a_program = True
            return self._until_out_of_time(partial(run, timeout=FOR_EVER))
        began = time.monotonic()
        try:
            result = run(timeout=min(timeout, remaining))
        finally:
            patience = 2 * (time.monotonic() - began) + _REPLAY_PATIENCE
            self.commands.append(Command(command, min(timeout, patience), env, cwd, user))
        self.ran_out_of_time |= result.timed_out and remaining <= timeout
        self.read_complaints(result.output)
        return result

    def read_complaints(self, output: str) -> None:
        """A sandbox that is on no network at all asks no proxy, so only its programs know what they were refused."""
        if len(self._unreached) < _MOST_HOSTS:
            self._unreached |= dict.fromkeys(unreached_hosts(output, self._network))

    def refused_to_the_agent(self) -> list[str]:
        return [*(host for host in self.refused_hosts() if host not in self._refused_before), *self._unreached]

    def _until_out_of_time(self, command: Callable[[], ExecResult]) -> ExecResult:
        """The clock may stand still while the command runs, so no timeout can be set in advance."""
        running = in_background(command)
        while not running.done() and (remaining := self._clock.remaining()) > 0:
            wait([running], min(remaining, 60))
        if running.done():
            return running.result()
        self.ran_out_of_time = True
        while not running.done() and not self._stopped:
            self._kill_agent_processes()
            wait([running], 2)
        return replace(running.result(), exit_code=TIMEOUT_EXIT_CODE, timed_out=True)

    def upload(self, archive: IO[bytes], directory: str) -> None:
        self._open().upload(archive, directory)

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        self._open().download(directory, archive, limit=limit)

    def switch_network(self, policy: Network) -> None:
        raise SandboxError("an agent cannot change its network; set agent.environment.network")

    def refused_hosts(self) -> list[str]:
        return self._sandbox.refused_hosts()

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        return self._open().listen(serve)

    def stop(self) -> None:
        self._stopped = True

    def _open(self) -> Sandbox:
        if self._stopped:
            raise SandboxError("the agent's phase is over")
        return self._sandbox


# Lets the agent work on one step, within its limits, and stores what it hands back.

GRACE_SECONDS = 15.0
"""How long an agent that is out of time gets to hand back its trajectory."""
_OVER_BUDGET = "the run's budget (--lemans-max-cost) is spent"


class AgentTurns:
    """An agent's part in a trial: one turn for each step."""

    def __init__(self, request: TrialRequest) -> None:
        self._agent = request.agent(request.task.agent, request.model)
        self.commands: dict[int, list[Command]] = {}
        """What it has run, by the number of the step."""

    def install(self, workspace: Workspace) -> None:
        self._agent.install(workspace.trial.task, workspace.trial.acting(workspace.sandbox))

    def begin(self, trial: Trial) -> None:
        """Called when the sandbox is ready."""

    def is_settled(self, stage: Stage) -> bool:
        """Whether the step needs no grade."""
        return False

    def take(self, workspace: Workspace, stage: Stage, history: str | None = None) -> Outcome:
        """Work on the step, and store the work. Returns a scored outcome, or raises."""
        record, place = workspace.trial.record, workspace.trial.request.place
        try:
            with record.phase(stage.agent_name("agent"), "agent_error"):
                try:
                    limit_storage(workspace.sandbox)
                    commands = self.commands[stage.number] = []
                    place.step_aside()
                    ending = run_agent(self._agent, workspace, stage, history, commands.extend)
                except Exception:
                    # What was paid for is kept even when it cannot be graded.
                    with suppress(TrialFailure):
                        workspace.close(stage)
                    raise
                workspace.close(stage)
                if commands:
                    # A sealed grading asks nothing of this sandbox, and would pass over a last command that broke it.
                    workspace.sandbox.exec(":", cwd="/")
        except BaseException as error:
            record.add_step(stage, outcome_of(error))
            raise
        record.add_step(stage, ending)
        # Only now, or the agent's processes would work on while it queues.
        place.hand_over()
        return ending


def run_agent(
    agent: Agent,
    workspace: Workspace,
    stage: Stage,
    history: str | None = None,
    note: Callable[[list[Command]], None] = lambda commands: None,
) -> Outcome:
    """Returns a scored outcome, or raises. `history` is the conversation to go on with, if any."""
    trial = workspace.trial.during(stage.step)
    request, record, settings = trial.request, trial.record, trial.task.agent
    shared_budget = request.run.shared_budget
    if shared_budget and shared_budget.left() <= 0:
        raise TrialFailure("cancelled", _OVER_BUDGET)
    spends = read_spend(record.ledger)
    # An agent need not subclass `Agent`.
    is_recorded = agent.uses_gateway and not getattr(agent, "keeps_history", False)
    traffic = record.directory.path / stage.agent_name(TRAFFIC) if is_recorded else None
    recovered_turns = sum(spend.turns for spend in spends if spend.step == stage.number)
    if is_recorded and 0 < settings.step_limit <= recovered_turns:
        _store(record, stage, AgentResponse(raw_result=history))
        return outcome("step_limit_reached", "the recovered conversation had used all its turns")
    turns = settings.step_limit and max(settings.step_limit - recovered_turns, 1)
    cost_limit = _left(settings.cost_limit, spends)
    grant = _grant(request, record, stage, cost_limit, turns, traffic) if agent.uses_gateway else None
    clock = AgentClock(settings.timeout, grant, request.place)
    variables = stage.step.solution_variables if isinstance(agent, OracleAgent) else {}
    sandbox = trial.acting(workspace.sandbox, settings.user, variables)
    limited = AgentSandbox(sandbox, clock, workspace.kill_agent_processes, settings.network)
    context = AgentContext(
        task=with_server_variables(request.task, request.run),
        step=stage.step,
        sandbox=limited,
        session_id=_session_id(record, stage),
        elapsed=clock.elapsed,
        journal=lambda entry: record.directory.append_json(stage.agent_name("agent.history.jsonl"), entry),
        grant=grant,
        cost_limit=_left(settings.cost_limit, [spend for spend in spends if spend.step < stage.number]),
        history=history,
    )
    work = in_background(lambda: agent.run(context))
    try:
        while not work.done() and (patience := clock.remaining() + GRACE_SECONDS) > 0:
            if not wait_awake(work, min(patience, LOOK_SECONDS)):
                request.place.look_between_commands()
    except BaseException:
        limited.stop()
        if grant:
            wait([in_background(grant.close)], 1)
        raise

    # Closing waits for a model call in flight, so the agent may only now be able to return.
    closing = in_background(grant.close) if grant else None
    if closing:
        wait_awake(closing)
    wait_awake(work, GRACE_SECONDS if grant else 0)
    limited.stop()
    note(limited.commands)
    own_spends = read_spend(record.ledger)[len(spends) :]
    if closing and closing.exception() and shared_budget:
        _reserve_for_last_call(shared_budget, own_spends)
    if not work.done():
        response, error = AgentResponse("agent_timeout", "the agent did not stop by itself"), None
    else:
        response = AgentResponse() if (error := work.exception()) else work.result()
    if closing and not closing.exception():
        response = replace(response, notes={**response.notes, **closing.result().notes})
        if stopped := _ended_by_a_limit(response, error, closing.result()):
            response, error = stopped, None
    if shared_budget and response.usage:
        shared_budget.add(response.usage.known_cost)
    recorded = _recorded(traffic, request, stage, response.notes, own_spends) if traffic else None
    _store(record, stage, replace(response, trajectory=response.trajectory or recorded) if recorded else response)
    trajectory = recorded or response.trajectory or {}
    # The commands of an agent that runs inside the sandbox show only here.
    if limited.ran_a_program:
        note(commands_in(trajectory, settings.exec_timeout, trial.task.environment.workdir))
    if error:
        if closing:
            _heed(record, closing.result())
        raise error
    limited.read_complaints(_outputs_in(trajectory))
    refused = [*(record.result.refused_hosts or ()), *limited.refused_to_the_agent()]
    record.result.refused_hosts = list(dict.fromkeys(refused))[:_MOST_HOSTS] or None
    if response.stops_run:
        raise ConfigError(response.detail)
    if closing:
        _heed(record, closing.result())
        if limited.ran_out_of_time or response.outcome == "agent_timeout":
            _require_fair_timeout(closing.result(), settings.timeout, recovering=history is not None)
    return _settle(record, response, limited.ran_out_of_time, settings.cost_limit)


def _ended_by_a_limit(
    response: AgentResponse, error: BaseException | None, report: GrantReport
) -> AgentResponse | None:
    """An agent that the gateway stops may take that for any kind of failure, or for none."""
    ending = report.ending
    if not ending or ending.reason not in ("step_limit", "cost_limit") or response.outcome == "accounting_error":
        return None
    if error and (not isinstance(error, Exception) or isinstance(error, SandboxError | ConfigError | AccountingError)):
        return None
    return replace(response, outcome=ending.outcome, detail=ending.message)


def _recorded(
    traffic: Path, request: TrialRequest, stage: Stage, notes: Mapping[str, str], spends: list[Spend]
) -> dict[str, Any] | None:
    """The trajectory of the calls that the gateway answered."""
    try:
        content = traffic.read_bytes()
    except FileNotFoundError:
        return None
    return trajectory_of(
        content,
        agent=request.task.agent.name,
        version=one_line(notes.get("version", "")) or "unknown",
        model=request.model,
        instruction=stage.step.instruction,
        answered=usage_of(spend for spend in spends if spend.turns),
    )


def _outputs_in(trajectory: Mapping[str, Any]) -> str:
    steps = (step for each in (trajectory, *side_conversations(trajectory)) for step in each.get("steps") or ())
    return json.dumps([step.get("observation") for step in steps], ensure_ascii=False, default=str)


def _left(cost_limit: float | None, spends: list[Spend]) -> float | None:
    return max(cost_limit - presumed_cost(spends), 0) if cost_limit else None


def _reserve_for_last_call(shared_budget: SharedBudget, spends: list[Spend]) -> None:
    """A gateway that died told the shared budget nothing of the call that it had in flight."""
    shared_budget.add(0, reserve_for(spends) - reserve_for([spend for spend in spends if not spend.in_flight]))


def _require_fair_timeout(report: GrantReport, timeout: float, *, recovering: bool) -> None:
    """Raises if it was the provider that used up the time."""
    if report.ending and report.ending.reason == "provider":
        raise TrialFailure("agent_error", report.ending.message)
    if report.stalled:
        raise TrialFailure("agent_error", "the time ran out while the provider stalled on a call")
    # A recovered conversation may have used up its time before its first call.
    if (not report.turns and not recovering) or (report.first_turn_after or 0) >= timeout > 0:
        raise TrialFailure("agent_error", f"the model's first reply did not come within agent.timeout ({timeout:g} s)")


def _grant(
    request: TrialRequest, record: TrialRecord, stage: Stage, cost_limit: float | None, turns: int, traffic: Path | None
) -> Grant:
    if not request.run.gateway or not request.model:
        raise GatewayError("this agent needs a model, and the run has no gateway for one")
    settings = request.task.agent
    return request.run.gateway.grant(
        model=request.model,
        prices=settings.prices_of(request.model),
        cost_limit=cost_limit,
        max_output_tokens=settings.max_output_tokens,
        ledger=record.ledger,
        step=stage.number,
        step_limit=turns,
        traffic=traffic,
        shared_budget=request.run.shared_budget,
    )


def _heed(record: TrialRecord, report: GrantReport) -> None:
    """What the gateway saw outranks what the agent made of it."""
    if report.waited:
        record.result.provider_wait = round((record.result.provider_wait or 0) + report.waited, 3)
    if report.fatal:
        raise ConfigError(report.fatal)
    if report.over_budget:
        raise TrialFailure("cancelled", _OVER_BUDGET)
    if report.uncounted:
        raise AccountingError(report.uncounted)


def _session_id(record: TrialRecord, stage: Stage) -> str:
    return f"{record.result.trial}.{stage.number}" if stage.multistep else record.result.trial


def _store(record: TrialRecord, stage: Stage, response: AgentResponse) -> None:
    if usage := response.usage:
        append_spend(record.ledger, Spend.of(usage, stage.number))
    if response.notes:
        notes = {one_line(name, 50): one_line(note, 300) for name, note in response.notes.items()}
        record.result.agent_notes = (record.result.agent_notes or {}) | notes
    if response.trajectory is not None:
        trajectory = {**response.trajectory, "session_id": _session_id(record, stage)}
        record.directory.write_json(stage.agent_name("trajectory.json"), trajectory)
    if response.raw_result is not None:
        record.directory.write(stage.agent_name("agent.result.json"), response.raw_result)
    store_artifacts(record, {stage.agent_name(name): content for name, content in response.artifacts.items()})


def _settle(record: TrialRecord, response: AgentResponse, ran_out_of_time: bool, cost_limit: float | None) -> Outcome:
    ending = outcome(response.outcome, response.detail)
    if not ending.scored:
        raise TrialFailure(ending.name, ending.detail)
    if response.usage and response.usage.cost_usd is None:
        raise AccountingError(f"some of the spend on {record.result.model} has no price; set agent.prices for it")
    if cost_limit and record.usage().known_cost > cost_limit:
        return outcome("cost_ceiling_reached", ending.detail)
    if ran_out_of_time and ending.name == "completed":
        return outcome("agent_timeout", ending.detail)
    return ending


# Tells the user which hosts agents were refused, and how to allow them.

_MOST_HOSTS_SHOWN = 5
_MOST_POLICIES_SHOWN = 3


def refusal_lines(trials: Iterable[tuple[Task, Sequence[str]]]) -> list[str]:
    """From the hosts that each trial's agent was refused. The commonest come first."""
    groups: dict[tuple[bool, Network], list[Sequence[str]]] = defaultdict(list)
    for task, refused in trials:
        groups[task.verifier.by_reward_file, task.agent.network].append(refused)
    lines = []
    for (is_toml, network), group in list(groups.items())[:_MOST_POLICIES_SHOWN]:
        counts = Counter(one_line(host, 100) for refused in group for host in refused)
        hosts = [host for host, _ in counts.most_common(_MOST_HOSTS_SHOWN)]
        more = f" and {len(counts) - len(hosts)} more" if len(counts) > len(hosts) else ""
        wanted = json.dumps(list(dict.fromkeys([*network.hosts, *hosts])))
        mode = "public" if network.mode == "public" else "allowlist"
        if not is_toml:
            fix = f"in bench.yml, under `agent`: environment: {{network: {{mode: {mode}, hosts: {wanted}}}}}"
        elif mode == "public":
            fix = "with " + " ".join(f"--lemans-private-host {host}" for host in hosts)
        else:
            fix = f'in task.toml, under [agent]: network_mode = "allowlist" and allowed_hosts = {wanted}'
        lines.append(
            f"in {counted(len(group), 'trial')} the agent was refused {', '.join(hosts)}{more}; allow that {fix}"
        )
    return lines
