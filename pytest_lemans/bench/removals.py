"""Finds a path of `agent.remove` that no task has, with which a variant would be compared with itself."""

import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence

from pytest_lemans.bench.config import Fault
from pytest_lemans.bench.task import AgentSettings, Task


def idle_removals(tasks: Sequence[Task]) -> Iterator[Fault]:
    """Only what is certain. What an image or a command brings shows first in a trial."""
    wanted: dict[tuple[str, str], list[tuple[Task, AgentSettings]]] = {}
    for task in tasks:
        for path in task.agent.remove:
            wanted.setdefault(("agent.remove", path), []).append((task, task.agent))
        for name, agent in task.variants.items():
            for path in sorted({*agent.remove} - {*task.agent.remove}):
                wanted.setdefault((f"agent.variants.{name}.remove", path), []).append((task, agent))
    for (key, path), places in wanted.items():
        if not any(_may_have(task, agent, path) for task, agent in places):
            yield key, f"no task has {path} in its workdir; check its spelling, and give it from the workdir"


def _may_have(task: Task, agent: AgentSettings, path: str) -> bool:
    """By its last name alone, since a link may lead there."""
    environment, name = task.environment, posixpath.basename(path)
    image = environment.image
    if image and (environment.backend != "local" or image.build_script):
        return True
    if environment.setup.commands or environment.compose or any(step.setup for step in task.steps):
        return True
    files = (*agent.files, *environment.files, *(file for step in task.steps for file in step.files))
    if name == ".git" or any(name in file.name.split("/") for file in files):
        return True
    try:
        # git spells unusual names with escapes.
        if environment.patch and (not name.isascii() or f"/{name}".encode() in environment.patch.read()):
            return True
        if environment.source:
            with tarfile.open(environment.source.source, "r|*") as archive:
                return any(name in member.name.split("/") for member in archive)
    except (OSError, EOFError, zlib.error, tarfile.TarError):
        return True
    return False
