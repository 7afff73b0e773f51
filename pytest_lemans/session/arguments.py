"""Which bench pytest's arguments name, and the folders that it must stay out of."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import pytest

from pytest_lemans.bench.locate import (
    INSTRUCTION,
    TASK_TOML,
    bench_file,
    fetched_home,
    find_bench,
    is_task_directory,
    is_toml_task,
)
from pytest_lemans.errors import ConfigError
from pytest_lemans.session.options import absolute, ini_directory, ini_value, named_bench, node_path

# Keeps pytest out of the folders whose code belongs in a sandbox, or came from one.

_SANDBOX_FOLDERS = ("verification", "environment")
_TRIAL_ID = re.compile(r"__[A-Za-z0-9]{7}\Z")


def is_sealed(directory: Path) -> bool:
    if is_task_directory(directory):
        return True
    if directory.name in _SANDBOX_FOLDERS and bench_file(directory.parent):
        return True
    # A stored trial holds whatever its sandbox left in $LOGS.
    return bool(_TRIAL_ID.search(directory.name)) and os.path.exists(directory / "result.json")


def sealed_folder_of(path: Path) -> Path | None:
    """The outermost sealed folder that `path` is, or is inside of."""
    return next((folder for folder in (*reversed(path.parents), path) if is_sealed(folder)), None)


class SealedFolder(pytest.Collector):
    """Not a `pytest.Directory`, because pytest imports the conftest.py of each of those."""

    @classmethod
    def at(cls, path: Path, parent: pytest.Collector, **details: Any) -> Self:
        nodeid = node_path(path, parent.config.rootpath)
        return cls.from_parent(parent, name=path.name, path=path, nodeid=nodeid, **details)

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        return ()


# Reads from the command line whether a bench is asked for, and keeps its paths out of sealed folders.


class BenchRequest(NamedTuple):
    path: Path
    by_flag: bool = False
    by_ini: bool = False


def conftest_anchors(early_config: pytest.Config) -> list[str]:
    """Where pytest may look for its first conftest.py files. It also looks in each one's `test*` folders."""
    given = list(early_config.known_args_namespace.file_or_dir or ())
    start = early_config.invocation_params.dir
    paths = [path for argument in given or _testpaths(early_config) if (path := _existing(early_config, argument))]
    paths = paths or [start]
    anchors = [_safe_anchor(path) for path in paths]
    if flag := early_config.known_args_namespace.lemans_bench:
        anchors.append(_bench_anchor(absolute(start, flag)))
    elif not given and (named := _ini_bench(early_config)):
        anchors.append(_bench_anchor(named))
    return given if anchors == paths else [str(anchor) for anchor in anchors]


def keep_out_of_sealed_folders(config: pytest.Config) -> None:
    """Refuse an argument inside a sealed folder. Drop one that is only a default."""
    for argument in list(config.args):
        path = _existing(config, argument)
        sealed = path and sealed_folder_of(path)
        if not path or not sealed:
            continue
        if not has_path_arguments(config):
            config.args.remove(argument)
        elif not _names_trials(path):
            advice = f"To run the task: pytest {sealed}" if is_task_directory(sealed) else "Name a bench or a task."
            raise ConfigError(f"{argument} belongs to a sandbox, so it is never run on the host. {advice}")


def requested_bench(config: pytest.Config) -> BenchRequest | None:
    flag = config.getoption("lemans_bench")
    if flag == "":
        raise ConfigError("--lemans-bench is empty: give it the bench's folder")
    if flag:
        return BenchRequest(named_bench(config, flag, config.invocation_params.dir), by_flag=True)
    named = _ini_bench(config)
    if ini := ini_value(config, "bench"):
        # Nothing is fetched for a run of other tests.
        if _is_elsewhere(config, ini) and not has_path_arguments(config):
            named = named_bench(config, ini, ini_directory(config))
    elif config.getoption("lemans_registry"):
        raise ConfigError("--lemans-registry needs --lemans-bench NAME[@VERSION], to name one of its entries")
    if not has_path_arguments(config):
        return BenchRequest(named, by_ini=True) if named else None

    paths = [path for argument in config.args if (path := _existing(config, argument))]
    trials = [path for path in paths if _names_trials(path) and not _is_only_the_project(config, path)]
    benches = {bench.resolve(): bench for bench in (_bench_of(path, named) for path in trials)}
    if len(benches) > 1:
        raise ConfigError(f"a run takes one bench, but the paths name {' and '.join(map(str, benches))}")
    for real, bench in benches.items():
        by_ini = named is not None and named.resolve() == real
        task, *others = set(map(sealed_folder_of, trials))
        # With no bench file to join them, the folders beside a task are none of its business.
        alone = not (others or by_ini or bench_file(bench))
        return BenchRequest(task if task and alone else bench, by_ini=by_ini)
    if named and any(named.is_relative_to(path) for path in paths):
        return BenchRequest(named, by_ini=True)
    return None


