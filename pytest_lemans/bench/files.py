"""A file of a task on its way into a sandbox."""

import hashlib
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pytest_lemans.bench.encodings import GRADER, PATCH, for_sandbox
from pytest_lemans.bench.problems import Problems
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.results.charsets import CharsetError

_UPLOADED_FROM = re.compile(r"|(?:tests|solution)(?:\.\d+)?")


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
    verbatim: bool = False
    """Whether it keeps its encoding and line ends even if it is a script."""

    def read(self) -> bytes:
        """The bytes that the sandbox gets."""
        try:
            content = self.source.read_bytes()
        except OSError as error:
            raise FileChangedError(f"{self.source} can no longer be read: {error.strerror}") from error
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise FileChangedError(f"{self.source} changed during the run; start it again with --lemans-resume")
        try:
            return content if self.verbatim else for_sandbox(self.name, content)
        except CharsetError as error:
            raise ConfigError(f"{self.source}: {error}") from error


def is_grader_or_patch(name: str) -> bool:
    """`name` is a path in a task's folder, or in one that is uploaded."""
    folder, _, base = name.rpartition("/")
    return bool(_UPLOADED_FROM.fullmatch(folder) and (GRADER.fullmatch(base) or PATCH.fullmatch(base)))


def report_saving_faults(source: Path, content: bytes, problems: Problems) -> None:
    """Tell before any trial of a file that cannot be read, or only by a guess."""
    try:
        for_sandbox(source.name, content, partial(problems.warn, source, ""))
    except CharsetError as error:
        problems.error(source, "", str(error))
