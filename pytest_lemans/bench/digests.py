"""What tells one version of a task from another: its files, its settings and its commit."""

import dataclasses
import hashlib
import json
import os
import re
import stat
import struct
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_lemans.bench.fetch import commit_of
from pytest_lemans.bench.git import run_git
from pytest_lemans.bench.locate import BENCH_FILES, INSTRUCTION, LABELS, TASK_TOML, fetched_home, leaves_fetched
from pytest_lemans.bench.problems import LARGEST_FILE, LimitError, Problems, check_size
from pytest_lemans.bench.task import AgentSettings, Artifact, Collector, EnvironmentSettings, Image, Network, Task
from pytest_lemans.bench.textfiles import TaskFile, is_grader_or_patch, report_saving_faults
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.model import Revision

# Hashes folders by the gem's formula, reading each file once.

DIGEST_LENGTH = 16
DOCKERFILE = "Dockerfile"

_LITTER = frozenset({"__pycache__", ".DS_Store"})
_PARSED_FILES = frozenset({INSTRUCTION, LABELS, TASK_TOML, *BENCH_FILES})
# The folders of a task that also need a hash of their own.
_HASHED_APART = ("environment", "verification")
_GRADER = re.compile(r"(?:tests[.\d]*/)?(?:test\.sh|verify[.\d]*|verification_test[.\d]+(?:py|rb))")
_CHUNK = 1 << 20


@dataclass
class Tree:
    """The regular files below a folder."""

    digest: str = ""
    files: dict[str, TaskFile] = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)
    """The very bytes that were hashed, for the files that the host parses."""
    links: list[str] = field(default_factory=list)
    """Links to a folder, to nothing or out of a fetched repository, which are neither hashed nor uploaded."""
    files_digest: str = ""
    """What `digest` would be without a bench file at the top."""

    def below(self, folder: str) -> dict[str, TaskFile]:
        prefix = folder + "/"
        inside = ((name[len(prefix) :], file) for name, file in self.files.items() if name.startswith(prefix))
        return {name: replace(file, name=name) for name, file in inside}


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def short_digest(parts: Iterable[str]) -> str:
    return sha256("".join(parts).encode())[:DIGEST_LENGTH]


