"""Writes a file whole or not at all."""

import uuid
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """A link at `path` is replaced, not followed, since a jailed command may have put it there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
