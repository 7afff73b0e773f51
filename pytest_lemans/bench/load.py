"""A bench on disk to a frozen Bench."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import TypeVar, get_args

from pytest_lemans.bench.config import Config, ConfigReader, absent_config
from pytest_lemans.bench.digests import DIGEST_LENGTH, Hasher
from pytest_lemans.bench.fetch import commit_of, outward_links
from pytest_lemans.bench.locate import (
    BENCH_FILES,
    INSTRUCTION,
    TASK_TOML,
    bench_around,
    bench_file,
    fetched_home,
    find_bench,
    holds_toml_tasks,
    is_toml_task,
)
from pytest_lemans.bench.problems import Problems, shown
from pytest_lemans.bench.reader import LEADS_OUT, TaskReader, agent_settings
from pytest_lemans.bench.removals import idle_removals
from pytest_lemans.bench.task import (
    AgentSettings,
    AgentTerms,
    Bench,
    EnvironmentSettings,
    Isolation,
    Network,
    Overrides,
    Step,
    Task,
    VerifierSettings,
)
from pytest_lemans.bench.values import parse_host_entry
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.model import REFERENCE_AGENTS
from pytest_lemans.text import printable

_DEEPEST_GROUP = 4


def load_bench(path: Path, overrides: Overrides = Overrides()) -> Bench:  # noqa: B008 (it is frozen)
    """Read the bench at `path`, its folder or a file in it. One ConfigError reports all that is wrong.

    A fault in the files of some of its tasks is no error: those tasks are `broken`.
    """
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
    read = {each: reader.read(each) for each in directories}
    _check_fetched(read, configs.configs, problems)
    _check_model_keys(
        config, [each for each in configs.configs if each.file.parent in directories], overrides, problems
    )
    own = set(directories)
    faults = problems.errors_by_task(own)
    if not alone and not faults and not problems.has_errors_outside(own):
        for fault in idle_removals([task for task in read.values() if task]):
            problems.error(config.file, *fault)
    if problems.has_errors_outside(own) or all(each in faults or not task for each, task in read.items()):
        problems.raise_errors()
    described = (
        _broken(task or _unread(each, config, overrides, hasher), faults[each]) if each in faults else task
        for each, task in read.items()
    )
    fetched = fetched_home(folder)
    is_strangers = bool(fetched) or any(fetched_home(each.file) for each in configs.configs)
    tasks = _told_apart([_with_network_flags(task, overrides, is_strangers=is_strangers) for task in described if task])

    sources = {directory, folder, *reader.linked_folders, *filter(os.path.islink, directories)}
    inherited = {path for each in configs.configs for path in (each.file.parent, each.verification)}
    sources |= inherited.difference(directories)
    return Bench(
        directory=directory,
        tasks=tuple(replace(task, commit=commit_of(task.directory)) if fetched else task for task in tasks),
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


def _with_network_flags(task: Task, overrides: Overrides, *, is_strangers: bool) -> Task:
    """In one place, since they hold for either format and in every step. Only they open private hosts to a stranger."""

    def changed(phase: Phase) -> Phase:
        network: Network = phase.network
        if isinstance(phase, AgentSettings | AgentTerms) and overrides.network and overrides.network != network.mode:
            network = Network(overrides.network)
        if network.mode == "public":
            network = Network("public", (*(() if is_strangers else network.hosts), *overrides.private_hosts))
        elif network.mode == "allowlist" and is_strangers:
            network = replace(network, vouched=tuple(overrides.private_hosts))
        return replace(phase, network=network)

    def grading(verifier: VerifierSettings) -> VerifierSettings:
        return replace(changed(verifier), environment=verifier.environment and changed(verifier.environment))

    if not (overrides.network or overrides.private_hosts or is_strangers):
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


def _is_collection(directory: Path) -> bool:
    """A folder outside any bench, whose tasks lie deeper."""
    return find_bench(directory) is None and bool(_toml_tasks_below(directory))


def _toml_tasks_below(folder: Path, depth: int = _DEEPEST_GROUP) -> list[Path]:
    """Published collections sort their tasks into groups. A bench or a virtual environment among them is not one."""
    if os.path.isfile(folder / TASK_TOML):
        return [folder]
    if not depth or any(os.path.exists(folder / name) for name in (INSTRUCTION, *BENCH_FILES, "pyvenv.cfg")):
        return []
    inside = (each for each in _task_directories(folder, Problems()) if not each.is_symlink())
    return [task for each in inside if each.name != "node_modules" for task in _toml_tasks_below(each, depth - 1)]


def _bench_file(path: Path, directory: Path, problems: Problems) -> Path | None:
    """None for a plain folder of tasks that have a task.toml."""
    file = bench_file(directory)
    if file is None:
        # The limits in the file beside a `tasks` folder must not be lost by naming that folder.
        if not bench_file(bench_around(directory)) and (_is_plain_bench(directory) or _is_collection(directory)):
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
    inside = [task for each in _task_directories(folder, problems) for task in _toml_tasks_below(each) or [each]]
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
    found = beside + [each for each in inside if os.path.isfile(each / TASK_TOML) or problems.has_error(each)]
    # Beside `tasks`, deeper folders hold a project's templates and fixtures.
    return found if len(found) > len(beside) else _with_groups(folder.parent, beside)


def _with_groups(folder: Path, tasks: list[Path]) -> list[Path]:
    own = set(tasks)
    groups = (each for each in _task_directories(folder, Problems()) if each not in own and not each.is_symlink())
    return tasks + [task for each in groups for task in _toml_tasks_below(each) if is_toml_task(task)]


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


def _check_fetched(tasks: dict[Path, Task | None], configs: Iterable[Config], problems: Problems) -> None:
    """A stranger's bench gets neither the user's login nor, by a link, the user's files."""
    for config in configs:
        agents = (config.agent(name) for name in (None, *config.variants))
        if fetched_home(config.file) and any(agent.expose_credentials for agent in agents):
            problems.error(config.file, "agent.expose_credentials", "a fetched bench may not ask for your login")
    real = {each: Path(os.path.realpath(each)) for each in tasks if fetched_home(each)}
    written = {folder: each for each, folder in real.items()}
    for home in set(filter(None, map(fetched_home, written))) | set(filter(None, map(fetched_home, real))):
        for link in outward_links(Path(os.path.realpath(home))):
            task = next((folder for folder in link.parents if folder in written), None)
            # That format's reader follows no link out of a task, and an image may well hold one.
            if task and not os.path.isfile(task / TASK_TOML):
                problems.error(written[task] / link.relative_to(task), "", LEADS_OUT)
            elif not task and any(each.is_relative_to(link) or not os.path.isfile(each / TASK_TOML) for each in tasks):
                problems.error(link, "", LEADS_OUT)


