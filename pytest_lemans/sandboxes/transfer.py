"""Files into and out of a sandbox, on top of the backends' tar transfers."""

import io
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Self

from pytest_lemans.bench.files import TaskFile
from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line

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
