"""File operations that leave nothing half done when a run is killed."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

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
