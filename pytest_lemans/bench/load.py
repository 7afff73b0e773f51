"""A bench on disk to a frozen Bench."""

import os
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import TypeVar, get_args

from pytest_lemans.bench.config import Config, ConfigReader, absent_config
from pytest_lemans.bench.digests import Hasher
from pytest_lemans.bench.locate import (
    INSTRUCTION,
    TASK_TOML,
    bench_around,
    bench_file,
    find_bench,
    holds_toml_tasks,
    is_toml_task,
)
from pytest_lemans.bench.problems import Problems, shown
from pytest_lemans.bench.reader import TaskReader
from pytest_lemans.bench.task import (
    AgentSettings,
    AgentTerms,
    Bench,
    EnvironmentSettings,
    Isolation,
    Network,
    Overrides,
    Task,
    VerifierSettings,
)
from pytest_lemans.bench.values import parse_host_entry
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.model import REFERENCE_AGENTS


def load_bench(path: Path, overrides: Overrides = Overrides()) -> Bench:  # noqa: B008 (it is frozen)
    """Read the bench at `path`, its folder or a file in it. One ConfigError reports all that is wrong."""
    _check(overrides)
    problems = Problems()
    path = Path(os.path.abspath(path))
    directory = _directory(path)
    alone = _is_lone_task(directory)
    if alone:
        file = bench_file(bench_around(directory.parent)) or bench_file(directory)
    else:
        file = _bench_file(path, directory, problems)
    if file is None and (above := bench_file(find_bench(directory) or directory)):
        problems.warn(above, "", "its agent and limits do not apply to this run; to have them, name its folder")
    hasher = Hasher(problems)
    configs = ConfigReader(hasher, problems)
    config = configs.read(file) if file else absent_config(directory)
    reader = TaskReader(config, overrides, configs, hasher, problems)
    reader.report_faults(config)

    folder = directory if alone else config.own.tasks or directory / "tasks"
    directories = [directory] if alone else _tasks_of(config, folder, problems, has_file=file is not None)
    tasks = tuple(_with_network_flags(task, overrides) for each in directories if (task := reader.read(each)))
    _require_distinct_names(tasks, problems)
    _check_model_keys(
        config, [each for each in configs.configs if each.file.parent in directories], overrides, problems
    )
    problems.raise_errors()

    sources = {directory, folder, *reader.linked_folders, *filter(os.path.islink, directories)}
    inherited = {path for each in configs.configs for path in (each.file.parent, each.verification)}
    sources |= inherited.difference(directories)
    return Bench(
        directory=directory,
        tasks=tasks,
        models=tuple(dict.fromkeys(overrides.models or config.settings.agent.model)),
        source_directories=_outermost(sources),
        warnings=problems.warnings(),
        notices=problems.notices(),
        variants={
            name: tuple(dict.fromkeys(overrides.models or config.agent(name).model))
            for name in (() if overrides.agent in REFERENCE_AGENTS else config.variants)
        },
    )


Phase = TypeVar("Phase", AgentSettings, AgentTerms, EnvironmentSettings, VerifierSettings)


def _with_network_flags(task: Task, overrides: Overrides) -> Task:
    """In one place, since they hold for either format and in every step."""

    def changed(phase: Phase) -> Phase:
        network: Network = phase.network
        if isinstance(phase, AgentSettings | AgentTerms) and overrides.network and overrides.network != network.mode:
            network = Network(overrides.network)
        if network.mode == "public":
            network = Network("public", (*network.hosts, *overrides.private_hosts))
        return replace(phase, network=network)

    def grading(verifier: VerifierSettings) -> VerifierSettings:
        return replace(changed(verifier), environment=verifier.environment and changed(verifier.environment))

    if not overrides.network and not overrides.private_hosts:
        return task
    return replace(
        task,
        environment=changed(task.environment),
        agent=changed(task.agent),
        variants={name: changed(agent) for name, agent in task.variants.items()},
        verifier=grading(task.verifier),
        steps=tuple(
            replace(step, agent=step.agent and changed(step.agent), verifier=step.verifier and grading(step.verifier))
            for step in task.steps
        ),
    )


def _check(overrides: Overrides) -> None:
    if overrides.isolation not in (None, *get_args(Isolation)):
        raise ConfigError(
            f"--lemans-isolation: {overrides.isolation!r} is not a choice; use `sealed`, `fresh` or `shared`"
        )
    if overrides.network not in (None, "none", "public"):
        raise ConfigError(f"--lemans-network: {overrides.network!r} is not a choice; use `none` or `public`")
    for host in overrides.private_hosts:
        try:
            parse_host_entry(host)
        except ValueError as error:
            raise ConfigError(f"--lemans-private-host: {error}") from None
    if (overrides.max_output_tokens or 0) < 0:
        raise ConfigError("--lemans-max-output-tokens: the count is negative; use 0 to leave it to the provider")


