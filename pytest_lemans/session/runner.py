"""Turns a cell into a trial, in whichever process is to run it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import pytest

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.agents.registry import builtin_agents
from pytest_lemans.errors import ConfigError, LemansError, UnsupportedError
from pytest_lemans.gateway.client import GatewayClient
from pytest_lemans.results.room import await_room
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.sandboxes.labels import RUN, TRIAL
from pytest_lemans.sandboxes.protocol import Backend
from pytest_lemans.sandboxes.registry import builtin_backends
from pytest_lemans.sandboxes.sweep import sweep
from pytest_lemans.session.budget import Budget, NotLaunched
from pytest_lemans.session.extensions import merged
from pytest_lemans.session.grid import Cell, listed
from pytest_lemans.session.plan import Plan
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.request import RunContext, TrialRequest


class Runner:
    def __init__(self, config: pytest.Config, plan: Plan, progress: Callable[[str], None]) -> None:
        self._hook = config.hook
        self._plan = plan
        self.progress = progress
        self._built_backends: dict[str, Backend] = {}
        self.budget = None if plan.options.max_cost is None else Budget(plan, plan.options.max_cost)

    def run(self, cell: Cell) -> StoredTrial:
        """The cell's stored trial under a resume, or else its last try.

        Raises `NotLaunched` or `UnsupportedError` if it has neither.
        """
        plan = self._plan
        if directory := plan.reused.get(cell.nodeid):
            return StoredTrial(directory, directory.load())
        if reason := plan.unsupported(cell):
            raise UnsupportedError(reason)
        while True:
            try:
                trial = self._try(cell)
            except (NotLaunched, UnsupportedError):
                if not (tries := plan.tries(cell)):
                    raise
                return StoredTrial(tries[-1], tries[-1].load())
            if not plan.wants_another_try(cell, trial.result):
                return trial

    def _try(self, cell: Cell) -> StoredTrial:
        await_room([self._plan.options.runs_directory, self._plan.journal.folder])
        budget = self._budget_of(cell)
        try:
            if budget:
                budget.reserve(cell)
            return run_trial(self.request(cell), on_start=lambda directory: self._plan.journal.record(cell, directory))
        finally:
            if budget:
                budget.release(cell)

    def _budget_of(self, cell: Cell) -> Budget | None:
        return self.budget if self.budget and self.budget.covers(cell) else None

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
        if agent is None or not agent.uses_model or (cell.restart and not cell.restart.needs_agent(cell.task)):
            return False
        try:
            return agent(cell.task.agent, cell.model).uses_gateway
        except ConfigError:
            # The check before the first trial reports it.
            return False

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
            self._built_backends[name] = self._known("backend", name, self._backends, "environment.backend")()
        runs = plan.options.runs_directory
        budget = self._budget_of(cell)
        context = RunContext(
            run_id=plan.run_id,
            runs_directory=runs,
            revision=plan.revision,
            gateway=GatewayClient(plan.gateway_address) if plan.gateway_address else None,
            host_paths=plan.options.host_paths,
            hidden_paths=(*plan.bench.source_directories, runs, *plan.hidden),
            host_variables=plan.options.host_variables,
            progress=self.progress,
            purse=budget.purse if budget else None,
        )
        return TrialRequest(task, cell.model, cell.attempt, agent, self._built_backends[name], context, cell.restart)

    @cached_property
    def _agents(self) -> dict[str, type[Agent]]:
        return merged(builtin_agents(), self._hook.pytest_lemans_agents())

    @cached_property
    def _backends(self) -> dict[str, type[Backend]]:
        return merged(builtin_backends(), self._hook.pytest_lemans_backends())

    def _known(self, kind: str, name: str, known: Mapping[str, Any], key: str) -> Any:
        if name not in known:
            raise ConfigError(
                f"unknown {kind} {name!r}. Give --lemans-{kind}, or {key} in the bench file of "
                f"{self._plan.bench.directory}, one of: {listed(known, most=50)}"
            )
        return known[name]
