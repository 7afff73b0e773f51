"""Brings an orchestrator's trials into a runs directory, and finds those to try again."""

import argparse
import base64
import codecs
import errno
import gzip
import os
import shutil
import tarfile
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, cast

from pytest_lemans.commandline import INTERRUPTED
from pytest_lemans.errors import ConfigError, SandboxError, TransferError
from pytest_lemans.remote import layout
from pytest_lemans.remote.vault import run_checked, warn
from pytest_lemans.reports.rows import Filters, Row, in_default_order, select, unreplaced, versioned
from pytest_lemans.reports.run_files import stored_notes
from pytest_lemans.results.files import is_claimed
from pytest_lemans.results.ledger import LEDGER
from pytest_lemans.results.store import RESULT, TRIAL_ID, TrialDirectory, safe_name
from pytest_lemans.sandboxes.archive import open_untrusted
from pytest_lemans.sandboxes.daytona.machine import Machine
from pytest_lemans.text import counted, one_line, printable

# Adds the trials of an orchestrator's archive to a runs directory. The archive is hostile, and may be incomplete.

LARGEST_ARCHIVE = 32 * 1024**3
"""Bytes, packed or unpacked."""
_MOST_ENTRIES = 2_000_000
_DEEPEST = 100
_LARGEST_READ = 1024**2
_TOP = "runs"
_DISK_FAULTS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_RESERVED = frozenset({"summary.json", "summary.md", "report.csv", RESULT, LEDGER})


def unpack(archive: Path, runs_directory: Path) -> list[str]:
    """The ids of the trials that were added. Raises TransferError, and adds none, if the archive is damaged."""
    return Unpacker(runs_directory).unpack(archive)


class Unpacker:
    """Looks through the runs directory once, for any number of archives."""

    def __init__(self, runs_directory: Path) -> None:
        self._root = runs_directory
        # Wherever it is: a trial that was moved, be it to `_trash`, must not come back and count twice.
        self._known = {trial.name: trial for trial in _trials_below(runs_directory)}

    def lacks(self, trial_id: str) -> bool:
        """Whether a finished trial of this id would be added."""
        here = self._known.get(trial_id)
        return here is None or (_outcome(here) == "pending" and not is_claimed(here))

    def unpack(self, archive: Path) -> list[str]:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            # Hidden, so that no report reads it, and on the same disk, so that a trial arrives by one rename.
            with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=self._root) as name:
                staged, replaced = Path(name, "staged"), Path(name, "replaced")
                staged.mkdir()
                replaced.mkdir()
                _extract(archive, staged)
                top = staged / _TOP if os.listdir(staged) == [_TOP] else staged
                trials = list(_trials_below(top))
                added = [trial.name for trial in trials if self._add(trial, trial.relative_to(top), replaced)]
                for note in stored_notes(top).values():
                    note.store(self._root)
                return added
        except (OSError, EOFError, ValueError, RecursionError, tarfile.TarError, zlib.error) as error:
            if isinstance(error, OSError) and (error.errno in _DISK_FAULTS or not os.path.isdir(self._root)):
                raise ConfigError(f"cannot store trials in {self._root}: {error.strerror}; see --runs-dir") from error
            raise TransferError(f"cannot unpack {one_line(archive.name)}: {one_line(str(error))}") from error

    def _add(self, trial: Path, relative: Path, replaced: Path) -> bool:
        if not self.lacks(trial.name):
            return False
        if target := self._known.get(trial.name):
            if _outcome(trial) in ("pending", None):
                return False
            target.rename(replaced / trial.name)
        else:
            target = self._room_for(relative)
        try:
            trial.rename(target)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False  # Another pull was quicker.
            raise
        self._known[trial.name] = target
        return True

    def _room_for(self, relative: Path) -> Path:
        folder = self._root
        for name in relative.parts[:-1]:
            folder /= name
            if name in _RESERVED or folder.is_symlink() or _is_trial(folder):
                raise ValueError(f"{relative.name} cannot go into {folder}, which is a link, a trial or a file's name")
            folder.mkdir(exist_ok=True)
        return folder / relative.name


def _is_trial(path: Path) -> bool:
    return bool(TRIAL_ID.search(path.name)) and any(os.path.lexists(path / name) for name in (RESULT, LEDGER))


