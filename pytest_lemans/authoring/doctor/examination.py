"""Examines the bench, the backends, the agents and the models, in that order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_lemans.authoring.doctor.backends import BackendTest
from pytest_lemans.authoring.doctor.diagnosis import Diagnosis
from pytest_lemans.authoring.doctor.models import examine_agents
from pytest_lemans.authoring.doctor.support import without_skipped
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.locate import find_bench
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Bench, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.session.embedded import known_parts
from pytest_lemans.text import listed


def examine(
    path: Path | None,
    chosen: Sequence[str],
    required: Sequence[Path],
    say: Callable[[str], None],
    host_variables: tuple[str, ...] = (),
) -> Iterator[Diagnosis]:
    """Each diagnosis as soon as it is known. `say` is told of work that is slow or costs money, before it starts."""
    agents, backends = known_parts(required, path and find_bench(path))
    if unknown := set(chosen) - backends.keys():
        raise ConfigError(f"unknown backend {listed(unknown)}; give --backend one of: {listed(backends, most=50)}")
    bench, diagnoses = _load(path)
    yield from diagnoses
    if bench:
        bench, diagnoses = without_skipped(bench, agents, backends, chosen, host_variables)
        yield from diagnoses

    needed = set(chosen) or {task.environment.backend for task in (bench.tasks if bench else ())}
    for name in sorted(needed - backends.keys()):
        fix = f"Set environment.backend to one of {listed(backends, most=50)}, or load its extension with --require."
        yield Diagnosis(f"backend {name}", "FAILED", f"There is no such backend. {fix}")
    states = set()
    for name in sorted(set(chosen) or backends, key=lambda name: (name not in needed, name != "local", name)):
        tasks = [task for task in (bench.tasks if bench else ()) if chosen or task.environment.backend == name]
        diagnosis = BackendTest(name, backends[name], bench, [_on(name, task) for task in tasks], say).run()
        if name in needed and diagnosis.state == "not set up":
            diagnosis = replace(diagnosis, state="FAILED")
        elif name not in needed and bench and diagnosis.state == "FAILED":
            diagnosis = replace(diagnosis, state="warning", detail=f"{diagnosis.detail}\nThe bench does not use it.")
        states.add(diagnosis.state)
        yield diagnosis
    if not needed and states == {"not set up"}:
        yield Diagnosis("backends", "FAILED", "None is set up, and a bench needs one. Apply one of the fixes above.")
    if bench:
        yield from examine_agents(bench, agents)


def _load(path: Path | None) -> tuple[Bench | None, list[Diagnosis]]:
    if path is None:
        return None, [Diagnosis("bench", "note", "There is none here. To check keys and prices, give --bench DIR.")]
    try:
        bench = load_bench(path)
    except ConfigError as error:
        return None, [Diagnosis("bench", "FAILED", str(error))]
    count = len(bench.tasks)
    if count:
        loaded = Diagnosis("bench", "ok", f"{shown(bench.directory)} has {count} task{'s' * (count > 1)}.")
    else:
        loaded = Diagnosis("bench", "FAILED", f"{shown(bench.directory)} has no tasks. Add one with `lemans new NAME`.")
    return bench, [loaded, *(Diagnosis("bench", "warning", warning) for warning in bench.warnings)]


def _on(backend: str, task: Task) -> Task:
    return replace(task, environment=replace(task.environment, backend=backend))
