"""Rewrites tar files on their way into and out of a sandbox."""

import copy
import tarfile
from typing import IO

from pytest_lemans.sandboxes.transfer import member_name, open_untrusted


class Bounded:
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


def give_to_root(source: IO[bytes], target: IO[bytes]) -> None:
    with tarfile.open(fileobj=source, mode="r|") as given, tarfile.open(fileobj=target, mode="w") as sent:
        for member in given:
            member.uid, member.gid, member.uname, member.gname, member.pax_headers = 0, 0, "", "", {}
            sent.addfile(member, given.extractfile(member) if member.isreg() else None)


def repack(source: IO[bytes], target: Bounded) -> None:
    """Drops the folder's own entry and the leading ./ of each name, and makes each hard link a file."""
    with (
        open_untrusted(source) as received,
        tarfile.open(fileobj=target, mode="w") as repacked,  # type: ignore[call-overload]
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
