"""A file of a task on its way into a sandbox."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.bench.encodings import as_script
from pytest_lemans.errors import LemansError


class FileChangedError(LemansError):
    """A file no longer holds what the digests describe."""


@dataclass(frozen=True)
class TaskFile:
    name: str
    """Its POSIX path below the sandbox folder that receives it."""
    source: Path
    sha256: str
    """Of the bytes on disk when the bench was loaded."""
    executable: bool = False

    def read(self) -> bytes:
        """The bytes that the sandbox gets."""
        try:
            content = self.source.read_bytes()
        except OSError as error:
            raise FileChangedError(f"{self.source} can no longer be read: {error.strerror}") from error
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise FileChangedError(f"{self.source} changed during the run; start it again with --lemans-resume")
        return as_script(self.name, content)
