"""The archives that a launch ships: this very harness, and the part of the bench that a run needs."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import miniswen
import pytest_lemans
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Bench, Overrides, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import printable


def pack_code(file: Path) -> Path:
    """It holds a distribution's record too, by which pytest finds the plugin where none is installed."""
    record = f"pytest_lemans-{pytest_lemans.__version__}.dist-info"
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: pytest-lemans\nVersion: {pytest_lemans.__version__}\n",
        "entry_points.txt": "[pytest11]\nlemans = pytest_lemans.plugin\n",
    }
    with tarfile.open(file, "w:gz", compresslevel=6, dereference=True) as archive:
        for package in (pytest_lemans, miniswen):
            archive.add(package.__path__[0], package.__name__, filter=_unless_cache)
        for name, text in texts.items():
            entry = tarfile.TarInfo(f"{record}/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return file


def pack_paths(file: Path, paths: Mapping[str, Path]) -> Path:
    with tarfile.open(file, "w:gz", compresslevel=6) as archive:
        for name, path in paths.items():
            archive.add(path.resolve(), name)
    return file


def pack_bench(file: Path, bench: Bench, tasks: Sequence[Task], runs: Iterable[Path], overrides: Overrides) -> Path:
    """Returns the bench's folder in the archive: the top, unless the bench draws on folders outside its own."""
    home = bench.directory.resolve()
    needed = {path.resolve() for task in tasks for path in _needs(task)}
    sources = {home, *bench.source_directories, *needed}
    # A task that is its own bench must keep its folder's name.
    alone = any(task.directory == bench.directory for task in tasks)
    top = Path(os.path.commonpath([*sources, home.parent if alone else home]))
    others = {task.directory for task in bench.tasks} - {task.directory for task in tasks}
    left_out = {home / "runs", *(path.resolve() for path in runs), *(p.parent.resolve() / p.name for p in others)}
    left_out |= {path for folder in (home, *bench.source_directories) for path in _ignored_by_git(folder, needed)}
    left_out -= {home}
    # A repository in a task's or an image's folder is part of what the agent is given.
    own = needed - {home, *bench.source_directories}
    with tarfile.open(file, "w:gz", compresslevel=6, dereference=True) as archive:
        # What a task needs is walked by itself, since it may lie in a folder that is left out.
        for path in sorted({path for source in sources for path in _walk(source, left_out, source in own)}):
            name = str(path.relative_to(top))
            if path.is_file() or (path.is_dir() and not path.is_symlink()):
                archive.add(path, name, recursive=False)
            elif path.is_dir() and path.resolve().is_relative_to(top):
                link = tarfile.TarInfo(name)
                link.type, link.linkname = tarfile.SYMTYPE, os.path.relpath(path.resolve(), path.parent)
                archive.addfile(link)
    _check_copy(file, home.relative_to(top), tasks, overrides)
    return home.relative_to(top)


def _unless_cache(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if entry.name.endswith("/__pycache__") else entry


def _needs(task: Task) -> Iterator[Path]:
    yield task.directory
    if task.environment.image and task.environment.image.dockerfile:
        yield task.environment.image.dockerfile.parent
    files = [*task.environment.setup.files, *task.verifier.setup.files]
    files += [file for agent in (task.agent, *task.variants.values()) for file in agent.files]
    files += [file for step in task.steps for file in step.tests]
    yield from (file.source.parent.resolve() / file.source.name for file in files)


def _walk(path: Path, left_out: set[Path], with_git: bool) -> Iterator[Path]:
    yield path
    if path.is_dir() and not path.is_symlink():
        for child in path.iterdir():
            if child.name != "__pycache__" and (with_git or child.name != ".git") and child not in left_out:
                yield from _walk(child, left_out, with_git)


def _ignored_by_git(folder: Path, needed: set[Path]) -> list[Path]:
    """Without those that are part of a task: they count in its digest, and its grade may rest on them."""
    # A downloaded bench brings its own git config, whose fsmonitor is a command.
    git = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "-o", "-i", "--exclude-standard", "--directory"]
    try:
        listing = subprocess.run(git, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:
        return []
    paths = (folder / os.fsdecode(name) for name in listing.split(b"\0") if name)
    return [path for path in paths if needed.isdisjoint((path, *path.parents))]


def _check_copy(file: Path, home: Path, tasks: Sequence[Task], overrides: Overrides) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-xzf", file, "-C", folder], check=True)
        try:
            copy = load_bench(folder / home, overrides)
        except ConfigError as error:
            raise ConfigError(
                f"the bench cannot be read once it is packed. Move what it lacks into its folder, and keep it out "
                f"of .gitignore:\n{error}"
            ) from error
    digests = {task.name: (task.task_digest, task.profile_digest) for task in copy.tasks}
    for task in tasks:
        if task.name not in digests:
            raise ConfigError(f"{task.directory} is missing once the bench is packed; keep it out of .gitignore")
        if digests[task.name] != (task.task_digest, task.profile_digest):
            warning = f"warning: {task.name} has other digests once packed, as some of its files are not shipped"
            print(printable(warning), file=sys.stderr)
