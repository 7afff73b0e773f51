"""Which files of a task's folder are its tests and its solution."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.bench.digests import Hasher, Tree
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.problems import Problems

GRADERS = ("verify", "verification_test.py", "verification_test.rb", "test.sh")
"""The files in /tests that the default verifier command looks for."""

_FLAT_TESTS = ("verification_test.py", "verification_test.rb")
_FLAT_SOLUTION = "solution.patch"
_STEP_FILE = re.compile(
    r"(?:tests|solution)\.\d+(?=/)"
    r"|(?:(?:tests/)?(?:verification_test\.\d+\.(?:py|rb)|verify\.\d+)|solution\.\d+\.patch|solve\.\d+(?:\.sh)?)$"
)


@dataclass(frozen=True)
class Layout:
    directory: Path
    tree: Tree
    hasher: Hasher
    problems: Problems

    def tests(self, verification: Path) -> tuple[TaskFile, ...]:
        """All of /tests. The task wins a name that the shared `verification` folder has too."""
        own = self._folder("tests")
        for name in _FLAT_TESTS:
            if name in self.tree.files:
                if name in own:
                    self.problems.warn(self.directory / "tests" / name, "", f"ignored for the task's {name}; keep one")
                own[name] = self.tree.files[name]
        if not own:
            self.problems.error(
                self.directory, "", "the task has no tests; add verification_test.py, or a tests/ folder with test.sh"
            )
            return ()
        return _in_order(self._uploads(verification) | own)

    def solution(self) -> tuple[TaskFile, ...]:
        files = self._folder("solution")
        if not files and _FLAT_SOLUTION in self.tree.files:
            return (self.tree.files[_FLAT_SOLUTION],)
        return _in_order(files)

    def step_files(self) -> list[str]:
        """The files and folders whose names carry a step's number."""
        return sorted({match.group() for name in self.tree.files if (match := _STEP_FILE.match(name))})

    def linked_folders(self) -> list[Path]:
        """Where the tests and the solution really are, if they are links."""
        return [self._target(name) for name in ("tests", "solution") if name in self.tree.links]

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


def _in_order(files: dict[str, TaskFile]) -> tuple[TaskFile, ...]:
    return tuple(files[name] for name in sorted(files))
