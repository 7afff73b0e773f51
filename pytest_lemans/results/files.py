"""File operations that leave nothing half done when a run is killed."""

import os
import secrets
from pathlib import Path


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


def append_line(path: Path, line: str) -> None:
    """Add `line`, which ends in a newline. It never runs on from a line that a killed writer left open."""
    with path.open("a+b") as file:
        size = file.tell()
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write((b"\n" if torn else b"") + line.encode())
