"""Files on the host: their text, their JSON, safe writes, locks, temporary folders and free space."""

import codecs
import fcntl
import json
import math
import os
import re
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic_core import from_json, to_json, to_jsonable_python

from pytest_lemans.errors import ConfigError

# The text of a file that a person may have saved.

WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
"""What UTF-16 and UTF-32 start with."""
_WIDE_WITHOUT_MARK = re.compile(rb"(?:[^\0]\0){2}|(?:\0[^\0]){2}")


class CharsetError(ValueError):
    """The message gives the cause and the fix, but not the file."""


def decoded(content: bytes, *charsets: str) -> str | None:
    """The text, if one of `charsets` fits every byte."""
    from charset_normalizer import from_bytes

    # No threshold: by its own, the library takes text with a few signs, such as "5€ ±½", for noise.
    match = from_bytes(content, cp_isolation=list(charsets), threshold=math.inf).best()
    return None if match is None else str(match)


def as_utf8(content: bytes) -> bytes:
    """UTF-16 and UTF-32 become UTF-8, and byte order marks go. Other bytes stay, valid or not."""
    if content.startswith(WIDE_MARKS):
        if (text := decoded(content, "utf_16", "utf_32")) is None:
            raise CharsetError("it starts as UTF-16, but is cut short or mixed; save the file as UTF-8")
        content = text.encode()
    elif _WIDE_WITHOUT_MARK.match(content):
        raise CharsetError("it looks like UTF-16 without a byte order mark; save the file as UTF-8")
    # A tool that does not know of the mark keeps it as text, and writes its own before it.
    return content.removeprefix(codecs.BOM_UTF8).removeprefix(codecs.BOM_UTF8)


def utf8_text(content: bytes) -> str:
    """The text of what `as_utf8` returned."""
    if (position := content.find(0)) >= 0:
        cause = "holds a NUL byte, as UTF-16 from PowerShell's `>>` and binary files do"
    else:
        try:
            return content.decode()
        except UnicodeDecodeError as error:
            position, cause = error.start, "is not UTF-8 text, but perhaps Windows-1252 or another code page"
    line = len(content[: position + 1].splitlines())
    raise CharsetError(f"line {line} {cause}; save the file as UTF-8")


# JSON that any strict parser reads, whatever values went in.

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def in_utc(time: datetime) -> datetime:
    """A time without a zone is taken to be UTC already."""
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def timestamp(time: datetime, timespec: str = "microseconds") -> str:
    return in_utc(time).isoformat(timespec=timespec).replace("+00:00", "Z")


