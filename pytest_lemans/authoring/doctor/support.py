"""Finds the tasks that a run would skip, so that they fail no other diagnosis."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_lemans.agents.nop import NopAgent
from pytest_lemans.agents.protocol import Agent
from pytest_lemans.authoring.doctor.diagnosis import Diagnosis
from pytest_lemans.bench.task import Bench, Task
from pytest_lemans.errors import ConfigError, UnsupportedError
from pytest_lemans.sandboxes.protocol import Backend
from pytest_lemans.trial.preflight import preflight
from pytest_lemans.trial.request import RunContext, TrialRequest
from pytest_lemans.trial.variables import require


def without_skipped(
    bench: Bench,
    agents: Mapping[str, type[Agent]],
    backends: Mapping[str, type[Backend]],
    chosen: Sequence[str],
    host_variables: tuple[str, ...],
) -> tuple[Bench, list[Diagnosis]]:
    run = RunContext("doctor", Path(), hidden_paths=bench.source_directories, host_variables=host_variables)
    model = next(iter(bench.models), None)
    built: dict[str, Backend] = {}
    kept, diagnoses = [], []

    def refusal(task: Task, name: str) -> str | None:
        # Any other fault is for the diagnosis of the backend or the agent.
        with suppress(Exception):
            agent = agents[task.agent.name] if model or not agents[task.agent.name].uses_model else NopAgent
            if name not in built:
                built[name] = backends[name]()
            there = replace(task, environment=replace(task.environment, backend=name))
            try:
                preflight(TrialRequest(there, model, 1, agent, built[name], run))
            except UnsupportedError as error:
                return str(error)
        return None

    for task in bench.tasks:
        reasons = (refusal(task, name) for name in chosen or [task.environment.backend])
        if reason := task.unsupported or next(filter(None, reasons), None):
            diagnoses.append(Diagnosis(f"task {task.name}", "warning", f"It will be skipped: {reason}"))
            continue
        kept.append(task)
        try:
            require([task.environment.variables, *(task.during(step).verifier.variables for step in task.steps)], run)
        except ConfigError as error:
            diagnoses.append(Diagnosis(f"task {task.name}", "FAILED", str(error)))
    return replace(bench, tasks=tuple(kept)), diagnoses
