"""Carries the agent's workdir to a fresh sandbox, and nothing that leads out of it."""

import shlex
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath

from pytest_lemans.bench.task import EnvironmentSettings
from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.commands import empty_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.sandboxes.transfer import MEGABYTE, fetch, is_plain_file, member_name, spool

MAX_ENTRIES = 1_000_000
_MAX_NAME_BYTES = 128 * MEGABYTE
_MAX_LINK_HOPS = 40
_MAX_LINK_STEPS = 512
_TIMEOUT = 600


@contextmanager
def exported(sandbox: Sandbox, environment: EnvironmentSettings) -> Iterator[tarfile.TarFile]:
    """The workdir as the sandbox packed it, of at most `resources.storage`."""
    workdir, limit = environment.workdir, environment.resources.storage * MEGABYTE
    with ExitStack() as stack:
        try:
            archive = stack.enter_context(fetch(sandbox, workdir, limit=limit))
        except TransferError:
            # Where commands are not root's, a file that the agent locked cannot be packed.
            sandbox.exec(f"chmod -R u+rX -- {shlex.quote(workdir)}", timeout=_TIMEOUT)
            archive = stack.enter_context(fetch(sandbox, workdir, limit=limit))
        yield archive


def replace_workdir(sandbox: Sandbox, workdir: str, archive: tarfile.TarFile, warn: Callable[[str], None]) -> None:
    """Put the exported workdir in place of the sandbox's own."""
    entries = _entries(archive)
    links = {name: member.linkname for name, member in entries.items() if member.issym()}
    leaving = {name: target for name, target in links.items() if _leaves(name, links, workdir)}
    dropped = leaving.keys() - _also_in(sandbox, workdir, leaving)
    if dropped:
        warn(f"{len(dropped)} link(s) that leave the workdir were not graded, such as {min(dropped)[:100]!r}")
    with spool() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as clean:
            for name, member in entries.items():
                if name not in dropped:
                    clean.addfile(_header(name, member), archive.extractfile(member) if member.isreg() else None)
                    clean.members.clear()  # type: ignore[attr-defined]
        buffer.seek(0)
        run_checked(sandbox, "emptying the workdir", empty_directories(workdir), timeout=_TIMEOUT)
        sandbox.upload(buffer, workdir)


def _entries(archive: tarfile.TarFile) -> dict[str, tarfile.TarInfo]:
    """Files, folders and links, each once, and each directly inside a real folder."""
    entries: dict[str, tarfile.TarInfo] = {}
    name_bytes = 0
    for count, member in enumerate(archive):
        # Extended attributes are dropped anyway, and may be large.
        member.pax_headers = {}
        name_bytes += len(member.name) + len(member.linkname)
        if name_bytes > _MAX_NAME_BYTES:
            raise TransferError(f"the names in the workdir take more than {_MAX_NAME_BYTES // MEGABYTE} MB")
        if count >= MAX_ENTRIES:
            raise TransferError(f"the workdir holds more than {MAX_ENTRIES:,} files")
        name = member_name(member)
        if not name or name in entries:
            continue
        folder = name.rpartition("/")[0]
        if folder and not (folder in entries and entries[folder].isdir()):
            continue
        if member.islnk():
            original = entries.get(member_name(tarfile.TarInfo(member.linkname)) or "")
            if original and not original.isdir():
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
    header.linkname = member_name(tarfile.TarInfo(member.linkname)) or "" if member.islnk() else member.linkname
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