def plain(value: Any, convert_text: Callable[[str], str] = str) -> Any:
    """`value` in JSON's own types, with `convert_text` applied to every string and key."""
    if isinstance(value, str):
        return convert_text(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {convert_text(str(key)): plain(item, convert_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, convert_text) for item in value]
    if isinstance(value, datetime):
        return timestamp(value)
    return plain(to_jsonable_python(value), convert_text)


def json_text(value: Any, indent: int | None = 2) -> str:
    """The text of a file, or with no indent of a line, final newline included. `value` is `plain`."""
    return _LONE_SURROGATE.sub("\ufffd", json.dumps(value, indent=indent, ensure_ascii=False)) + "\n"


# JSON from a sandbox, a model or a provider.

_SURROGATE_ESCAPE = re.compile(r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")


def read_json(content: bytes | str, *, nan_as_null: bool = False) -> Any:
    """A value that a JSON file can hold again, nested at most 200 deep. Raises ValueError.

    Bad bytes and halves of characters are replaced: programs cut text anywhere, and that must not lose a record.
    `nan_as_null` is for a record that counts even if one of its numbers is not finite.
    """
    # Mending takes many times as long as parsing, and is seldom needed.
    with suppress(ValueError):
        value = from_json(content.encode() if isinstance(content, str) else content, allow_inf_nan=False)
        if b"Infinity" not in to_json(value, inf_nan_mode="constants"):
            return value
    text = content if isinstance(content, str) else content.decode(json.detect_encoding(content), "replace")
    whole = _SURROGATE_ESCAPE.sub(lambda escape: "?" if escape[1] else escape[0], text).encode(errors="replace")

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list):
            return [finite(item) for item in value]
        # The parser reads 1e999 as infinity, whatever it is told.
        if isinstance(value, float) and not math.isfinite(value):
            if nan_as_null:
                return None
            raise ValueError("a number is too large")
        return value

    return finite(from_json(whole, allow_inf_nan=nan_as_null))


def json_object(content: bytes | str) -> dict[str, Any]:
    """For records of which a damaged one is passed over: empty for anything but an object."""
    try:
        return as_dict(read_json(content, nan_as_null=True))
    except ValueError:
        return {}


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def field_of(record: Any, name: str, kind: type) -> Any:
    """The value if it is of that kind, else the kind's empty value."""
    return value if type(value := as_dict(record).get(name)) is kind else kind()


# Rounding as people do it on paper.

_HALF_UP = Context(prec=MAX_PREC, rounding=ROUND_HALF_UP)


def half_up(value: float, decimals: int = 0) -> float:
    """Halves go away from zero: 0.125 gives 0.13 and 2.675 gives 2.68, where `round` gives 0.12 and 2.67."""
    return float(_HALF_UP.quantize(Decimal(repr(value)), Decimal(1).scaleb(-decimals)))


# File operations that leave nothing half done when a run is killed.

_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.tmp")


def write_atomically(path: Path, content: bytes | str) -> None:
    """A reader sees the old file or the new one, never a part. A link at `path` is replaced, not followed."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    # Not `tempfile`: its files are private, and a runs directory is often read by another user.
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def remove_unfinished_writes(root: Path, before: float) -> None:
    """Remove what killed writers left below `root`. A file touched since the time `before` may have a live one."""
    for folder, _, names in os.walk(root):
        for name in filter(_TEMPORARY.fullmatch, names):
            with suppress(OSError):
                if (file := Path(folder, name)).lstat().st_mtime < before:
                    file.unlink()


def append_line(path: Path, line: str) -> None:
    """Add `line`, which ends in a newline, whole or not at all. It never runs on from a line that was left open."""
    with path.open("a+b", buffering=0) as file:
        size = file.tell()
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        data = (b"\n" if torn else b"") + line.encode()
        written = 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            # A full disk takes the start of a line and refuses the rest.
            if written:
                file.truncate(file.tell() - written)
            raise


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True, create: bool = False) -> Iterator[None]:
    """Locks a folder, or with `create` a file. Raises BlockingIOError where it would have to wait and may not."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o666)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


# Tells a trial that is running from one that was killed. Both are `pending`, but only one's directory is locked.

_claims: dict[Path, ExitStack] = {}
"""A claim is the process's own: it ends with the process, whichever object made it."""


def claim(directory: Path) -> None:
    """Until `release`, or the end of this process. A file system without locks must not fail the trial."""
    if directory not in _claims:
        with suppress(OSError), ExitStack() as lock:
            lock.enter_context(locked(directory, shared=True))
            _claims[directory] = lock.pop_all()


def release(directory: Path) -> None:
    _claims.pop(directory, ExitStack()).close()


def is_claimed(directory: Path) -> bool:
    try:
        with locked(directory, wait=False):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


# Temporary folders that name their process, so that those of a killed one can be found.


def make_folder(kind: str, root: str | None = None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"lemans-{kind}-{os.getpid()}-", dir=root))
    # In another container that shares the folder, the pid means nothing.
    claim(folder)
    return folder


def discard_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    release(folder)


def abandoned_folders(kind: str) -> list[Path]:
    """This user's, whose process has ended."""
    found = []
    for folder in sorted(Path(tempfile.gettempdir()).resolve().glob(f"lemans-{kind}-*")):
        with suppress(OSError):
            status, name = folder.lstat(), re.fullmatch(rf"lemans-{kind}-(\d{{1,9}})-\w{{8}}", folder.name)
            ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
            if name and ours and not _exists(int(name[1])) and not is_claimed(folder):
                found.append(folder)
    return found


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


# Tells whether a disk is full. A write fails a little before the last byte is taken, so nearly full counts.

PATIENCE = 60.0
"""Seconds that a trial waits for room before it stops the run."""

COMPLAINT = "No space left on device"
"""Anyone can print it, so it is believed only where room is low."""

_SPARE_BYTES = 32 * 2**20
_SPARE_FILES = 100
_ONE_LARGE_WRITE = 256 * 2**20


class Room(NamedTuple):
    free_bytes: float
    full: bool

    @classmethod
    def of(cls, block_size: int, blocks: int, free_blocks: int, files: int, free_files: int) -> Self:
        """A file system that states no size is never full."""
        free = free_blocks * block_size if blocks else float("inf")
        return cls(
            free, free < min(_SPARE_BYTES, blocks * block_size / 20) or free_files < min(_SPARE_FILES, files / 20)
        )

    @property
    def low(self) -> bool:
        """A program may have run out of room here, and removed what it had written."""
        return self.free_bytes < _ONE_LARGE_WRITE


def room_at(path: Path) -> Room:
    try:
        disk = os.statvfs(path)
    except OSError:
        return Room(float("inf"), full=False)
    return Room.of(disk.f_frsize, disk.f_blocks, disk.f_bavail, disk.f_files, disk.f_favail)


def await_room(folders: Sequence[Path]) -> None:
    """Without the wait, a disk that is full for a moment would void every trial that is left."""
    deadline = time.monotonic() + PATIENCE
    while full := [folder for folder in folders if room_at(folder).full]:
        if time.monotonic() >= deadline:
            raise ConfigError(f"the disk that holds {full[0]} is full. Make room, then go on with --lemans-resume")
        time.sleep(0.1)
