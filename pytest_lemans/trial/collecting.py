"""Runs a task's collectors in the agent's sandbox, takes its artifacts out, and stores them with the trial."""

import posixpath
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pytest_lemans.bench.task import Artifact, Task
from pytest_lemans.errors import TransferError
from pytest_lemans.results.store import RESULT
from pytest_lemans.sandboxes.commands import CommandError, empty_directories, remove_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.sandboxes.transfer import MEGABYTE, read_member
from pytest_lemans.text import one_line, tail
from pytest_lemans.trial.acting import TaskSandbox
from pytest_lemans.trial.artifacts import store_artifacts
from pytest_lemans.trial.crossing import Entries, entries_of, fetched, storage_bytes
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.request import RunContext
from pytest_lemans.trial.shell import STAGING, call
from pytest_lemans.trial.stage import Stage
from pytest_lemans.trial.variables import resolve

DROP_FOLDER = "/logs/artifacts"
MAX_STORED_FILES = 1000
MAX_STORED_FILE_BYTES = 64 * MEGABYTE
MAX_STORED_BYTES = 256 * MEGABYTE
_MAX_BYTES_ONLY_TO_STORE = 1024 * MEGABYTE
_TIMEOUT = 600
_ABSENCES = {"missing": "is missing", "link": "is a link, or lies behind one of the agent's"}

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Collected:
    source: str
    """Absolute."""
    stored_as: str
    archive: tarfile.TarFile | None
    """None for an empty folder, and for what is absent."""
    entries: Entries
    """A folder's contents, or a file under its own name."""
    is_folder: bool = True
    is_absent: bool = False
    """The agent's sandbox has nothing there, and so must the grader's."""


@contextmanager
def collected(sandbox: Sandbox, task: Task, run: RunContext, warn: Warn) -> Iterator[list[Collected]]:
    """Raises for an artifact that cannot be copied only if the grade depends on it."""
    verifier = task.verifier
    if not (verifier.by_reward_file or verifier.collectors or verifier.artifacts or verifier.environment):
        yield []
        return
    _run_collectors(sandbox, task, run, warn)
    artifacts = list(verifier.artifacts)
    if all(_source(task, artifact) != DROP_FOLDER for artifact in artifacts):
        artifacts.append(Artifact(DROP_FOLDER))
    with ExitStack() as archives:
        found, notes = [], []
        for artifact in artifacts:
            try:
                taken = _take(sandbox, task, artifact, archives)
            except (CommandError, TransferError) as error:
                if has_own_sandbox(task):
                    raise TransferError(f"the artifact {artifact.source} could not be taken: {error}") from error
                taken = f"could not be taken ({one_line(str(error))})"
            if isinstance(taken, Collected):
                found.append(taken)
            elif (_source(task, artifact), taken) != (DROP_FOLDER, _ABSENCES["missing"]):
                notes.append(f"{artifact.source} {taken}")
                found.append(Collected(_source(task, artifact), "", None, {}, is_folder=False, is_absent=True))
        if notes:
            warn(f"the artifact {'; '.join(notes)}")
        yield found


def answer(output: str) -> str:
    """What a function of artifacts.sh printed. An image's BASH_ENV or a missing locale may print first."""
    return output.partition("lemans-answer\n")[2]


def has_own_sandbox(task: Task) -> bool:
    """Whether the grader sees only the artifacts."""
    return task.verifier.isolation == "fresh" and task.verifier.environment is not None


def store_collected(record: TrialRecord, stage: Stage, artifacts: Sequence[Collected]) -> None:
    root = stage.artifacts_folder
    files: dict[str, bytes] = {}
    room, left_out, example = MAX_STORED_BYTES, 0, ""
    for artifact in artifacts:
        for name, entry in artifact.entries.items():
            path = posixpath.normpath(f"{root}/{artifact.stored_as}/{name if artifact.is_folder else ''}")
            # Readers take a file of that name for a trial.
            path += ".txt" if posixpath.basename(path) == RESULT else ""
            member = artifact.entries[entry.linkname] if entry.islnk() else entry
            if member.isdir() or path in files:
                continue
            fits = member.size <= min(room, MAX_STORED_FILE_BYTES) and len(files) < MAX_STORED_FILES
            if artifact.archive and member.isreg() and fits and path.startswith(f"{root}/"):
                files[path] = read_member(artifact.archive, member)
                room -= member.size
            else:
                left_out, example = left_out + 1, example or path[:100]
    store_artifacts(record, files)
    if left_out:
        record.warn(
            f"{left_out} entries of the artifacts were not stored, such as {example!r}: a step keeps "
            f"{MAX_STORED_FILES} regular files of up to {MAX_STORED_FILE_BYTES // MEGABYTE} MB, "
            f"{MAX_STORED_BYTES // MEGABYTE} MB in all"
        )


def _run_collectors(sandbox: Sandbox, task: Task, run: RunContext, warn: Warn) -> None:
    for collector in task.verifier.collectors:
        acting = TaskSandbox(sandbox, resolve(task.environment.variables, run), collector.user)
        ran = acting.exec(collector.command, timeout=collector.timeout, cwd=task.environment.workdir)
        if ran.exit_code != 0:
            ending = "timed out" if ran.timed_out else f"failed with status {ran.exit_code}"
            output = " ".join(tail(ran.output, 200).split())
            warn(f"the collector `{one_line(collector.command)}` {ending}: {output}".removesuffix(": "))


def _source(task: Task, artifact: Artifact) -> str:
    return "/" + posixpath.normpath(posixpath.join(task.environment.workdir, artifact.source)).lstrip("/")


def _take(sandbox: Sandbox, task: Task, artifact: Artifact, archives: ExitStack) -> Collected | str:
    """The artifact, or why there is none."""
    source = _source(task, artifact)
    if source == "/":
        raise TransferError("it is the whole file system; name the files or folders that matter")
    stored_as = artifact.destination or source
    command = empty_directories(STAGING) + call("artifacts", "locate", source, STAGING)
    try:
        kind, _, folder = answer(run_checked(sandbox, "finding it", command, timeout=_TIMEOUT)).partition("\n")
        if kind == "empty" and source != DROP_FOLDER:
            return Collected(source, stored_as, None, {})
        if kind not in ("file", "folder"):
            return _ABSENCES["link" if kind == "link" else "missing"]
        graded = has_own_sandbox(task)
        limit = storage_bytes(task.environment) if graded else _MAX_BYTES_ONLY_TO_STORE
        archive = archives.enter_context(fetched(sandbox, folder.removesuffix("\n"), limit, unlocking=graded))
        entries = entries_of(archive, source, lambda name: kind == "folder" and _excluded(name, artifact.exclude))
    except tarfile.TarError as error:
        raise TransferError(f"it arrived damaged: {one_line(str(error))}") from error
    finally:
        sandbox.exec(remove_directories(STAGING), timeout=_TIMEOUT)
    if kind == "folder":
        return Collected(source, stored_as, archive, entries)
    if "file" not in entries or not entries["file"].isreg():
        return _ABSENCES["missing"]
    return Collected(source, stored_as, archive, {posixpath.basename(source): entries["file"]}, is_folder=False)


def _excluded(name: str, patterns: Sequence[str]) -> bool:
    """As in tar, a pattern matches at any depth unless it starts with `./`, and `*` matches a slash too."""
    return any(
        fnmatchcase(f"./{name}", pattern if pattern.startswith("./") else f"*/{pattern}") for pattern in patterns
    )
