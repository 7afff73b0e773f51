"""How the agent's work reaches the grader."""

import posixpath
import shlex
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import ClassVar, Protocol

from pytest_lemans.bench.task import MAIN_SERVICE, Artifact, EnvironmentSettings, Task, VerifierSettings
from pytest_lemans.errors import TransferError
from pytest_lemans.graders.grader import TESTS
from pytest_lemans.results.store import RESULT
from pytest_lemans.sandboxes.archive import (
    MEGABYTE,
    Entries,
    cleaned,
    entries_of,
    exported,
    fetched,
    leaving_links,
    open_untrusted,
    read_member,
    replace_workdir,
    spool,
    storage_bytes,
)
from pytest_lemans.sandboxes.changes import Changes
from pytest_lemans.sandboxes.common import CommandError, empty_directories, remove_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox, Service, service_of
from pytest_lemans.text import one_line, tail
from pytest_lemans.trial.commands import STAGING, TaskSandbox, answer, call, give_to, holds_the_system, other_user_id
from pytest_lemans.trial.environment import Environment, Trial
from pytest_lemans.trial.record import TrialFailure, TrialRecord, blame, store_artifacts
from pytest_lemans.trial.request import RunContext, Stage, resolve
from pytest_lemans.trial.sealed import sealed_copy

# Runs a task's collectors in the agent's sandbox, takes its artifacts out, and stores them with the trial.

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
    if all((artifact.service, _source(task, artifact)) != (MAIN_SERVICE, DROP_FOLDER) for artifact in artifacts):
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
        if collector.service == MAIN_SERVICE:
            acting = TaskSandbox(sandbox, resolve(task.environment.variables, run), collector.user)
            ran = acting.exec(collector.command, timeout=collector.timeout, cwd=task.environment.workdir)
        else:
            service = service_of(sandbox, collector.service)
            ran = service.exec(collector.command, timeout=collector.timeout, user=collector.user)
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
    stored_as, graded = artifact.destination or source, has_own_sandbox(task)
    limit = storage_bytes(task.environment) if graded else _MAX_BYTES_ONLY_TO_STORE
    if artifact.service != MAIN_SERVICE:
        return _take_from(service_of(sandbox, artifact.service), artifact, source, limit, archives)
    command = empty_directories(STAGING) + call("artifacts", "locate", source, STAGING)
    try:
        kind, _, folder = answer(run_checked(sandbox, "finding it", command, timeout=_TIMEOUT)).partition("\n")
        if kind == "empty" and source != DROP_FOLDER:
            return Collected(source, stored_as, None, {})
        if kind not in ("file", "folder"):
            return _ABSENCES["link" if kind == "link" else "missing"]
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


def _take_from(service: Service, artifact: Artifact, source: str, limit: int, archives: ExitStack) -> Collected | str:
    buffer = archives.enter_context(spool())
    kind = service.download(source, buffer, limit=limit)
    if kind in _ABSENCES:
        return _ABSENCES[kind]
    buffer.seek(0)
    try:
        archive = open_untrusted(buffer)
        entries = entries_of(archive, source, lambda name: kind == "folder" and _excluded(name, artifact.exclude))
    except tarfile.TarError as error:
        raise TransferError(f"it arrived damaged: {one_line(str(error))}") from error
    return Collected(source, artifact.destination or source, archive, entries, is_folder=kind == "folder")


def _excluded(name: str, patterns: Sequence[str]) -> bool:
    """As in tar, a pattern matches at any depth unless it starts with `./`, and `*` matches a slash too."""
    return any(
        fnmatchcase(f"./{name}", pattern if pattern.startswith("./") else f"*/{pattern}") for pattern in patterns
    )


# Puts the agent's artifacts into a grader's own sandbox, each at its source path.

_OPEN_FOLDER = """
[[ -d $FOLDER ]] || { rm -f -- "$FOLDER" && mkdir -p -- "$FOLDER"; } || exit
[[ -w $FOLDER ]] || chmod u+w -- "$FOLDER" || exit
"""
_REMOVE = """
[[ -e $PLACE || -L $PLACE ]] || exit 0
[[ -w ${PLACE%/*}/ ]] || chmod u+w -- "${PLACE%/*}/"
[[ -L $PLACE ]] || chmod -R u+rwX -- "$PLACE" 2>/dev/null
rm -rf -- "$PLACE"
"""


def place_artifacts(sandbox: Sandbox, artifacts: Sequence[Collected], verifier: VerifierSettings, warn: Warn) -> None:
    """An artifact replaces what the image has at its path, and an absent one removes it."""
    owner = other_user_id(sandbox, verifier.user) if artifacts else None
    # A folder comes before what lies in it, which it would otherwise replace.
    for artifact in sorted(artifacts, key=lambda artifact: artifact.source):
        if place := _place_artifact(sandbox, artifact, (TESTS, verifier.logs_dir), warn):
            give_to(sandbox, owner, place)