def aim_at(config: pytest.Config, request: BenchRequest, bench: Path, tasks: list[Path]) -> None:
    """Point pytest's arguments at the folders of `tasks`, which may lie outside the bench's own."""
    holders = dict.fromkeys(task if task == bench else task.parent for task in tasks)
    folders = [str(folder) for folder in holders if holders.keys().isdisjoint(folder.parents)]
    if not has_path_arguments(config):
        config.args[:] = folders if request.by_flag else config.args + _not_below(config, config.args, folders)
        return
    bench = bench.resolve()
    real_tasks = {task.resolve() for task in tasks}
    aimed = []
    for argument in config.args:
        path = _existing(config, argument)
        if path is None:
            if request.by_flag:
                raise ConfigError(f"file or directory not found: {argument}")
            aimed.append(argument)
        elif (real := path.resolve()) == bench_file(bench):
            aimed += folders if request.by_flag else _not_below(config, config.args, folders)
        elif real.name == TASK_TOML and real.parent in real_tasks and "::" not in argument:
            aimed.append(str(path.parent))
        elif bench.is_relative_to(real):
            aimed += folders if request.by_flag else [argument, *_not_below(config, config.args, folders)]
        elif real in real_tasks or real.parent in real_tasks or any(real in task.parents for task in real_tasks):
            aimed.append(argument)
        elif request.by_flag and _names_trials(path):
            raise ConfigError(f"{argument} is not part of the bench that --lemans-bench names, {bench}")
        elif not request.by_flag:
            aimed.append(argument)
    config.args[:] = dict.fromkeys(aimed or folders)


def _not_below(config: pytest.Config, arguments: list[str], folders: list[str]) -> list[str]:
    """Given a folder and another inside it, pytest 8 collects only the inner one, and drops the user's tests."""
    paths = {_existing(config, argument) for argument in arguments}
    return [folder for folder in folders if paths.isdisjoint(Path(folder).parents)]


def has_path_arguments(config: pytest.Config) -> bool:
    return bool(config.getoption("file_or_dir"))


def _names_trials(path: Path) -> bool:
    """Whether `path` is a bench, its file, its folder of tasks, a task or the file that its items belong to."""
    if sealed := sealed_folder_of(path):
        return is_task_directory(sealed) and path in (sealed, sealed / INSTRUCTION, sealed / TASK_TOML)
    if not path.is_dir():
        return path == bench_file(path.parent)
    return bool(bench_file(path) or (find_bench(path) and any(map(is_task_directory, path.iterdir()))))


def _is_only_the_project(config: pytest.Config, path: Path) -> bool:
    """A project's folder stands for its tests, even if a task lies among them, unless a bench or an agent is named."""
    flags = ("lemans_agent", "lemans_agent_command", "lemans_model")
    if bench_file(path) or is_toml_task(path) or any(map(config.getoption, flags)):
        return False
    bench = find_bench(path)
    if bench and bench_file(bench):
        return False
    return config.invocation_params.dir.is_relative_to(path) or _holds_own_code(path)


def _holds_own_code(folder: Path) -> bool:
    """Outside its tasks. A conftest.py alone may be there for them, to add an agent."""
    for parent, folders, files in os.walk(folder):
        if any(name.endswith(".py") and name != "conftest.py" for name in files):
            return True
        folders[:] = [name for name in folders if not name.startswith(".") and not is_sealed(Path(parent, name))]
    return False


def _bench_of(path: Path, named: Path | None) -> Path:
    """A bench can keep its tasks elsewhere, even in another bench. The ini key's bench has the first claim."""
    bench = find_bench(path)
    task = sealed_folder_of(path)
    if task and named and named != bench:
        from pytest_lemans.bench.load import load_bench

        if any(own.directory.resolve() == task.resolve() for own in load_bench(named).tasks):
            return named
    if bench is None:
        raise ConfigError(f"there is no bench.yml above {path}: name its bench with --lemans-bench")
    return bench


def _ini_bench(config: pytest.Config) -> Path | None:
    named = ini_value(config, "bench")
    if not named or _is_elsewhere(config, named):
        return None
    path = absolute(ini_directory(config), named)
    return path.parent if path.is_file() else path


def _is_elsewhere(config: pytest.Config, bench: str) -> bool:
    given = getattr(config.option, "lemans_registry", None)
    return bool(bench.startswith("git+") or given or ini_value(config, "registry"))


def _existing(config: pytest.Config, argument: str) -> Path | None:
    path = absolute(config.invocation_params.dir, str(argument).partition("::")[0])
    return path if os.path.exists(path) else None


def _testpaths(config: pytest.Config) -> list[str]:
    if config.invocation_params.dir != config.rootpath:
        return []
    return [path for pattern in config.getini("testpaths") for path in sorted(glob.iglob(pattern, recursive=True))]


def _safe_anchor(path: Path) -> Path:
    if fetched_home(path) or sealed_folder_of(path) or (path.is_dir() and any(map(is_sealed, path.glob("test*")))):
        return _bench_anchor(path)
    return path


def _bench_anchor(path: Path) -> Path:
    """A file, since pytest looks in no folder beside one."""
    bench = None if fetched_home(path) else find_bench(path)
    return (bench and bench_file(bench)) or Path(os.devnull)
