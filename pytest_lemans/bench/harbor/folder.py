"""The files of a task's folder, as they go into a sandbox."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from pytest_lemans.bench.digests import Tree, short_digest
from pytest_lemans.bench.documents import DocumentError, decode, read_document
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.locate import INSTRUCTION, TASK_TOML
from pytest_lemans.bench.problems import Problems

_PARTS = (TASK_TOML, INSTRUCTION, "environment", "tests", "solution", "steps")
_IGNORE_FILE = ".harborignore"
_IGNORE_SCOPE = re.compile(r"(?:steps/[^/]+/)?(?:tests|solution)/")
_CANARY = re.compile(r"#.*canary.*|<!--.*canary.*-->", re.IGNORECASE)


def without_canary(instruction: str) -> str:
    """Canary comments mark a text for training-data filters, and are not meant for the agent."""
    lines = instruction.split("\n")
    while lines and _CANARY.fullmatch(lines[0].strip()):
        del lines[0]
    while lines and not lines[0].strip():
        del lines[0]
    return "\n".join(lines)


@dataclass(frozen=True)
class TaskFolder:
    """Names are POSIX paths below `directory`."""

    directory: Path
    tree: Tree
    problems: Problems

    @property
    def digest(self) -> str:
        """Of the format's own parts and what links lead to. Runs stored in a lone task's folder must not change it."""
        root = os.path.realpath(self.directory)
        links = {link: os.path.relpath(os.path.realpath(self.directory / link), root) for link in self.tree.links}
        parts = {*_PARTS}
        while reached := {target for link, target in links.items() if _is_within(link, parts)} - parts:
            parts |= reached
        entries = {name: file.sha256 for name, file in self.tree.files.items()} | links
        return short_digest([json.dumps([entry for entry in entries.items() if _is_within(entry[0], parts)])])

    def has(self, name: str) -> bool:
        return os.path.isfile(self.directory / name)

    def instruction(self, name: str) -> str:
        file = self.directory / name
        if not self.has(name):
            self.problems.error(file, "", "the file is missing; write the agent's instruction there")
            return ""
        text = without_canary(self._text(name))
        if not text.strip() and not self.problems.has_error(file):
            self.problems.error(file, "", "the agent gets no text; write the task there")
        return text

    def data(self, folder: str) -> dict[str, TaskFile]:
        """Byte for byte, since a script with CRLF may be the very thing that the agent is to mend."""
        return {name: replace(file, verbatim=True) for name, file in self._files(folder, ignoring=False)}

    def scripts(self, folder: str, entry: str) -> dict[str, TaskFile]:
        """Without what an ignore file excludes, and with `entry` executable."""
        files = dict(self._files(folder, ignoring=True))
        if entry in files:
            files[entry] = replace(files[entry], executable=True)
        return files

    def real_name(self, name: str) -> str | None:
        """A stranger's task must not bring the host's files into its sandbox, so a link out of it is an error."""
        root, target = Path(os.path.realpath(self.directory)), Path(os.path.realpath(self.directory / name))
        if target.is_relative_to(root):
            return target.relative_to(root).as_posix()
        self.problems.error(self.directory / name, "", "the link leads out of the task; put a copy in its place")
        return None

    def _text(self, name: str) -> str:
        file = self.directory / name
        try:
            if self.real_name(name):
                content = self.tree.contents[name] if name in self.tree.contents else read_document(file)
                return decode(content, partial(self.problems.warn, file, ""))
        except OSError as error:
            self.problems.unreadable(file, error)
        except DocumentError as error:
            self.problems.error(file, "", str(error))
        return ""

    def _files(self, folder: str, *, ignoring: bool) -> Iterator[tuple[str, TaskFile]]:
        for name, file in self._walk(folder, {} if ignoring else None, ()):
            inner = name.removeprefix(folder + "/")
            yield inner, replace(file, name=inner)

    def _walk(
        self, folder: str, rules: dict[str, GitIgnoreSpec] | None, above: tuple[str, ...]
    ) -> Iterator[tuple[str, TaskFile]]:
        real = self.real_name(folder)
        if real is None or not os.path.isdir(self.directory / real):
            return
        if real == "." or real in above:
            self.problems.error(self.directory / folder, "", "the link leads to a folder that holds it; remove it")
            return
        if rules is not None and self.has(f"{folder}/{_IGNORE_FILE}"):
            rules = {**rules, folder: self._rules(f"{folder}/{_IGNORE_FILE}")}
        try:
            entries = sorted(os.scandir(self.directory / real), key=lambda entry: entry.name)
        except OSError:
            return  # Reported when the task was hashed.
        for entry in entries:
            name, is_folder = f"{folder}/{entry.name}", os.path.isdir(entry)
            if rules is not None and (entry.name == _IGNORE_FILE or _excluded(name, is_folder, rules)):
                continue
            if entry.is_symlink():
                target = self.real_name(name)
                if target is None or (rules is not None and self._is_ignored(target)):
                    continue
            if is_folder:
                yield from self._walk(name, rules, (*above, real))
            elif file := self.tree.files.get(f"{real}/{entry.name}"):
                yield name, file
            elif not os.path.exists(entry):
                self.problems.warn(self.directory / name, "", "a link to nothing is not uploaded; remove it")

    def _is_ignored(self, name: str) -> bool:
        """By the rules where it really lies, so that a link does not bring an ignored file back."""
        rules: dict[str, GitIgnoreSpec] = {}
        for path in (*reversed(PurePosixPath(name).parents), PurePosixPath(name)):
            if _excluded(str(path), os.path.isdir(self.directory / path), rules):
                return True
            if _IGNORE_SCOPE.match(f"{path}/") and self.has(f"{path}/{_IGNORE_FILE}"):
                rules[str(path)] = self._rules(f"{path}/{_IGNORE_FILE}")
        return False

    def _rules(self, name: str) -> GitIgnoreSpec:
        try:
            return GitIgnoreSpec.from_lines(self._text(name).split("\n"))
        except (ValueError, re.error) as error:
            self.problems.error(self.directory / name, "", f"{error}; write patterns as in a .gitignore")
            return GitIgnoreSpec.from_lines([])


def _is_within(name: str, parts: set[str]) -> bool:
    return any(name == part or name.startswith(part + "/") for part in parts)


def _excluded(name: str, is_folder: bool, rules: dict[str, GitIgnoreSpec]) -> bool:
    """As in git, the nearest file that has an opinion decides."""
    for folder, spec in reversed(rules.items()):
        inner = PurePosixPath(name).relative_to(folder).as_posix()
        verdict = spec.check_file(inner + "/" if is_folder else inner).include
        if verdict is not None:
            return verdict
    return False
