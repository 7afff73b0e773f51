"""Which of a task's files are its tests, its grader and its solutions."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal

from pytest_lemans.bench.digests import Hasher, Tree
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.task import Step, Task, VerifierSettings
from pytest_lemans.bench.textfiles import TaskFile, for_sandbox
from pytest_lemans.results.files import CharsetError

# Which files of a task's folder are its tests and its solution.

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


# Which file grades a step, and the mistakes by which a grader would be dropped or would pass everything.

_SCRIPTS = ("verify", "test.sh")
_PYTEST_FILE = "verification_test.py"
_READ_BY_PYTEST = ("conftest.py", "pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_TEST_FILE = re.compile(
    r"(?!.*(?:helper|util|support|fixture|data))(?:.*[_.-])?(?:tests?|spec|verify)(?:[_.-].*)?\.(?:py|rb|sh|[jt]s|go|bats)",
    re.IGNORECASE,
)
_PYTHON_TEST = re.compile(r"\bdef test|\bassert")
_TESTS = r"(?:\$\{?TESTS\}?|(?<![\w.])/tests)"
# The folder as a whole is given to a runner or a copy, or is searched.
_WHOLE_FOLDER = re.compile(
    rf"""{_TESTS}["']?(?:/\.?)?["']?(?![^\s;&|)\]])|\bdirname\b.*(?:\$0|BASH_SOURCE)"""
    r"|\b(?:discover|pytest\.main|copytree|cp_r)\b"
)
_PATH = re.compile(r"[\w./*?${}-]+")
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*", re.MULTILINE)
# What the shell does not read as words: comments, quotes and here-documents.
_NOT_WORDS = re.compile(
    r"""(?<!\S)#.*|\\[^\r]|'[^']*+'|"(?:\\[\s\S]|[^"\\])*+\""""
    r"""|(?<!<)<<-?[ \t]*["'\\]?(\w+)["']?[^\r\n]*\n(?:.*\n)*?\t*\1$""",
    re.MULTILINE,
)
_ONLY_OPTIONS = re.compile(r"(?:\s|set +[-+][-+\w ]*+$)*+", re.MULTILINE)


def entry_of(step: Step) -> str | None:
    """The file that the default command starts."""
    names = {file.name for file in step.tests}
    return step.grader or next((name for name in GRADERS if name in names), None)