class Hasher:
    """Remembers what it has hashed, so that a folder or file that tasks share costs one reading."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._trees: dict[Path, Tree] = {}
        self._files: dict[Path, TaskFile] = {}
        self._graders: dict[Path, bytes] = {}

    def tree(self, directory: Path) -> Tree:
        """A missing folder is an empty one."""
        if directory not in self._trees:
            self._trees[directory] = self._scan(directory)
        return self._trees[directory]

    def file(self, source: Path, name: str) -> TaskFile:
        """Raises OSError."""
        if source not in self._files:
            self._files[source] = _read(source, name, [], None)
        return replace(self._files[source], name=name)

    def content(self, source: Path) -> bytes | None:
        """None for a file that is too large to parse. Raises OSError."""
        if source in self._graders:
            return self._graders[source]
        return source.read_bytes() if source.stat().st_size <= LARGEST_FILE else None

    def image(self, reference: str | None, dockerfile: Path | None) -> Image | None:
        if dockerfile is None:
            return Image(sha256(reference.encode()), reference=reference) if reference else None
        digest = self.tree(dockerfile.parent).digest
        if dockerfile.name != DOCKERFILE:
            # Two Dockerfiles in one folder are two images, and an image is cached by its digest.
            digest = sha256(digest.encode() + os.fsencode(dockerfile.name))
        return Image(digest, dockerfile=dockerfile)

    def _scan(self, directory: Path) -> Tree:
        tree, whole = Tree(), hashlib.sha256()
        parts: dict[str, hashlib._Hash] = {}
        names = list(self._walk(str(directory), "", tree.links))
        without_settings = hashlib.sha256() if any(name in BENCH_FILES for name in names) else None
        for name in names:
            source, hashes = directory / name, [(whole, name)]
            if without_settings and name not in BENCH_FILES:
                hashes.append((without_settings, name))
            folder, _, rest = name.partition("/")
            if rest and folder in _HASHED_APART:
                hashes.append((parts.setdefault(folder, hashlib.sha256()), rest))
            grades = _GRADER.fullmatch(name) is not None
            chunks: list[bytes] | None = [] if name in _PARSED_FILES or grades or is_grader_or_patch(name) else None
            try:
                tree.files[name] = self._files[source] = _read(source, name, hashes, chunks)
            except LimitError as error:
                self._problems.error(source, "", str(error))
                continue
            except OSError as error:
                self._problems.unreadable(source, error)
                continue
            if name in _PARSED_FILES:
                tree.contents[name] = b"".join(chunks or ())
            elif chunks:
                report_saving_faults(source, b"".join(chunks), self._problems)
            if grades and sum(map(len, chunks or ())) <= LARGEST_FILE:
                self._graders[source] = b"".join(chunks or ())
        tree.digest, tree.files_digest = whole.hexdigest(), (without_settings or whole).hexdigest()
        for folder, part in parts.items():
            links = [link.partition("/")[2] for link in tree.links if link.startswith(folder + "/")]
            self._trees.setdefault(directory / folder, Tree(part.hexdigest(), tree.below(folder), links=links))
        return tree

    def _walk(self, directory: str, prefix: str, links: list[str]) -> Iterator[str]:
        try:
            with os.scandir(directory) as listing:
                entries = sorted(listing, key=lambda entry: os.fsencode(entry.name))
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            self._problems.unreadable(Path(directory), error)
            return
        for entry in entries:
            if entry.name in _LITTER:
                continue
            if entry.is_symlink() and (not os.path.isfile(entry.path) or leaves_fetched(Path(entry), Path(directory))):
                links.append(prefix + entry.name)
            elif entry.is_dir():
                yield from self._walk(entry.path, f"{prefix}{entry.name}/", links)
            elif entry.is_file():
                yield prefix + entry.name


def _read(source: Path, name: str, trees: "list[tuple[hashlib._Hash, str]]", chunks: list[bytes] | None) -> TaskFile:
    """Feeds the file to each tree's hash, under its path in that tree, and to `chunks`."""
    own = hashlib.sha256()
    descriptor = os.open(source, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        if chunks is not None and name in _PARSED_FILES:
            check_size(status.st_size)
        for tree, path in trees:
            encoded = os.fsencode(path)
            tree.update(struct.pack(">QQ", len(encoded), status.st_size) + encoded)
        left = status.st_size
        while left and (chunk := os.read(descriptor, min(left, _CHUNK))):
            left -= len(chunk)
            own.update(chunk)
            for tree, _ in trees:
                tree.update(chunk)
            if chunks is not None:
                chunks.append(chunk)
    finally:
        os.close(descriptor)
    return TaskFile(name, source, own.hexdigest(), executable=bool(status.st_mode & stat.S_IXUSR))


# The settings that a result stores, and their digest.

# Every field of the settings is stored unless it is listed here, so a new one cannot be forgotten.
_LEFT_OUT: dict[str, type | tuple[type, ...]] = {
    "source": TaskFile,  # a host path
    "verbatim": TaskFile,  # follows from where the file lies
    "sandbox_ttl": EnvironmentSettings,  # can void a trial, but never change a grade
    "image": EnvironmentSettings,  # stored as its digest
    "compose": EnvironmentSettings,  # host paths; the task's digest covers the files
    "service": (Artifact, Collector),  # only a task.toml names one, and the task's digest covers that
    "prices": AgentSettings,  # stored for the trial's model only
    "concurrency": AgentSettings,
    "vouched": Network,  # describes the machine
}


def stored_settings(task: Task, model: str | None) -> dict[str, Any]:
    """Every effective setting that can change a grade, as plain JSON values that are the same on any machine.

    Trials are compared by these values. A new key needs the value that older results imply, in `results.identity`.
    """
    image = task.environment.image
    if image and task.environment.backend == "local" and not image.build_script:
        image = None
    prices = task.agent.prices_of(model) if model else None
    agent = _plain(task.agent) | {"model": model, "prices": _plain(prices)}
    if not task.agent.remove:
        # The digests of trials that were stored before this key existed must stay today's.
        del agent["remove"]
    return {
        "environment": _plain(task.environment) | {"image": image.digest if image else None},
        "agent": agent,
        "verifier": _plain(task.verifier) | {"shared_tests": _shared_tests(task)},
    }


def settings_digest(task: Task, model: str | None) -> str:
    return digest_of(stored_settings(task, model))


def instruction_digest(task: Task) -> str:
    """Of what the agent is told. Unlike the task's digest, it outlives a change to the tests."""
    return digest_of([step.instruction for step in task.steps])


def _shared_tests(task: Task) -> str | None:
    """The task digest misses tests from outside the task's folder, such as those behind a linked `tests`."""
    files = [file for step in task.steps for file in step.tests if not file.source.is_relative_to(task.directory)]
    graders = [step.grader for step in task.steps if step.grader]
    return digest_of([*((file.name, file.sha256) for file in files), *graders]) if files else None


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if not isinstance(value, _LEFT_OUT.get(field.name, ()))
        }
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def digest_of(value: Any) -> str:
    return short_digest([json.dumps(value, sort_keys=True, separators=(",", ":"))])


# The commit that a bench was run at.

_DIRTY_MARK = "~!"
_HEAD = "# branch.oid "
_TIMEOUT = 60


def bench_revision(directory: Path) -> Revision:
    """From COMMIT_SHA if that is set, else from git. Both fields are None outside git."""
    if fetched_home(directory) and not commit_of(directory):
        return Revision(commit=None, dirty=None)
    if not fetched_home(directory) and (stated := os.environ.get("COMMIT_SHA", "").strip()):
        return Revision(commit=stated.removesuffix(_DIRTY_MARK), dirty=stated.endswith(_DIRTY_MARK))
    lines = _git_status(directory).splitlines()
    commit = next((line.removeprefix(_HEAD) for line in lines if line.startswith(_HEAD)), None)
    if commit in (None, "(initial)"):
        return Revision(commit=None, dirty=None)
    return Revision(commit=commit, dirty=any(not line.startswith("# ") for line in lines))


def _git_status(directory: Path) -> str:
    arguments = ("--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind")
    try:
        status = run_git(directory, *arguments, timeout=_TIMEOUT)
    except (ConfigError, subprocess.TimeoutExpired):
        return ""
    return "" if status.returncode else status.stdout.decode(errors="replace")
