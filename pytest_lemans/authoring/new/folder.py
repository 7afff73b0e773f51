"""Where in a bench a new task goes, and writing it whole or not at all."""

import os
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from pytest_lemans.bench.config import Config, ConfigReader
from pytest_lemans.bench.digests import Hasher
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.locate import bench_file
from pytest_lemans.bench.problems import Problems, shown
from pytest_lemans.bench.task import Bench
from pytest_lemans.errors import ConfigError
from pytest_lemans.graders.grader import PYTEST_COMMAND, PYTEST_FILE, TESTS
from pytest_lemans.graders.scan.model import MINITEST_FILE

_NAME = re.compile(r"[^\W_][\w.+ -]*(?<![. ])")
_LONGEST_NAME = 100
_COMMANDS = {PYTEST_FILE: PYTEST_COMMAND, MINITEST_FILE: f"ruby -report-lemans {TESTS}/{MINITEST_FILE}"}


@dataclass(frozen=True)
class Draft:
    files: Mapping[str, bytes]
    executables: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class NewFolder:
    name: str
    bench: Bench
    config: Config

    @property
    def path(self) -> Path:
        return (self.config.own.tasks or self.bench.directory / "tasks") / self.name

    @property
    def workdir(self) -> str:
        return self.config.settings.environment.workdir

    @property
    def usual_language(self) -> str:
        graders = Counter(file.name for task in self.bench.tasks for file in task.steps[-1].tests)
        return "ruby" if graders[MINITEST_FILE] > graders[PYTEST_FILE] else "python"

    def require_free(self) -> None:
        # On macOS and Windows, names that differ in case are one folder.
        taken = [task.directory for task in self.bench.tasks if self._same(task.name, task.directory.name)]
        if taken or os.path.lexists(self.path):
            place = shown(taken[0] if taken else self.path)
            raise ConfigError(f"nothing was written, because {place} has that name; choose another, or move it")

    def write(self, draft: Draft) -> None:
        try:
            with ExitStack() as undo:
                for folder in reversed(self.path.parents):
                    if not folder.is_dir():
                        folder.mkdir()
                        undo.callback(_remove_if_empty, folder)
                # One level down, so that a run which starts meanwhile does not take it for a task.
                with tempfile.TemporaryDirectory(prefix=".new-", dir=self.path.parent) as staging:
                    task = Path(staging, "task")
                    for name, content in {**draft.files, **self._own_settings(draft)}.items():
                        _write(task / name, content, executable=name in draft.executables)
                    self.require_free()
                    task.rename(self.path)
                undo.pop_all()
        except OSError as error:
            raise ConfigError(f"cannot create {shown(self.path)}: {error.strerror}. Nothing was written") from None

    def _same(self, *names: str) -> bool:
        return any(unicodedata.normalize("NFC", name).casefold() == self.name.casefold() for name in names)

    def _own_settings(self, draft: Draft) -> dict[str, bytes]:
        """Where the bench has a grader of its own, which would run in place of the task's."""
        command = next((command for name, command in _COMMANDS.items() if name in draft.files), None)
        shared = ("verify", PYTEST_FILE) if MINITEST_FILE in draft.files else ("verify",)
        shadowed = command and any(os.path.isfile(self.config.verification / name) for name in shared)
        if not shadowed and not self.config.settings.verifier.command:
            return {}
        settings = yaml.safe_dump({"verifier": {"command": command if shadowed else None}})
        return {"bench.yml": f"# This task's grader runs in place of the bench's.\n{settings}".encode()}


def new_folder(bench_path: Path, name: str) -> NewFolder:
    name = unicodedata.normalize("NFC", name)
    if not _NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
        like = "-".join(re.findall(r"[^\W_]+", name))[: _LONGEST_NAME // 4].strip("-") or "fix-cart"
        raise ConfigError(
            f"{name!r} cannot name a task. Start with a letter or a digit, go on with those, spaces and - _ . + "
            f"for at most {_LONGEST_NAME} bytes, and do not end with a dot or a space. For example: {like}"
        )
    bench = load_bench(bench_path)
    file = bench_file(bench.directory)
    if not file or any(task.directory == bench.directory for task in bench.tasks):
        raise ConfigError(
            f"{shown(bench.directory)} has no bench.yml of its own, which the tasks of `lemans new` need. To add a "
            "task.toml task, copy the folder of one; to start a bench, run `lemans init DIR`"
        )
    problems = Problems()
    config = ConfigReader(Hasher(problems), problems).read(file)
    folder = NewFolder(name, bench, config)
    folder.require_free()
    return folder


def _write(path: Path, content: bytes, *, executable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666), "wb") as file:
        file.write(content)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
