"""What a backend adds to offer `lemans shell`. Trials need none of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from pytest_lemans.sandboxes.protocol import Sandbox


class WindowSize(NamedTuple):
    rows: int
    columns: int


@dataclass(frozen=True)
class TerminalSpec:
    command: str
    """Run by a new bash, with no time limit."""
    cwd: str
    env: Mapping[str, str]
    size: WindowSize | None
    """That of a new pseudo-terminal, which controls the command. Without it the command gets plain streams."""
    user: str | None = None
    """As for `Sandbox.exec`."""


class Terminal(Protocol):
    """The host's end of a running command. One thread may read while another writes. Stopping the sandbox ends it."""

    def read(self) -> bytes:
        """Wait for output, both streams merged. Empty once the command has ended, whatever it left running."""

    def write(self, data: bytes) -> None:
        """What an ended command cannot take is dropped."""

    def end_input(self) -> None:
        """Only for plain streams."""

    def resize(self, size: WindowSize) -> None:
        """Only for a pseudo-terminal."""

    def wait(self) -> int:
        """The exit code, once all is read. Raises `SandboxError` if it was the sandbox that ended."""

    def close(self) -> None:
        """Free the host's end, when nothing reads or writes any more."""


@runtime_checkable
class TerminalBackend(Protocol):
    """What a backend adds to offer `lemans shell`."""

    def open_terminal(self, sandbox: Sandbox, spec: TerminalSpec) -> Terminal:
        """Start a command in one of this backend's sandboxes, which gets no descriptor of the user's terminal."""
