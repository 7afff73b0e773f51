"""Which files of a task's folder are its tests and its solution."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pytest_lemans.bench.digests import Hasher, Tree
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.problems import Problems

GRADERS = ("verify", "verification_test.py", "verification_test.rb", "test.sh")
"""The files in /tests that the default verifier command looks for."""

_FLAT_TESTS = ("verification_test.py", "verification_test.rb")
_FLAT_SOLUTION = "solution.patch"
_FOLDERS = ("tests", "solution")
_STEP_SOLUTIONS = (_FLAT_SOLUTION, "solve", "solve.sh")
_STEP_GRADERS = (*_FLAT_TESTS, "verify")
_NUMBERED = re.compile(r"([a-z_]+)\.([0-9]+)(\.[a-z]+)?")


@dataclass(frozen=True)
class StepEntry:
    """A file or folder whose name carries a step's number."""

    path: str
    number: int
    plain_name: str
    file: TaskFile | None
    """None for a folder."""

    @property
    def is_test(self) -> bool:
        return self.plain_name in ("tests", *_STEP_GRADERS)


@dataclass(frozen=True)
class Layout:
    directory: Path
    tree: Tree
    hasher: Hasher
    problems: Problems

    @cached_property
    def step_entries(self) -> list[StepEntry]:
        """Folders come first and files beside the instruction last, which is the order in which they win a name."""
        folders = {name.partition("/")[0] for name in self.tree.files if "/" in name}.union(self.tree.links)
        entries = [_step_entry(name, None, _FOLDERS) for name in sorted(folders)]
        entries += [_step_entry(name, file, _STEP_GRADERS, "tests/") for name, file in self._tests_folder.items()]
        entries += [_step_entry(name, file, _STEP_GRADERS + _STEP_SOLUTIONS) for name, file in self.tree.files.items()]
        return [entry for entry in entries if entry]

    def tests(self, verification: Path) -> tuple[TaskFile, ...]:
        """All of /tests for the last step. The task wins a name that the shared `verification` folder has too."""
        own = self._unnumbered_tests()
        for name in _FLAT_TESTS:
            if name in self.tree.files:
                self._add(own, name, self.tree.files[name])
        if not own:
            cause = "the last step has no tests" if self.step_entries else "the task has no tests"
            self.problems.error(
                self.directory, "", f"{cause}; add verification_test.py, or a tests/ folder with test.sh"
            )
            return ()
        return in_order(self._uploads(verification) | own)

    def step_tests(self, number: int, verification: Path) -> tuple[TaskFile, ...]:
        """All of /tests for an earlier step, or nothing if it is not graded."""
        own = self._contents([entry for entry in self.step_entries if entry.number == number and entry.is_test])
        if not own:
            return ()
        helpers = {name: file for name, file in self._unnumbered_tests().items() if name not in GRADERS}
        return in_order(self._uploads(verification) | helpers | own)

    def solution(self) -> tuple[TaskFile, ...]:
        files = self._folder("solution")
        if not files and _FLAT_SOLUTION in self.tree.files:
            return (self.tree.files[_FLAT_SOLUTION],)
        return in_order(files)

    def step_solution(self, number: int) -> tuple[TaskFile, ...]:
        entries = [entry for entry in self.step_entries if entry.number == number and not entry.is_test]
        return in_order(self._contents([entry for entry in entries if not entry.file]) or self._contents(entries))

    def linked_folders(self) -> list[Path]:
        """Where the tests and the solutions really are, if they are links."""
        names = (*_FOLDERS, *(entry.path for entry in self.step_entries))
        return [self._target(name) for name in names if name in self.tree.links]

    @cached_property
    def _tests_folder(self) -> dict[str, TaskFile]:
        return self._folder("tests")

    def _unnumbered_tests(self) -> dict[str, TaskFile]:
        numbered = {entry.path for entry in self.step_entries}
        return {name: file for name, file in self._tests_folder.items() if f"tests/{name}" not in numbered}

    def _contents(self, entries: list[StepEntry]) -> dict[str, TaskFile]:
        files: dict[str, TaskFile] = {}
        for entry in entries:
            for name, file in ({entry.plain_name: entry.file} if entry.file else self._folder(entry.path)).items():
                self._add(files, name, file)
        return files

    def _add(self, files: dict[str, TaskFile], name: str, file: TaskFile) -> None:
        if name in files and files[name].sha256 != file.sha256:
            message = f"it would be dropped for the task's {file.source.name}; keep one"
            self.problems.error(files[name].source, "", message)
        files[name] = replace(file, name=name)

    def _folder(self, name: str) -> dict[str, TaskFile]:
        if name in self.tree.links:
            return self._uploads(self._target(name))
        self._warn_of_links(self.directory, [link for link in self.tree.links if link.startswith(name + "/")])
        return self.tree.below(name)

    def _target(self, name: str) -> Path:
        return Path(os.path.realpath(self.directory / name))

    def _uploads(self, folder: Path) -> dict[str, TaskFile]:
        tree = self.hasher.tree(folder)
        self._warn_of_links(folder, tree.links)
        return dict(tree.files)

    def _warn_of_links(self, folder: Path, links: list[str]) -> None:
        for link in links:
            self.problems.warn(folder / link, "", "a link to a folder or to nothing is not uploaded; link each file")


def _step_entry(name: str, file: TaskFile | None, plain_names: tuple[str, ...], folder: str = "") -> StepEntry | None:
    match = _NUMBERED.fullmatch(name)
    if match and (plain_name := match[1] + (match[3] or "")) in plain_names:
        return StepEntry(folder + name, int(match[2]), plain_name, file)
    return None


def in_order(files: dict[str, TaskFile]) -> tuple[TaskFile, ...]:
    return tuple(files[name] for name in sorted(files))