def _directory(path: Path) -> Path:
    if not os.path.exists(path):
        raise ConfigError(f"{shown(path)}: no such file or folder; name the folder that holds bench.yml")
    return path if path.is_dir() else path.parent


def _is_lone_task(directory: Path) -> bool:
    """A task.toml with nothing else of a task beside it is a broken task, unless a bench is there."""
    if is_toml_task(directory):
        return True
    return os.path.isfile(directory / TASK_TOML) and not bench_file(directory) and not _is_plain_bench(directory)


def _is_plain_bench(directory: Path) -> bool:
    return holds_toml_tasks(directory) or holds_toml_tasks(directory / "tasks")


def _bench_file(path: Path, directory: Path, problems: Problems) -> Path | None:
    """None for a plain folder of tasks that have a task.toml."""
    file = bench_file(directory)
    if file is None:
        # The limits in the file beside a `tasks` folder must not be lost by naming that folder.
        if _is_plain_bench(directory) and not bench_file(bench_around(directory)):
            return None
        above = find_bench(directory)
        fix = f"did you mean {shown(above)}?" if above else "create one, or name the folder that holds it"
        raise ConfigError(f"{shown(directory)}: there is no bench.yml or bench.yaml here; {fix}")
    for other in (path, directory / "bench.yml"):
        if other != file and other.suffix in (".yml", ".yaml") and other.is_file():
            problems.warn(other, "", f"the bench is read from {file.name}, not from this file; give it its own folder")
    return file


def _tasks_of(config: Config, folder: Path, problems: Problems, *, has_file: bool) -> list[Path]:
    """Those in `folder` and, unless the bench file names that, those with a task.toml in the bench's own."""
    inside = _task_directories(folder, problems)
    if config.own.tasks:
        if not os.path.isdir(folder):
            message = f"{shown(folder)} is not a folder, so there are no tasks; check the path"
            problems.warn(config.file, "tasks", message)
        return inside
    beside = [each for each in _task_directories(folder.parent, problems) if os.path.isfile(each / TASK_TOML)]
    if folder in beside:
        return beside
    if has_file:
        return beside + inside
    for each in inside:
        if os.path.isfile(each / INSTRUCTION) and not os.path.isfile(each / TASK_TOML):
            problems.error(each, "", f"the task has no {TASK_TOML}; add one, or a bench.yml beside {shown(folder)}")
    return beside + [each for each in inside if os.path.isfile(each / TASK_TOML)]


def _task_directories(folder: Path, problems: Problems) -> list[Path]:
    try:
        names = sorted(os.listdir(folder), key=lambda name: (os.fsencode(unicodedata.normalize("NFC", name)), name))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        problems.unreadable(folder, error)
        return []
    # Tools leave folders such as .git and __pycache__ among the tasks.
    paths = (folder / name for name in names if name not in ("__pycache__", "__MACOSX"))
    return [
        path
        for path in paths
        if os.path.isdir(path)
        and (not path.name.startswith(".") or os.path.isfile(path / INSTRUCTION) or is_toml_task(path))
    ]


def _check_model_keys(bench: Config, of_tasks: list[Config], overrides: Overrides, problems: Problems) -> None:
    """An entry for no model is an error wherever a model of the run has none, since it may be meant for that one."""
    variants = (None, *bench.variants)
    named = {*overrides.models, *(model for name in variants for model in bench.agent(name).model)}
    known = named | {model.partition("#")[0] for model in named}
    seen = set()
    for config, variant, table in product((bench, *of_tasks), variants, ("prices", "concurrency")):
        entries = getattr(config.agent(variant), table)
        models = () if overrides.agent in REFERENCE_AGENTS else overrides.models or bench.agent(variant).model
        lacking = [model for model in models if entries.keys().isdisjoint((model, model.partition("#")[0]))]
        for key in entries:
            if lacking and key not in known and (table, key) not in seen:
                seen.add((table, key))
                nearest = get_close_matches(key, lacking, n=1, cutoff=0)[0]
                message = f"no model of this run has that name; write `{nearest}`, or add the model to `agent.model`"
                problems.error(config.file, f"agent.{table}.{key}", message)


def _require_distinct_names(tasks: Iterable[Task], problems: Problems) -> None:
    named: dict[str, Task] = {}
    for task in tasks:
        first = named.setdefault(task.name, task)
        if first is not task:
            message = f"`{task.name}` is also the name of {shown(first.directory)}; give each task its own"
            problems.error(task.instruction_file, "name", message)


def _outermost(folders: Iterable[Path]) -> tuple[Path, ...]:
    """The real paths of those that exist, without any that lies inside another."""
    kept: list[Path] = []
    for folder in sorted({Path(os.path.realpath(folder)) for folder in folders if os.path.isdir(folder)}):
        if not kept or not folder.is_relative_to(kept[-1]):
            kept.append(folder)
    return tuple(kept)
