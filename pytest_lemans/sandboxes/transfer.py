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

MEGABYTE = 1024 * 1024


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
            with tarfile.open(fileobj=buffer, mode="r:") as archive:
                yield archive
        except (tarfile.TarError, RecursionError) as error:
            raise TransferError(f"{directory} arrived damaged: {error}") from error


def member_name(member: tarfile.TarInfo) -> str | None:
    """Its path inside the fetched folder: empty for the folder itself, None if it leads outside."""
    parts = [part for part in member.name.split("/") if part not in ("", ".")]
    return None if member.name.startswith("/") or ".." in parts else "/".join(parts)


def is_plain_file(member: tarfile.TarInfo) -> bool:
    # A sparse member is small in the archive and may be of any size once read.
    return member.isreg() and not member.issparse()


def read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    content = archive.extractfile(member)
    return content.read() if content else b""


def fetch_files(sandbox: Sandbox, directory: str, *, limit: int) -> dict[str, bytes]:
    """The regular files of a small sandbox folder, by name."""
    with fetch(sandbox, directory, limit=limit) as archive:
        return {
            name: read_member(archive, member)
            for member in archive
            if is_plain_file(member) and (name := member_name(member))
        }
