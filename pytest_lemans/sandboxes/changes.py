"""All that differs between a sandbox and its image, taken out of one sandbox and put into another.

A sandbox may offer `save_changes` and `load_changes`, so that no program inside it has a say. For any other, its own
`find` and `tar` do the work. An agent that has replaced those can claim only changes that it could as well have made.
"""

import os
import shlex
import shutil
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO

from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.archive import (
    MEGABYTE,
    Entries,
    entries_of,
    fetch,
    is_plain_file,
    member_name,
    open_untrusted,
    spool,
)
from pytest_lemans.sandboxes.common import bash_script, empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line

_TRANSIT = "/var/lib/lemans/changes"
_TIMEOUT = 600
LONGEST_LIST = 128 * MEGABYTE


@dataclass(frozen=True)
class Changes:
    """Paths are absolute."""

    archive: tarfile.TarFile
    entries: Entries
    """What is new or changed. A folder comes before what lies in it."""
    gone: Collection[str]
    """What the image has and the sandbox has not, or has as another kind of thing."""
    size: int
    borrowed: Mapping[str, tarfile.TarFile] = field(default_factory=dict)
    """The archives of those paths whose content lies in another."""

    def content(self, path: str) -> IO[bytes] | None:
        file = self.file(path)
        return self.borrowed.get(path, self.archive).extractfile(file) if file.isreg() else None

    def read(self, path: str, limit: int = MEGABYTE) -> bytes:
        content = self.content(path)
        return content.read(limit) if content else b""

    def file(self, path: str) -> tarfile.TarInfo:
        """The entry that holds its content, which for a hard link is another."""
        entry = self.entries[path]
        return self.entries.get(f"/{entry.linkname}", entry) if entry.islnk() else entry

    def same_as(self, other: "Changes", path: str) -> bool:
        if path not in other.entries:
            return False
        ours, theirs = self.file(path), other.file(path)
        if any(
            getattr(ours, key) != getattr(theirs, key) for key in ("type", "mode", "uid", "gid", "size", "linkname")
        ):
            return False
        first, second = self.content(path), other.content(path)
        return not first or not second or all(part == second.read(MEGABYTE) for part in _parts(first))

    def without(self, before: "Changes", after: "Changes") -> "Changes":
        """As if what happened between those two never had. What has been changed again since stays."""
        kept = {path: self.file(path) for path in self.entries if not self.same_as(after, path)}
        removed_since = after.entries.keys() - self.entries.keys()
        earlier = before.entries.keys() - kept.keys() - removed_since
        entries = kept | {path: before.file(path) for path in earlier}
        for path in kept:
            while (path := path.rpartition("/")[0]) in self.entries and path not in entries:
                entries[path] = self.entries[path]
        gone = dict.fromkeys([*before.gone, *(path for path in self.gone if path not in after.gone)])
        borrowed = dict.fromkeys(earlier, before.archive)
        return replace(self, entries=dict(sorted(entries.items())), gone=gone, borrowed=borrowed)


def _parts(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(MEGABYTE), b"")


def watch(sandbox: Sandbox) -> None:
    """Called on a sandbox that has just started, if its changes are to be saved."""
    if not hasattr(sandbox, "save_changes"):
        _run(sandbox, "listing the sandbox's files", "note_start")


@contextmanager
def saved(sandbox: Sandbox, limit: int, *, ignoring: Collection[str]) -> Iterator[Changes]:
    """Raises `TransferError` beyond `limit` bytes. The folders in `ignoring` are left out."""
    below = tuple(f"{folder}/" for folder in ignoring)
    with spool() as buffer:
        save = getattr(sandbox, "save_changes", None)
        gone = save(buffer, limit=limit) if save else _save_from_inside(sandbox, buffer, limit)
        size = buffer.tell()
        buffer.seek(0)
        try:
            archive = open_untrusted(buffer)
            entries = entries_of(archive, "the sandbox", lambda name: f"/{name}/".startswith(below), sparse=True)
        except tarfile.TarError as error:
            raise TransferError(f"the sandbox's files arrived damaged: {one_line(str(error))}") from error
        names = (member_name(tarfile.TarInfo(path.lstrip("/"))) for path in gone)
        kept = [f"/{name}" for name in names if name and not f"/{name}/".startswith(below)]
        yield Changes(archive, {f"/{name}": entries[name] for name in sorted(entries)}, dict.fromkeys(kept), size)


def load(sandbox: Sandbox, remove: Collection[str], files: Iterable[tuple[str, tarfile.TarInfo, Changes]]) -> None:
    """Remove some paths, then write others with the header given, and the content that `Changes` has for them."""
    if remove:
        _run(sandbox, "removing what the agent removed", "remove_paths", *remove)
    with spool() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as sent:
            first_names: dict[int, str] = {}
            for path, header, source in files:
                header.name, original = path[1:], source.file(path)
                if original.isreg() and (first := first_names.setdefault(id(original), header.name)) != header.name:
                    header.type, header.linkname, header.size = tarfile.LNKTYPE, first, 0
                sent.addfile(header, source.content(path) if header.isreg() else None)
                sent.members.clear()  # type: ignore[attr-defined]
            is_empty = not sent.offset
        buffer.seek(0)
        if not is_empty:
            put = getattr(sandbox, "load_changes", None)
            put(buffer) if put else _load_from_inside(sandbox, buffer)


def _save_from_inside(sandbox: Sandbox, archive: IO[bytes], limit: int) -> list[str]:
    _run(sandbox, "packing the sandbox's changes", "pack_changes", limit // 1024 + 1, fresh=True)
    gone = b""
    with fetch(sandbox, _TRANSIT, limit=limit + LONGEST_LIST) as packed:
        for member in packed:
            content = packed.extractfile(member) if is_plain_file(member) else None
            if content and member_name(member) == "gone":
                gone = content.read(LONGEST_LIST)
            elif content and member_name(member) == "changes.tar":
                shutil.copyfileobj(content, archive)
    return os.fsdecode(gone).split("\0")


def _load_from_inside(sandbox: Sandbox, archive: IO[bytes]) -> None:
    """`upload` would give every file to root."""
    with spool() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as outer:
            member = tarfile.TarInfo("changes.tar")
            member.size = archive.seek(0, os.SEEK_END)
            archive.seek(0)
            outer.addfile(member, archive)
        buffer.seek(0)
        sandbox.upload(buffer, _TRANSIT)
    _run(sandbox, "unpacking the agent's changes", "unpack_changes")


def _run(sandbox: Sandbox, purpose: str, function: str, *arguments: object, fresh: bool = False) -> None:
    script = f"transit={_TRANSIT}\n{bash_script(__file__, 'changes')}{empty_directories(_TRANSIT) if fresh else ''}"
    run_checked(sandbox, purpose, f"{script}{function} {quoted_paths(map(str, arguments))}", timeout=_TIMEOUT, cwd="/")


def quoted_paths(paths: Iterable[str]) -> str:
    """For bash. A name that is not UTF-8 would not survive as text."""
    return " ".join(
        shlex.quote(path)
        if path.isprintable()
        else "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(path)) + "'"
        for path in paths
    )
