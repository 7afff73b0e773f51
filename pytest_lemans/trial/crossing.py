"""Carries the agent's workdir to a fresh sandbox, and nothing that leads out of it."""

import shlex
import tarfile
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from typing import IO

from pytest_lemans.bench.task import EnvironmentSettings
from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.commands import empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.sandboxes.transfer import MEGABYTE, fetch, is_plain_file, member_name, spool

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


def entries_of(archive: tarfile.TarFile, what: str, excluded: Callable[[str], bool] = lambda name: False) -> Entries:
    """Files, folders and links, each once, and each directly inside a real folder.

    A hard link's `linkname` is the name of a regular file among them.
    """
    entries: Entries = {}
    passed_over: Entries = {}
    heirs: dict[str, str] = {}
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
        if not name or name in entries:
            continue
        folder = name.rpartition("/")[0]
        if folder in passed_over or excluded(name):
            passed_over[name] = member
        elif folder and not (folder in entries and entries[folder].isdir()):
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
