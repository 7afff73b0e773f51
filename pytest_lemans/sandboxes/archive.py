"""Files into and out of a sandbox, as tar files. What comes out is hostile."""

import copy
import io
import shlex
import tarfile
import tempfile
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Self

from pytest_lemans.bench.task import EnvironmentSettings
from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.common import empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line, printable

MEGABYTE = 1024 * 1024
_EXTENSIONS = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)
_LARGEST_EXTENSION = 128 * 1024
_MOST_HEADERS = 8
_LARGEST_OFFSET = 2**40


def spool() -> IO[bytes]:
    """A buffer that moves to disk when it grows."""
    return tempfile.SpooledTemporaryFile(max_size=4 * MEGABYTE)


class Parcel:
    """Files read and packed now, to be delivered later and as often as needed."""

    def __init__(self, files: Iterable[TaskFile] = (), generated: Mapping[str, bytes] | None = None) -> None:
        self._archive = spool()
        self.names: set[str] = set()
        self._places: list[tuple[tarfile.TarInfo, int]] = []
        """Each file, and where its content starts. That spares reading the headers again."""
        with tarfile.open(fileobj=self._archive, mode="w") as archive:
            for file in files:
                self._add(archive, file.name, file.read(), file.executable)
            for name, content in (generated or {}).items():
                self._add(archive, name, content, content.startswith(b"#!"))

    def _add(self, archive: tarfile.TarFile, name: str, content: bytes, executable: bool) -> None:
        member = tarfile.TarInfo(name)
        member.size, member.mtime, member.mode = len(content), int(time.time()), 0o755 if executable else 0o644
        archive.addfile(member, io.BytesIO(content))
        self.names.add(name)
        padding = -len(content) % tarfile.BLOCKSIZE
        self._places.append((member, archive.offset - len(content) - padding))

    def _read(self, start: int, size: int) -> bytes:
        self._archive.seek(start)
        return self._archive.read(size)

    def small_files(self) -> dict[str, bytes]:
        """Those that may be source code."""
        return {file.name: self._read(start, file.size) for file, start in self._places if file.size <= MEGABYTE}

    def changed(self, contents: Mapping[str, bytes]) -> "Parcel":
        """A copy that holds `contents`. A file that they replace keeps its mode."""
        copy = Parcel()
        copy._archive.seek(0)
        with tarfile.open(fileobj=copy._archive, mode="w") as archive:
            for member, start in self._places:
                content = contents[member.name] if member.name in contents else self._read(start, member.size)
                copy._add(archive, member.name, content, bool(member.mode & 0o100))
            for name in sorted(contents.keys() - self.names):
                copy._add(archive, name, contents[name], executable=False)
        return copy

    def deliver(self, sandbox: Sandbox, directory: str) -> None:
        if self.names:
            self._archive.seek(0)
            sandbox.upload(self._archive, directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()


@contextmanager
def fetch(sandbox: Sandbox, directory: str, *, limit: int) -> Iterator[tarfile.TarFile]:
    """A sandbox folder as a tar file, to be read in memory and never extracted on the host."""
    with spool() as buffer:
        sandbox.download(directory, buffer, limit=limit)
        buffer.seek(0)
        try:
            with open_untrusted(buffer) as archive:
                yield archive
        except tarfile.TarError as error:
            raise TransferError(f"{directory} arrived damaged: {one_line(str(error))}") from error


def open_untrusted(file: IO[bytes]) -> tarfile.TarFile:
    """A tar file to be iterated over once. Any damage raises `TarError`, and memory stays bounded."""
    return _UntrustedArchive(fileobj=file, tarinfo=_CheckedHeader)


class _CheckedHeader(tarfile.TarInfo):
    def _proc_member(self, archive: "_UntrustedArchive") -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It would read an extension whole, and recurse into any number of them."""
        archive.headers_of_member += 1
        if archive.headers_of_member > _MOST_HEADERS:
            raise tarfile.ReadError("an entry has too many headers")
        if self.size < 0 or (self.type in _EXTENSIONS and self.size > _LARGEST_EXTENSION):
            raise tarfile.ReadError("a header claims an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


class _UntrustedArchive(tarfile.TarFile):
    members: list[tarfile.TarInfo]
    headers_of_member: int

    def next(self) -> tarfile.TarInfo | None:
        start, self.headers_of_member = self.offset, 0
        try:
            member = super().next()
        except (ValueError, IndexError, OverflowError, OSError) as error:
            raise tarfile.ReadError(f"a header is malformed: {error}") from error
        if member is None:
            # tarfile takes a damaged header for the end, which would drop the files behind it unnoticed.
            assert self.fileobj
            self.fileobj.seek(start)
            if self.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short, or a header is malformed")
        elif member.size < 0 or self.offset <= member.offset or self.offset > _LARGEST_OFFSET:
            raise tarfile.ReadError("a header claims an impossible size")
        return member

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        while member := self.next():
            self.members.clear()
            yield member


def member_name(member: tarfile.TarInfo) -> str | None:
    """Its path inside the fetched folder: empty for the folder itself, None if it leads outside."""
    parts = [part for part in member.name.split("/") if part not in ("", ".")]
    return None if member.name.startswith("/") or ".." in parts else "/".join(parts)


def is_plain_file(member: tarfile.TarInfo) -> bool:
    # A sparse member is small in the archive and may be of any size once read.
    return member.isreg() and not member.issparse()


def read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    content = archive.extractfile(member)
    # In pieces, since the size is only a claim.
    return b"".join(iter(lambda: content.read(MEGABYTE), b"")) if content else b""


def fetch_files(sandbox: Sandbox, directory: str, *, limit: int) -> dict[str, bytes]:
    """The regular files of a small sandbox folder, by name."""
    with fetch(sandbox, directory, limit=limit) as archive:
        return {
            name: read_member(archive, member)
            for member in archive
            if is_plain_file(member) and (name := member_name(member))
        }


# For the backends: the tar files that they send, and those that they receive.


@contextmanager
def owned_by_root(archive: IO[bytes], directory: str) -> Iterator[IO[bytes]]:
    """A copy of `archive`, to be unpacked in `directory`."""
    with spool() as buffer:
        try:
            with tarfile.open(fileobj=archive, mode="r|") as given, tarfile.open(fileobj=buffer, mode="w") as sent:
                for member in given:
                    sent.addfile(_as_roots(member), given.extractfile(member) if member.isreg() else None)
        except tarfile.TarError as error:
            raise TransferError(f"Cannot copy files into {directory}: the archive is damaged: {error}") from error
        buffer.seek(0)
        yield buffer


def pack_for_build(files: Mapping[str, Path], target: IO[bytes]) -> None:
    """A folder among `files` brings no content of its own."""
    # A Docker engine takes a tar file that starts with a pax header for a Dockerfile.
    with tarfile.open(fileobj=target, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, path in files.items():
            archive.add(path, name, recursive=False, filter=_as_roots)
    target.seek(0)


def _as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname, member.pax_headers = 0, 0, "", "", {}
    return member


def first_file(packed: bytes) -> bytes:
    """Empty unless the tar file starts with a regular file."""
    with open_untrusted(io.BytesIO(packed)) as archive:
        member = next(iter(archive), None)
        return read_member(archive, member) if member and is_plain_file(member) else b""


def too_large(directory: str, limit: int) -> TransferError:
    return TransferError(f"Cannot copy {directory}: it exceeds the limit of {limit} bytes.")


def repack(source: IO[bytes], target: IO[bytes], directory: str, limit: int) -> None:
    """Drops the entry of `directory` itself and the leading ./ of each name, and makes each hard link a file."""
    source.seek(0)
    bounded = _Bounded(target, limit, too_large(directory, limit))
    try:
        with (
            open_untrusted(source) as received,
            tarfile.open(fileobj=bounded, mode="w") as repacked,  # type: ignore[call-overload]
        ):
            files: dict[str, tarfile.TarInfo] = {}
            for member in received:
                if not (name := member_name(member)):
                    continue
                original = files.get(member.linkname, member) if member.islnk() else member
                if original.isreg():
                    files[member.name] = original
                entry = copy.copy(original)  # Debian 12's Python, 3.11.2, has no TarInfo.replace.
                entry.name, entry.pax_headers = name, {}
                repacked.addfile(entry, received.extractfile(original) if original.isreg() else None)
                repacked.members.clear()
    except (tarfile.TarError, KeyError) as error:
        raise TransferError(f"Cannot copy {directory}: it arrived damaged: {printable(str(error))}") from error


class _Bounded:
    def __init__(self, file: IO[bytes], limit: int, excess: Exception) -> None:
        self._file, self._limit, self._excess = file, limit, excess
        self._size = 0

    def write(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > self._limit:
            raise self._excess
        self._file.write(data)

    def tell(self) -> int:
        return self._size


# Carries the agent's workdir to a fresh sandbox, and nothing that leads out of it.

MAX_ENTRIES = 1_000_000
_MAX_NAME_BYTES = 128 * MEGABYTE
_MAX_LINK_HOPS = 40
_MAX_LINK_STEPS = 512
_STORAGE_IF_UNSET = 10240
_TIMEOUT = 600

Entries = dict[str, tarfile.TarInfo]


def storage_bytes(environment: EnvironmentSettings) -> int:
    """The most that may be copied out of a sandbox at once."""
    return (environment.resources.storage or _STORAGE_IF_UNSET) * MEGABYTE


@contextmanager
def exported(sandbox: Sandbox, environment: EnvironmentSettings) -> Iterator[tarfile.TarFile]:
    """The workdir as the sandbox packed it, of at most `resources.storage`."""
    with fetched(sandbox, environment.workdir, storage_bytes(environment), unlocking=True) as archive:
        yield archive


@contextmanager
def fetched(sandbox: Sandbox, folder: str, limit: int, *, unlocking: bool) -> Iterator[tarfile.TarFile]:
    with ExitStack() as stack:
        try:
            archive = stack.enter_context(fetch(sandbox, folder, limit=limit))
        except TransferError:
            if not unlocking:
                raise
            # Where commands are not root's, a file that the agent locked cannot be packed.
            sandbox.exec(f"chmod -R u+rX -- {shlex.quote(folder)}", timeout=_TIMEOUT)
            archive = stack.enter_context(fetch(sandbox, folder, limit=limit))
        yield archive


def replace_workdir(sandbox: Sandbox, workdir: str, archive: tarfile.TarFile, warn: Callable[[str], None]) -> None:
    """Put the exported workdir in place of the sandbox's own."""
    entries = entries_of(archive, "the workdir")
    leaving = leaving_links(entries, workdir)
    dropped = leaving.keys() - _also_in(sandbox, workdir, leaving)
    if dropped:
        warn(f"{len(dropped)} link(s) that leave the workdir were not graded, such as {min(dropped)[:100]!r}")
    with cleaned(archive, entries, dropped) as buffer:
        run_checked(sandbox, "emptying the workdir", empty_directories(workdir), timeout=_TIMEOUT)
        sandbox.upload(buffer, workdir)


def leaving_links(entries: Entries, folder: str) -> dict[str, str]:
    links = {name: member.linkname for name, member in entries.items() if member.issym()}
    return {name: target for name, target in links.items() if _leaves(name, links, folder)}


@contextmanager
def cleaned(archive: tarfile.TarFile, entries: Entries, dropped: Container[str]) -> Iterator[IO[bytes]]:
    """A tar file to upload."""
    with spool() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as clean:
            for name, member in entries.items():
                if name not in dropped:
                    clean.addfile(_header(name, member), archive.extractfile(member) if member.isreg() else None)
                    clean.members.clear()  # type: ignore[attr-defined]
        buffer.seek(0)
        yield buffer


def entries_of(
    archive: tarfile.TarFile, what: str, excluded: Callable[[str], bool] = lambda name: False, *, sparse: bool = False
) -> Entries:
    """Files, folders and links, each once, and each directly inside a real folder.

    A hard link's `linkname` is the name of a regular file among them. A `sparse` archive may leave folders out.
    """
    entries: Entries = {}
    passed_over: Entries = {}
    heirs: dict[str, str] = {}
    implied: set[str] = set()
    name_bytes = 0
    for count, member in enumerate(archive):
        # Extended attributes are dropped anyway, and may be large.
        member.pax_headers = {}
        name_bytes += len(member.name) + len(member.linkname)
        if name_bytes > _MAX_NAME_BYTES:
            raise TransferError(f"the names in {what} take more than {_MAX_NAME_BYTES // MEGABYTE} MB")
        if count >= MAX_ENTRIES:
            raise TransferError(f"{what} holds more than {MAX_ENTRIES:,} files")
        name = member_name(member)
        if not name or name in entries or (name in implied and not member.isdir()):
            continue
        folder = name.rpartition("/")[0]
        if folder in passed_over or excluded(name):
            passed_over[name] = member
        elif not _is_folder(folder, entries, implied if sparse else None):
            continue
        elif member.islnk():
            target = member_name(tarfile.TarInfo(member.linkname)) or ""
            member.linkname = heirs.get(target, target)
            original = entries.get(member.linkname)
            if target in passed_over and is_plain_file(passed_over[target]):
                # The archive holds a file's content under its first name only, and that one is excluded.
                entries[name], heirs[target] = passed_over.pop(target), name
            elif original and not original.isdir():
                # A second name for a link is another link, which is judged from where it stands.
                entries[name] = member if original.isreg() else original
        elif is_plain_file(member) or member.isdir() or member.issym():
            entries[name] = member
    return entries


def _is_folder(name: str, entries: Entries, implied: set[str] | None) -> bool:
    """With `implied`, one that has no entry is taken for a folder from now on, unless it lies below something else."""
    missing = []
    while implied is not None and name and name not in entries and name not in implied:
        missing.append(name)
        name = name.rpartition("/")[0]
    is_folder = entries[name].isdir() if name in entries else not name or implied is not None
    if is_folder and implied is not None:
        implied.update(missing)
    return is_folder


def _header(name: str, member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Leaves out set-id bits, and extended attributes such as capabilities."""
    header = tarfile.TarInfo(name)
    header.type = tarfile.REGTYPE if member.isreg() else member.type
    header.size = member.size if member.isreg() else 0
    header.mode = member.mode & 0o1777
    header.uid, header.gid, header.mtime = member.uid, member.gid, member.mtime
    header.linkname = member.linkname
    return header


def _leaves(name: str, links: Mapping[str, str], workdir: str) -> bool:
    """Walks the path as the kernel would, through other links. One step outside is enough."""
    root = list(PurePosixPath(workdir).parts[1:])
    position: list[str] = []
    ahead = name.split("/")[::-1]
    hops = 0
    for _ in range(_MAX_LINK_STEPS):
        if not ahead:
            return False
        part = ahead.pop()
        if part == "..":
            if not position:
                return True
            position.pop()
        elif (target := links.get("/".join([*position, part]))) is None:
            position.append(part)
        else:
            hops += 1
            if hops > _MAX_LINK_HOPS:
                return True
            parts = [piece for piece in target.split("/") if piece not in ("", ".")]
            if target.startswith("/"):
                if parts[: len(root)] != root:
                    return True
                position, parts = [], parts[len(root) :]
            ahead.extend(reversed(parts))
    return True


def _also_in(sandbox: Sandbox, workdir: str, links: Mapping[str, str]) -> set[str]:
    """The links that the task's own setup makes, such as a virtual environment's `python`."""
    names = [name for name in links if name.isprintable() and links[name].isprintable()][:10_000]
    if not names:
        return set()
    same = 'same() { if [[ -L $2 && $(readlink "$2") == "$3" ]]; then echo "$1"; fi; }\n'
    calls = (f"same {number} {shlex.join([f'./{name}', links[name]])}\n" for number, name in enumerate(names))
    found = run_checked(sandbox, "comparing links", same + "".join(calls), timeout=_TIMEOUT, cwd=workdir).split()
    return {names[int(number)] for number in found if number.isdecimal()}