@dataclass(frozen=True)
class Graders:
    hasher: Hasher
    problems: Problems

    def with_own_grader(self, step: Step, shared: Path, verifier: VerifierSettings) -> Step:
        """The task's grader wins over one of the `shared` folder, unless that one is there to run it."""
        files = {file.name: file for file in step.tests}
        graders = [name for name in GRADERS if name in files]
        own = [name for name in graders if files[name].source != shared / name]
        if verifier.command or not own or own[0] == graders[0]:
            return step
        if own[0] in self._reached(files, [graders[0]], comments=False):
            return step
        losers = set(graders[: graders.index(own[0])])
        called = losers & self._reached(files, own[:1], comments=False)
        tests = tuple(file for file in step.tests if file.name not in losers - called)
        return replace(step, tests=tests, grader=own[0] if called else None)

    def check(self, task: Task, shared: Path, beside: Mapping[str, TaskFile]) -> None:
        """`beside` holds the files of the task's folder."""
        verifier = task.verifier
        earlier = [verifier.preverify or "", *verifier.setup.commands, *map(self._text, verifier.setup.files)]
        unrun: dict[Path, str] = {}
        run: set[Path] = set()
        for number, step in enumerate(task.steps, 1):
            files = {file.name: file for file in step.tests}
            entry = None if verifier.command else entry_of(step)
            if not entry and not verifier.command:
                # A command that runs first may still write the grader.
                if files and not (verifier.preverify or verifier.setup.commands):
                    folder = "tests" if number == len(task.steps) else f"tests.{number}"
                    message = f"nothing would run the tests; add one of {', '.join(GRADERS)}, or set `verifier.command`"
                    self.problems.error(task.directory / folder, "", message)
                continue
            self._check_scripts(step.tests)
            if entry:
                self._check_entry(files[entry])
            own = [file for file in step.tests if file.source != shared / file.name and self._holds_tests(file)]
            if any(file.name != entry for file in own):
                reached = self._reached(files, [entry] if entry else [], [verifier.command or "", *earlier])
                # A command that names none of the files starts a program of the image, which may know them all.
                own = [file for file in own if reached and file.name not in reached]
                run.update(files[name].source for name in reached)
                unrun.update(dict.fromkeys((file.source for file in own), entry or "`verifier.command`"))
        for source in sorted(unrun.keys() - run):
            self.problems.error(source, "", _never_run(unrun[source]))
        used = {file.source for file in (*task.environment.setup.files, *verifier.setup.files, *task.agent.files)}
        used |= {file.source for file in task.agent.skills}
        used |= {file.source.resolve() for step in task.steps for file in step.tests if beside.keys() & _SCRIPTS}
        for file in (beside[name] for name in _SCRIPTS if name in beside):
            if used.isdisjoint((file.source, file.source.resolve())):
                self.problems.error(file.source, "", "a grader beside the instruction never runs; move it into tests/")

    def check_test_script(self, tests: Sequence[TaskFile], entry: str) -> None:
        """For a task.toml. Published tasks hold leftovers, so one is an error only where no test file runs at all."""
        files = {file.name: file for file in tests}
        self._check_scripts(tests)
        others = [name for name in files if name != entry and self._holds_tests(files[name])]
        if others and entry in files:
            reached = self._reached(files, [entry])
            report = self.problems.warn if reached.intersection(others) else self.problems.error
            for name in (name for name in others if name not in reached):
                report(files[name].source, "", _never_run(entry))

    def _check_scripts(self, tests: Iterable[TaskFile]) -> None:
        """The shell takes these for part of a word. It then fails on a line such as `set -e`, and goes on."""
        for file in tests:
            if "/" in file.name or not (file.name == "verify" or file.name.endswith((".sh", ".bash"))):
                continue
            script = self._text(file)
            if not re.search("[\r\xa0]", script) or re.match(r"#!(?!.*sh\b)", script):
                continue
            words = _NOT_WORDS.sub(lambda passed: "\n" * passed[0].count("\n"), script)
            if found := re.search("\r$|\xa0", words, re.MULTILINE):
                line = words.count("\n", 0, found.start()) + 1
                cause = "has a non-breaking space" if found[0] == "\xa0" else "ends in CRLF, and the first in LF"
                fix = "save the script with LF line ends and plain spaces"
                self.problems.error(file.source, "", f"line {line} {cause}, so the shell would misread it; {fix}")

    def _check_entry(self, file: TaskFile) -> None:
        script = self._text(file)
        if self._content(file) is not None and _ONLY_OPTIONS.fullmatch(_COMMENT.sub("", script)):
            self.problems.error(
                file.source, "", "the grader is empty, so every attempt would get one grade; write its tests"
            )
        elif file.name == "test.sh" and (options := re.match(r"#!.*sh +(-[a-z]*e.*)", script)):
            message = f"`bash test.sh` ignores the first line's options; add the line `set {options[1].strip()}`"
            if not re.search(r"^\s*set +(?:-[a-z]*e|-o errexit)", script, re.MULTILINE):
                self.problems.error(file.source, "", message)

    def _reached(
        self,
        files: Mapping[str, TaskFile],
        starts: Sequence[str],
        commands: Sequence[str] = (),
        *,
        comments: bool = True,
    ) -> set[str]:
        """`starts`, the files that they or the `commands` name, those that these name, and so on."""
        reached, unread, texts = set(starts), list(starts), list(commands)
        while unread or texts:
            if unread:
                name = unread.pop()
                texts.append(
                    self._text(files[name]) + ("\n" + " ".join(_READ_BY_PYTEST) if name == _PYTEST_FILE else "")
                )
            text = texts.pop()
            named = set(_named(text if comments else _COMMENT.sub("", text), files.keys() - reached))
            reached |= named
            unread += named
        return reached

    def _holds_tests(self, file: TaskFile) -> bool:
        if file.name in GRADERS or not _is_test(file.name):
            return file.name in GRADERS
        return not file.name.endswith(".py") or _PYTHON_TEST.search(self._text(file)) is not None

    def _text(self, file: TaskFile) -> str:
        return (self._content(file) or b"").decode(errors="replace")

    def _content(self, file: TaskFile) -> bytes | None:
        """As the sandbox gets it. None for a large file, and for one whose fault is reported elsewhere."""
        try:
            content = self.hasher.content(file.source)
            return None if content is None else for_sandbox(file.name, content)
        except (OSError, CharsetError):
            return None


def _never_run(grader: str) -> str:
    return (
        f"it would never run, as {grader} grades and does not name it; keep one grader and call this file from there, "
        "or remove it. If it is data, or is run in another way, name it in a comment there"
    )


def _is_test(name: str) -> bool:
    return name in GRADERS or _TEST_FILE.fullmatch(PurePosixPath(name).name) is not None


def _named(text: str, names: Iterable[str]) -> Iterator[str]:
    paths = {path.rstrip(".") for path in _PATH.findall(text)}
    words = {part for path in paths for part in path.split("/")}
    modules = {part for word in words if not _is_test(word) for part in word.split(".")}
    # A variable in a path may stand for any name.
    patterns = {re.sub(r"\$\{?\w+\}?", "*", path.rpartition("/")[2]) for path in paths if re.match(_TESTS + "/", path)}
    patterns |= {word for word in words if "*" in word and re.search(r"[._]\w", word)}
    whole = _WHOLE_FOLDER.search(text) is not None
    for name in names:
        path = PurePosixPath(name)
        if name == "verify":
            if any(each.endswith("/verify") for each in paths):
                yield name
        elif (
            path.name in words
            or (name == _PYTEST_FILE and "lemans-pytest" in words)
            or (path.suffix != ".sh" and (whole or (path.stem in modules and path.stem not in ("test", "tests"))))
            or not (words | modules).isdisjoint(path.parts[:-1])
            or any(fnmatchcase(part, pattern) for pattern in patterns for part in (path.name, path.parts[0]))
        ):
            yield name


# Where a task keeps the wrong and the other right solutions that put its grader to the test. No run reads them.

Kind = Literal["mutants", "alternatives"]
"""Each is the name of a folder of the task."""

MUTANTS: Kind = "mutants"
ALTERNATIVES: Kind = "alternatives"
SUFFIX = ".patch"


def candidates(task: Task, kind: Kind) -> list[Path]:
    """Whatever may be meant as one, with or without the `SUFFIX`. Raises `OSError` if the folder cannot be listed."""
    folder = task.directory / kind
    names = sorted(os.listdir(folder)) if os.path.lexists(folder) else []
    return [folder / name for name in names if not name.startswith((".", "README"))]
