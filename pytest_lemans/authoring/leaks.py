"""Finds a task's answer in what its agent is given, without running it."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from pytest_lemans.authoring.fairness.source import changes_of
from pytest_lemans.authoring.findings import Finding
from pytest_lemans.bench.layout import ALTERNATIVES, GRADERS, MUTANTS, SUFFIX, candidates
from pytest_lemans.bench.problems import LARGEST_FILE, shown
from pytest_lemans.bench.task import Task
from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.results.files import CharsetError, as_utf8
from pytest_lemans.sandboxes.dockerfile import Dockerfile, parse_dockerfile
from pytest_lemans.text import one_line
from pytest_lemans.trial.leaks import SOLVERS, TEST_FILE

# Reads files so that a copy is recognised however it was saved.

# Two files this short can be equal by chance: an empty __init__.py, or `exit 0`.
_SHORTEST_TELLING = 24


def text_of(path: Path, *, any_size: bool = False) -> str:
    """Empty for a file that is large, binary or unreadable."""
    with suppress(OSError):
        if any_size or path.stat().st_size <= LARGEST_FILE:
            content = path.read_bytes()
            with suppress(CharsetError):
                content = as_utf8(content)
            if b"\0" not in content:
                return content.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    return ""


def _text_fingerprint(text: str) -> str | None:
    """None for a text too short to tell anything."""
    words = " ".join(text.split())
    return hashlib.sha256(words.encode()).hexdigest() if len(words) >= _SHORTEST_TELLING else None


def file_fingerprint(path: Path) -> str | None:
    if text := text_of(path):
        return _text_fingerprint(text)
    with suppress(OSError), path.open("rb") as file:
        if path.stat().st_size >= _SHORTEST_TELLING:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def is_patch(path: Path) -> bool:
    return path.suffix in (".patch", ".diff")


# An image's build context, read once however many tasks share it.


class BuildContext:
    def __init__(self, dockerfile: Path, fingerprint: Callable[[Path], str | None] = file_fingerprint) -> None:
        self._fingerprint = fingerprint
        self.dockerfile = dockerfile
        self.folder = dockerfile.parent

    @cached_property
    def recipe(self) -> Dockerfile:
        return parse_dockerfile(text_of(self.dockerfile))

    def copying_line(self, name: str) -> int | None:
        """The line of the Dockerfile that puts this file into the final image."""
        return next((copy.line for copy in self.recipe.copies if copy.takes(name)), None)

    def copy_of(self, fingerprint: str) -> str | None:
        """Of several, one that reaches the image."""
        return self._by_fingerprint.get(fingerprint)

    def name_of(self, file: Path) -> str | None:
        return self._by_real_path.get(os.path.realpath(file))

    @cached_property
    def copied_texts(self) -> dict[str, str]:
        """All the text that the image gets from here, by its name here."""
        return {name: text_of(self.folder / name) for name in self._names if self.copying_line(name)}

    @cached_property
    def _names(self) -> list[str]:
        # The Docker SDK is slow to import, and most benches on `local` never come here.
        from pytest_lemans.sandboxes.docker.buildkit import context_names

        # A link is sent as a link, and brings no content.
        paths = {name: self.folder / name for name in sorted(context_names(self.dockerfile))}
        return [name for name, path in paths.items() if path.is_file() and not path.is_symlink()]

    @cached_property
    def _by_real_path(self) -> dict[str, str]:
        folder = os.path.realpath(self.folder)
        return {os.path.join(folder, name): name for name in self._names}

    @cached_property
    def _by_fingerprint(self) -> dict[str, str]:
        index: dict[str, str] = {}
        for name in sorted(self._names, key=lambda name: self.copying_line(name) is None):
            if fingerprint := self._fingerprint(self.folder / name):
                index.setdefault(fingerprint, name)
        return index


class BuildContexts:
    def __init__(self) -> None:
        self._known: dict[Path, BuildContext] = {}
        self.fingerprint = cache(file_fingerprint)

    def of(self, task: Task) -> BuildContext | None:
        image = task.environment.image
        if image is None or image.dockerfile is None:
            return None
        return self._known.setdefault(image.dockerfile, BuildContext(image.dockerfile, self.fingerprint))


# The files of a task that its agent must not see.


@dataclass(frozen=True)
class Hidden:
    source: Path
    kind: str
    decisive: bool
    """False for helpers and data, which an author may share with the agent on purpose."""
    excerpt: bool = False
    """Whether it is only a part of `source`."""


def _hidden_files(task: Task) -> list[Hidden]:
    return list({hidden.source: hidden for hidden in _hidden(task)}.values())


def _hidden(task: Task) -> Iterator[Hidden]:
    for step in task.steps:
        # The grader's image may well be built like the agent's.
        for file in (file for file in step.tests if file.name != "Dockerfile"):
            decisive = file.name in GRADERS or bool(TEST_FILE.fullmatch(file.name))
            yield Hidden(file.source, "hidden test" if decisive else "grading file", decisive)
        for file in step.solution:
            decisive = file.name in SOLVERS or is_patch(file.source)
            yield Hidden(file.source, "solution" if decisive else "solution file", decisive)
    for kind, wording in ((MUTANTS, "mutant"), (ALTERNATIVES, "alternative solution")):
        # The check that runs them reports a folder that cannot be read.
        with suppress(OSError):
            yield from (Hidden(file, wording, True) for file in candidates(task, kind) if file.suffix == SUFFIX)


# Finds tests and solutions among the files that reach the agent's sandbox.

_COPIES = re.compile(r"\b(?:cp|mv|install|rsync|cat)\s([^;&|\n]*)")
_ALL_SETUP_FILES = re.compile(r"/lemans/setup(?:/[.*]?)?(?:\s|$)")


@dataclass(frozen=True)
class _Carrier:
    """A file that is sent to the sandbox, other than through the image."""

    rule: str
    place: str
    arrives: bool
    consequence: str
    fix: str


class LeakFinder:
    def __init__(self, contexts: BuildContexts) -> None:
        self._contexts = contexts
        self._fingerprint = contexts.fingerprint

    def findings(self, task: Task, *, in_image: bool) -> Iterator[Finding]:
        context = self._contexts.of(task)
        carriers: dict[str | Path | None, dict[_Carrier, None]] = {}
        for key, carrier in self._carriers(task):
            carriers.setdefault(key, {})[carrier] = None
        for hidden, fingerprint in self._secrets(task):
            if context:
                yield from _in_context(task, context, hidden, fingerprint, in_image)
            for carrier in carriers.get(fingerprint or hidden.source.resolve(), ()):
                message = f"{carrier.place} holds the {hidden.kind} {shown(hidden.source)}, {carrier.consequence}"
                sure = hidden.decisive and carrier.arrives
                yield Finding(task.name, carrier.rule, "fault" if sure else "warning", message, carrier.fix)

    def _secrets(self, task: Task) -> Iterator[tuple[Hidden, str | None]]:
        for hidden in _hidden_files(task):
            yield hidden, self._fingerprint(hidden.source)
            if hidden.kind == "solution" and is_patch(hidden.source):
                yield from _created_files(hidden.source)

    def _carriers(self, task: Task) -> Iterator[tuple[str | Path | None, _Carrier]]:
        environment = task.environment
        for file in environment.setup.files:
            copied = _is_copied(file, environment.setup.commands)
            consequence = "and a setup command copies it" if copied else "which setup could leave for the agent"
            fix = "take it out of `setup.files`; what only grading needs goes in `verifier.setup.files`"
            place = f"the setup file {shown(file.source)}"
            yield self._key(file), _Carrier("leak-in-setup", place, copied, consequence, fix)
        for agent in (task.agent, *task.variants.values()):
            for file in agent.files:
                place, fix = f"the agent file {shown(file.source)}", "take it out of `agent.files`"
                yield self._key(file), _Carrier("leak-in-agent-files", place, True, "which the agent can read", fix)
            for file in agent.skills:
                place, fix = f"the skill's file {shown(file.source)}", "take it out of that skill"
                yield self._key(file), _Carrier("leak-in-agent-files", place, True, "which the agent can read", fix)
        for file in (*environment.files, *(file for step in task.steps for file in step.files)):
            place, fix = shown(file.source), "delete it there"
            yield self._key(file), _Carrier("leak-in-starting-state", place, True, "and lands in the workdir", fix)
        if patch := environment.patch:
            for change in changes_of(text_of(patch.source)):
                place, fix = f"{shown(patch.source)}: {change.path}", f"take {change.path} out of the patch"
                carrier = _Carrier("leak-in-starting-state", place, True, "which the agent can read", fix)
                yield _text_fingerprint("\n".join(change.added)), carrier

    def _key(self, file: TaskFile) -> str | Path:
        """A file too short for a fingerprint is known by its path."""
        return self._fingerprint(file.source) or file.source.resolve()


def _created_files(patch: Path) -> Iterator[tuple[Hidden, str]]:
    """The new files of a solution, other than those that it only moves."""
    changes = changes_of(text_of(patch))
    moved = {_text_fingerprint("\n".join(change.before)) for change in changes}
    for change in changes:
        fingerprint = _text_fingerprint("\n".join(change.added))
        if fingerprint and not change.before and fingerprint not in moved:
            yield Hidden(patch, f"new file {change.path} of", decisive=False, excerpt=True), fingerprint


def _is_copied(file: TaskFile, commands: tuple[str, ...]) -> bool:
    copied = (operands for command in commands for operands in _COPIES.findall(command))
    return any(f"/lemans/setup/{file.name}" in operands or _ALL_SETUP_FILES.search(operands) for operands in copied)


def _in_context(
    task: Task, context: BuildContext, hidden: Hidden, fingerprint: str | None, in_image: bool
) -> Iterator[Finding]:
    itself = None if hidden.excerpt else context.name_of(hidden.source)
    names = [name for name in (itself, fingerprint and context.copy_of(fingerprint)) if name]
    if not names:
        return
    name = next(filter(context.copying_line, names), names[0])
    line, dockerfile = context.copying_line(name), shown(context.dockerfile)
    what = f"the {hidden.kind} {shown(hidden.source)}"
    if name == itself:
        fix = f"move the Dockerfile to a folder of its own, or add `{name}` to the .dockerignore beside it"
    else:
        what = f"{shown(context.folder / name)} is a copy of {what}, and"
        fix = f"delete the copy, or add `{name}` to the .dockerignore beside the Dockerfile"
    if line is None:
        consequence = "one COPY would put it into the image"
    else:
        skipped = "" if in_image else f", which `{task.environment.backend}` skips"
        consequence = f"line {line} copies it into the image{skipped}"
    sure = hidden.decisive and line is not None and in_image
    message = f"{what} is in the build context of {dockerfile}; {consequence}"
    yield Finding(task.name, "leak-in-build-context", "fault" if sure else "warning", message, fix)


# Finds the hidden tests' names in what the agent is told.

_TEST_FUNCTION = re.compile(r"\b(?:def|fn|func|function|void)\s+(test_\w+|[Tt]est[A-Z]\w+)")
_TEST_TITLE = re.compile(r"""^[ \t]*(?:test|it)[ (]\s*(["'`])(.{12,}?)\1""", re.MULTILINE)
# `test_cart.py` and `test_data/` are paths, whatever a test is called.
_NAME = re.compile(r"\b(?:test_|[Tt]est[A-Z])\w++(?!\.\w|/)")


def named_tests(
    task: Task, text: str, tests: Sequence[TaskFile], is_readable: Callable[[str], bool]
) -> Iterator[Finding]:
    mentioned = set(_NAME.findall(text))
    for file in tests:
        source = text_of(file.source)
        names = [name for name in _TEST_FUNCTION.findall(source) if name in mentioned]
        # A title is a sentence about the behaviour, so only a quoted one is more than a fair description.
        titles = (title for _, title in _TEST_TITLE.findall(source))
        names += [title for title in titles if any(f"{mark}{title}{mark}" in text for mark in "\"'`")]
        if hidden := [name for name in dict.fromkeys(names) if not is_readable(name)]:
            listed = one_line(", ".join(f"`{name}`" for name in hidden))
            message = f"{shown(task.instruction_file)} names hidden tests of {shown(file.source)}: {listed}"
            fix = "say what must work, without the names of the tests"
            yield Finding(task.name, "test-name-in-instruction", "warning", message, fix)
