"""All that an agent changed on disk in one step, stored so that it can be graded again.

A task with a task.toml may be solved anywhere in its sandbox, so a patch of its workdir is not enough.
"""

import copy
import gzip
import hashlib
import io
import os
import tarfile
import zlib
from pathlib import Path

from pytest_lemans.errors import LemansError, TransferError
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.sandboxes.archive import MEGABYTE, entries_of, open_untrusted
from pytest_lemans.sandboxes.changes import Changes, load
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line

WORK = "work.tgz"
WORK_LIMIT = 128 * MEGABYTE
# Below a folder that is never part of the work.
_REMOVED = "/var/lib/lemans/removed"


class WorkPacker:
    def __init__(self, start: Changes) -> None:
        self._known = _fingerprints(start)
        self._gone = set(start.gone)

    def pack(self, now: Changes) -> bytes:
        """What differs from the step before. Raises `TransferError` if that cannot be stored whole."""
        known, self._known = self._known, _fingerprints(now)
        changed = [path for path, mark in self._known.items() if known.get(path) != mark]
        of_another_kind = (path for path in changed if path in known and known[path][0] != self._known[path][0])
        removed = sorted({*(known.keys() - self._known.keys()), *of_another_kind, *({*now.gone} - self._gone)})
        self._gone = set(now.gone)
        if sum(now.file(path).size + tarfile.BLOCKSIZE for path in changed) > WORK_LIMIT:
            raise TransferError(f"the agent changed more than {WORK_LIMIT // MEGABYTE} MB")
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            listing, names = tarfile.TarInfo(_REMOVED[1:]), os.fsencode("\0".join(removed))
            listing.size = len(names)
            archive.addfile(listing, io.BytesIO(names))
            for path in changed:
                header = copy.copy(now.file(path))
                header.name = path[1:]
                archive.addfile(header, now.content(path))
        content = buffer.getvalue()
        if Redactor.from_environment().bytes(content) != content:
            raise TransferError("the work holds a secret of this machine")
        return gzip.compress(content, compresslevel=1, mtime=0)


def _fingerprints(changes: Changes) -> dict[str, tuple[object, ...]]:
    marks: dict[str, tuple[object, ...]] = {}
    for path in changes.entries:
        file, digest = changes.file(path), hashlib.sha256()
        if content := changes.content(path):
            while part := content.read(MEGABYTE):
                digest.update(part)
        marks[path] = (file.isdir(), file.type, file.mode, file.uid, file.gid, file.linkname, digest.digest())
    return marks


def redo(sandbox: Sandbox, file: Path) -> None:
    """Bring a stored step's work into a sandbox that stands where that step began."""
    try:
        with gzip.open(file) as packed:
            # Names take room too.
            content = packed.read(4 * WORK_LIMIT)
        archive = open_untrusted(io.BytesIO(content))
        entries = {f"/{name}": entry for name, entry in entries_of(archive, file.name, sparse=True).items()}
        work = Changes(archive, entries, (), len(content))
        removed = os.fsdecode(work.read(_REMOVED, WORK_LIMIT)).split("\0")
    except (OSError, EOFError, zlib.error, tarfile.TarError, KeyError) as error:
        raise LemansError(f"{file} cannot be read: {one_line(str(error))}") from error
    files = ((path, copy.copy(work.file(path)), work) for path in entries if path != _REMOVED)
    load(sandbox, list(filter(None, removed)), files)