def _place_artifact(sandbox: Sandbox, artifact: Collected, reserved: Sequence[str], warn: Warn) -> PurePosixPath | None:
    """Where it really landed. Links of the image and of earlier artifacts may lead anywhere."""
    folder, name = (artifact.source, "") if artifact.is_folder else posixpath.split(artifact.source)
    real_folder, *real_reserved = _real_paths(sandbox, folder, *reserved)
    guarded = [*real_reserved, *map(PurePosixPath, reserved)]

    def is_allowed(path: PurePosixPath, is_folder: bool) -> bool:
        return not any(path.is_relative_to(own) or (own.is_relative_to(path) and not is_folder) for own in guarded)

    place = real_folder / name
    if artifact.is_absent:
        if is_allowed(place, is_folder=False):
            with blame("environment_error"):
                purpose = f"removing the artifact {artifact.source} from the grader's sandbox"
                run_checked(sandbox, purpose, _REMOVE, timeout=_TIMEOUT, env={"PLACE": str(place)}, cwd="/")
        return None
    if not is_allowed(place, artifact.is_folder):
        warn(f"the artifact {artifact.source} was not graded: it would land on {' or '.join(reserved)}")
        return None

    entries = artifact.entries
    dropped = set(leaving_links(entries, artifact.source))
    if surrounds_reserved := any(own.is_relative_to(place) for own in guarded):
        dropped |= {name for name, member in entries.items() if not is_allowed(place / name, member.isdir())}
        dropped |= {name for name, member in entries.items() if member.islnk() and member.linkname in dropped}
        clear = "true"
    elif artifact.is_folder:
        clear = empty_directories(str(place))
    else:
        clear = f"rm -rf -- {shlex.quote(str(place))}"
    if lost := [name for name in dropped if not entries[name].isdir()]:
        warn(
            f"{len(lost)} entries of the artifact {artifact.source} were not graded, such as {min(lost)[:100]!r}: "
            + (f"they would land on {' or '.join(reserved)}, or are" if surrounds_reserved else "they are")
            + " links that leave it"
        )
    # An untouched sandbox lacks the artifact, so its grading would not show that the place is unfit for any work.
    with blame("environment_error"):
        command = f"umask 022\n{_OPEN_FOLDER}{clear}"
        purpose = f"making room for the artifact {artifact.source} in the grader's sandbox"
        run_checked(sandbox, purpose, command, timeout=_TIMEOUT, env={"FOLDER": str(real_folder)}, cwd="/")
    if artifact.archive:
        with cleaned(artifact.archive, entries, dropped) as buffer:
            sandbox.upload(buffer, str(real_folder))
    return place


def _real_paths(sandbox: Sandbox, *folders: str) -> list[PurePosixPath]:
    output = run_checked(sandbox, f"finding {folders[0]}", call("artifacts", "real_paths", *folders))
    lines = answer(output).split("\n")[:-1]
    if len(lines) != len(folders):
        raise TransferError(f"{folders[0]} leads to a folder with a line break in its name")
    return [PurePosixPath("/", line.lstrip("/")) for line in lines]


# How the agent's work reaches the grader.


@dataclass(frozen=True)
class Work:
    """What an agent has left."""

    environment: Environment
    final: bool
    """Nobody comes back to the environment, so it may be stopped."""
    warn: Warn = lambda warning: None
    baseline: Changes | None = None
    """What the sandbox held before the agent came. Only a sealed grading needs it."""
    on_copy: Callable[[Sandbox, list[str]], None] = lambda sandbox, held_back: None
    """Is given a sealed copy before the grader is, and the paths that were held back."""
    artifacts: Sequence[Collected] = ()

    def release(self) -> None:
        if self.final:
            self.environment.stop()


class Handover(Protocol):
    in_place: ClassVar[bool] = False
    """Whether the grader runs in the agent's own sandbox."""

    def open(self, trial: Trial, work: Work) -> AbstractContextManager[Environment]:
        """The environment in which the grader finds the work."""


class InPlace(Handover):
    """`shared`: the grader gets everything."""

    in_place = True

    @contextmanager
    def open(self, trial: Trial, work: Work) -> Iterator[Environment]:
        yield work.environment


class Sealed(Handover):
    """`sealed`: a new sandbox on the same network gets all that changed, but what would take over its tools."""

    @contextmanager
    def open(self, trial: Trial, work: Work) -> Iterator[Environment]:
        with sealed_copy(trial, work.environment, work.baseline) as (new, held_back):
            work.on_copy(new.main, held_back)
            try:
                yield new
            finally:
                if not work.final:
                    with blame("environment_error"):
                        work.environment.main.switch_network(trial.task.agent.network)


class Workdir(Handover):
    """`fresh`: a new sandbox gets the workdir, and nothing else."""

    @contextmanager
    def open(self, trial: Trial, work: Work) -> Iterator[Environment]:
        settings = work.environment.settings
        with exported(work.environment.main, settings) as workdir:
            work.release()
            with trial.start() as new:
                replace_workdir(new.main, settings.workdir, workdir, work.warn)
                give_to(new.main, other_user_id(new.main, trial.task.verifier.user), settings.workdir)
                yield new


@dataclass(frozen=True)
class Artifacts(Handover):
    """A sandbox of the grader's own gets the artifacts that the task names."""

    settings: EnvironmentSettings

    @contextmanager
    def open(self, trial: Trial, work: Work) -> Iterator[Environment]:
        work.release()
        with trial.start(self.settings) as own:
            place_artifacts(own.main, work.artifacts, trial.task.verifier, work.warn)
            yield own


def handover_of(task: Task) -> Handover:
    """`task` has a step's settings, and its sandbox's real workdir."""
    verifier, workdir = task.verifier, task.environment.workdir
    if verifier.isolation == "shared":
        return InPlace()
    if verifier.isolation == "sealed":
        return Sealed()
    if verifier.environment:
        return Artifacts(verifier.environment)
    if holds_the_system(workdir):
        raise TrialFailure(
            "environment_error",
            f"`fresh` isolation replaces the workdir, and {workdir} holds the system itself; "
            "give the task a workdir of its own, or grade it with `shared` isolation",
        )
    return Workdir()
