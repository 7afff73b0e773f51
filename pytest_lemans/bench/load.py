"""A bench on disk to a frozen Bench."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from pytest_lemans.bench.config import ConfigReader
from pytest_lemans.bench.digests import Hasher
from pytest_lemans.bench.locate import INSTRUCTION, bench_file, find_bench
from pytest_lemans.bench.problems import Problems, shown
from pytest_lemans.bench.reader import TaskReader
from pytest_lemans.bench.task import Bench, Isolation, Overrides, Task
from pytest_lemans.errors import ConfigError

# They would do the same for every variant.
_AGENTS_THAT_PROVE_TASKS = ("oracle", "nop")


def load_bench(path: Path, overrides: Overrides = Overrides()) -> Bench:  # noqa: B008 (it is frozen)
    """Read the bench at `path`, its folder or a file in it. One ConfigError reports all that is wrong."""
    _check(overrides)
    problems = Problems()
    file = _bench_file(Path(os.path.abspath(path)), problems)
    hasher = Hasher(problems)
    configs = ConfigReader(hasher, problems)
    config = configs.read(file)
    reader = TaskReader(config, overrides, configs, hasher, problems)
    reader.report_faults(config)

    folder = config.own.tasks or file.parent / "tasks"
    if config.own.tasks and not os.path.isdir(folder):
        problems.warn(file, "tasks", f"{shown(folder)} is not a folder, so there are no tasks; check the path")
    directories = _task_directories(folder, problems)
    tasks = tuple(task for directory in directories if (task := reader.read(directory)))
    _require_distinct_names(tasks, problems)
    problems.raise_errors()

    sources = {folder, *reader.linked_folders, *filter(os.path.islink, directories)}
    inherited = {path for each in configs.configs for path in (each.file.parent, each.verification)}
    sources |= inherited.difference(directories)
    return Bench(
        directory=file.parent,
        tasks=tasks,
        models=tuple(dict.fromkeys(overrides.models or config.settings.agent.model)),
        source_directories=_outermost(sources),
        warnings=problems.warnings(),
        notices=problems.notices(),
        variants={
            name: tuple(dict.fromkeys(overrides.models or config.agent(name).model))
            for name in (() if overrides.agent in _AGENTS_THAT_PROVE_TASKS else config.variants)
        },
    )


def _check(overrides: Overrides) -> None:
    if overrides.isolation not in (None, *get_args(Isolation)):
        raise ConfigError(f"--lemans-isolation: {overrides.isolation!r} is not a choice; use `shared` or `fresh`")
    if (overrides.max_output_tokens or 0) < 0:
        raise ConfigError("--lemans-max-output-tokens: the count is negative; use 0 to leave it to the provider")


def _bench_file(path: Path, problems: Problems) -> Path:
    if not os.path.exists(path):
        raise ConfigError(f"{shown(path)}: no such file or folder; name the folder that holds bench.yml")
    directory = path if path.is_dir() else path.parent
    file = bench_file(directory)
    if file is None:
        above = find_bench(directory)
        fix = f"did you mean {shown(above)}?" if above else "create one, or name the folder that holds it"
        raise ConfigError(f"{shown(directory)}: there is no bench.yml or bench.yaml here; {fix}")
    for other in (path, directory / "bench.yml"):
        if other != file and other.suffix in (".yml", ".yaml") and other.is_file():
            problems.warn(other, "", f"the bench is read from {file.name}, not from this file; give it its own folder")
    return file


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
        if os.path.isdir(path) and (not path.name.startswith(".") or os.path.isfile(path / INSTRUCTION))
    ]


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