def _unread(directory: Path, config: Config, overrides: Overrides, hasher: Hasher) -> Task:
    """Stands for a task that is too broken to describe, so that it has its place in the run."""
    agents = {
        name: agent_settings(config.agent(name), overrides, hasher, Problems()) for name in (None, *config.variants)
    }
    file = next((name for name in (INSTRUCTION, TASK_TOML) if os.path.isfile(directory / name)), INSTRUCTION)
    digest = hasher.tree(directory).digest[:DIGEST_LENGTH]
    return Task(
        name=printable(directory.name),
        directory=directory,
        instruction_file=directory / file,
        steps=(Step(""),),
        environment=EnvironmentSettings(overrides.backend or config.settings.environment.backend or "local"),
        agent=agents.pop(None),
        verifier=VerifierSettings(),
        task_digest=digest,
        files_digest=digest,
        profile_digest=config.digest,
        variants={str(name): agent for name, agent in agents.items()},
    )


def _broken(task: Task, faults: list[str]) -> Task:
    more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
    return replace(task, name=printable(task.name), unsupported="; ".join(faults[:3]) + more, broken=True)


def _told_apart(tasks: list[Task]) -> list[Task]:
    """Tasks that share a name become NAME@FOLDER. One whose folder has that very name keeps it, and so its trials."""
    sharing: dict[str, list[Path]] = defaultdict(list)
    for task in tasks:
        sharing[task.name].append(task.directory)

    def name_of(task: Task) -> str:
        folders = sharing[task.name]
        namesakes = [folder for folder in folders if folder.name == task.name.rpartition("/")[2]]
        if len(folders) == 1 or namesakes == [task.directory]:
            return task.name
        shared = os.path.commonpath(folders)
        return f"{task.name}@{printable(task.directory.relative_to(shared).as_posix())}"

    return [task if (name := name_of(task)) == task.name else replace(task, name=name) for task in tasks]


def _outermost(folders: Iterable[Path]) -> tuple[Path, ...]:
    """The real paths of those that exist, without any that lies inside another."""
    kept: list[Path] = []
    for folder in sorted({Path(os.path.realpath(folder)) for folder in folders if os.path.isdir(folder)}):
        if not kept or not folder.is_relative_to(kept[-1]):
            kept.append(folder)
    return tuple(kept)