def _trials_below(root: Path) -> Iterator[Path]:
    for parent, names, _ in os.walk(root):
        folders = [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        names.clear()
        for folder in folders:
            if _is_trial(folder):
                yield folder
            else:
                names.append(folder.name)


def _outcome(trial: Path) -> str | None:
    try:
        return TrialDirectory(trial).load().outcome.name
    except (OSError, ValueError):
        return None


class _BoundedGzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        """tarfile reads an extended header whole, whatever size it claims."""
        if size is None or not 0 <= size <= _LARGEST_READ or self.tell() > LARGEST_ARCHIVE:
            raise ValueError("it is too large, or one of its headers is")
        return super().read(size)


def _extract(archive: Path, folder: Path) -> None:
    """Only plain files are written, without their owners and modes."""
    room = min(LARGEST_ARCHIVE, shutil.disk_usage(folder).free)
    with _BoundedGzip(archive) as stream, open_untrusted(cast(IO[bytes], stream)) as entries:
        for count, entry in enumerate(entries, 1):
            room -= entry.size
            if room < 0 or count > _MOST_ENTRIES:
                raise ValueError("it holds more than the limit, or than the disk has room for")
            path = PurePosixPath(entry.name)
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{entry.name} leads out of the runs directory")
            if entry.isfile() and 0 < len(path.parts) <= _DEEPEST:
                _write(entries, entry, folder / path)
        # tarfile takes a damaged header for the end. The checksum, which comes last, tells them apart.
        while rest := stream.read(_LARGEST_READ):
            if rest.strip(b"\0"):
                raise ValueError("it has a damaged header")


def _write(entries: tarfile.TarFile, entry: tarfile.TarInfo, path: Path) -> None:
    content = entries.extractfile(entry)
    assert content is not None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, _LARGEST_READ // 4)
    except OSError as error:
        # An agent chooses the names of its logs, and must not lose us its trial by one that this disk refuses.
        if error.errno not in (errno.ENAMETOOLONG, errno.EILSEQ):
            raise


# `--sync`: shows an orchestrator's log until it ends, and brings its trials here.

_FIRST_POLL, _LONGEST_POLL = 0.2, 3.0
_CHUNK = 90_000
_CRASHED = "crashed"
_STATE = f"if test -e {layout.ENDED}; then s={_CRASHED}; fi; echo $(cat {layout.EXIT_CODE} 2>/dev/null || echo $s)"


def follow(machine: Machine, run_id: str, options: argparse.Namespace) -> int:
    log = _Log(machine)
    try:
        try:
            code = log.show_until_the_end()
        except KeyboardInterrupt:
            warn("stopping the run and fetching its trials; press Ctrl-C again to leave them for pull-runs")
            run_checked(machine, f"touch {layout.CANCEL}", "cancel the run")
            log.show_until_the_end()
            code = INTERRUPTED
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, layout.RUNS_ARCHIVE)
            machine.get(layout.ARCHIVE, archive, LARGEST_ARCHIVE)
            added = unpack(archive, options.runs_dir)
    except SandboxError as error:
        raise SandboxError(
            f"{error}\nSandbox {machine.id} is left as it is. Fetch its trials with: lemans-remote pull-runs {run_id}"
        ) from error
    print(printable(f"{counted(len(added), 'trial')} added to {options.runs_dir}"))
    if not options.keep:
        try:
            machine.delete()
        except SandboxError as error:
            warn(f"sandbox {machine.id} is left to stop itself: {error}")
    return code


class _Log:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._shown = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show_until_the_end(self) -> int:
        pause = _FIRST_POLL
        while True:
            # The state is read first, so that no line is written between the last read and the end.
            read = f"tail -c +{self._shown + 1} {layout.LOG} | head -c {_CHUNK} | base64"
            state, _, encoded = run_checked(self._machine, f"s=running; {_STATE}; {read}", "read the log").partition(
                "\n"
            )
            chunk = base64.b64decode(encoded)
            self._shown += len(chunk)
            print(printable(self._decoder.decode(chunk)), end="", flush=True)
            if len(chunk) == _CHUNK:
                continue
            if state.isdecimal():
                return int(state)
            if state == _CRASHED:
                raise SandboxError("the orchestrator ended before it had archived its trials")
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL)


# Which stored trials `--retry-runs` tries again. They stay where they are, so that their spend still counts.

_LAUNCHED = ".retried"


def due(runs: Path, tasks: Collection[str]) -> list[Row]:
    """The invalid trials that no later try or newer version has replaced, or is about to."""
    if not runs.is_dir():
        raise ConfigError(f"--retry-runs {runs} is not a folder; name a runs directory")
    stored, _ = select([runs], Filters(tasks=tasks), lambda each: (Row.from_result(each.result), each.directory.path))
    paths = {row.trial: path for row, path in stored}
    by_entrant = defaultdict(list)
    for row in versioned([row for row, _ in stored], all_versions=False):
        if not row.left_out:
            by_entrant[row.agent, row.model, row.variant].append(row)
    found = []
    for row in in_default_order(row for rows in by_entrant.values() for row in unreplaced(rows)):
        if (note := _note(runs, row.trial)).exists():
            warn(f"a retry of {row.trial} was launched before: pull it, or delete {note} to pay for another")
        elif not is_claimed(paths[row.trial]):
            found.append(row)
    return found


def note_launch(runs: Path, trial: str, run_id: str) -> None:
    """Until the retry is pulled, nothing else in the runs directory shows it."""
    note = _note(runs, trial)
    try:
        note.parent.mkdir(exist_ok=True)
        note.write_text(f"{run_id}\n")
    except OSError as error:
        warn(f"cannot write {note}: {error.strerror}. Pull {run_id} before the next --retry-runs")


def _note(runs: Path, trial: str) -> Path:
    return runs / _LAUNCHED / f"{safe_name(trial[:-7])}{safe_name(trial[-7:])}"
