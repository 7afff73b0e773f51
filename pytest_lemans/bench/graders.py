"""Which file grades a step, and the mistakes by which a grader would be dropped or would pass everything."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from pytest_lemans.bench.digests import Hasher
from pytest_lemans.bench.encodings import for_sandbox
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.layout import GRADERS
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.task import Step, Task, VerifierSettings
from pytest_lemans.results.charsets import CharsetError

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
