"""The contract that every backend keeps.

A failed command is a result. A failed sandbox is a `SandboxError`.
"""

import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Final, Literal, NamedTuple, Protocol

from miniswen import output
from pytest_lemans.bench.task import EnvironmentSettings, Network
from pytest_lemans.errors import SandboxError

OUTPUT_LIMIT = output.OUTPUT_LIMIT
TIMEOUT_EXIT_CODE = 124
DEFAULT_TIMEOUT = 60.0
NOT_ENFORCED: Final = "not enforced"

Granted = dict[str, float | Literal["not enforced"]]
"""By the names of `Resources`, and in its units: cores and megabytes."""

HARNESS_DIRECTORIES = ("/tests", "/solution", "/logs", "/lemans", "/var/lib/lemans")
"""Folders that commands and uploads can always write. A backend may allow them to be emptied but not removed."""
INSTALL_DIRECTORY = "/var/lib/lemans/installed"
"""Where an agent's program is installed."""


class Wrecked(SandboxError):
    """The sandbox has ended, and the backend knows that the cause lay inside it."""


class DiskFull(SandboxError):
    """The machine's disk was full, and not through this sandbox's outgrowing its storage."""


class Fate(NamedTuple):
    state: Literal["running", "wrecked", "killed", "failed"]
    """`wrecked` from inside, `failed` by the machine or its owner, and `killed` where it could have been either."""
    cause: str = ""


@dataclass(frozen=True)
class ExecResult:
    """What a command did."""

    exit_code: int
    """128 + N after signal N, and 124 after a timeout."""
    output: str
    """Both streams, merged, with invalid UTF-8 replaced.

    Beyond 200,000 bytes it holds the first and last half of that, around a line that marks the cut.
    """
    duration: float
    """In seconds."""
    timed_out: bool = False
    """Tells a real timeout from a command that exits with 124 by itself."""


class SharedFolder(NamedTuple):
    """What several sandboxes of one run have as their INSTALL_DIRECTORY. The first finds it empty, and fills it."""

    path: Path
    """In the run's temporary folder. A backend that keeps the files elsewhere lists that among its leftovers."""
    writable: bool = False


ImageVariables = Mapping[str | None, Mapping[str, str]]
"""What an image's entry point and start-up files set, by the user whose commands get it. None is the backend's own."""


@dataclass(frozen=True)
class SandboxSpec:
    """What a backend is asked to start."""

    environment: EnvironmentSettings
    """The image, workdir, resources, lifetime and the network policy to start under."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Its task, trial, run and owner, by which leftovers are found."""
    policies: tuple[Network, ...] = ()
    """Every policy that the sandbox may later be switched to."""
    writable: tuple[str, ...] = ()
    """Folders that must be writable besides the workdir, `/tests`, `/solution`, `/logs`, `/lemans` and
    `/var/lib/lemans`.
    """
    users: tuple[str, ...] = ()
    """Every user that commands may be run as, besides the backend's own."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values of the environment's `variables`, for the image's entry point. Commands are given theirs."""
    image_variables: ImageVariables | None = field(default=None, repr=False)
    """Those of a sandbox of the same image. The new one takes them over, and starts nothing of the image's."""
    host_paths: tuple[Path, ...] = ()
    """Host folders that the user lets tasks read, on a backend that runs on the host's system."""
    hidden_paths: tuple[Path, ...] = ()
    """Host folders that stay invisible even below a folder that is shown."""
    network_of: object | None = None
    """What `network()` of a running sandbox gave. The new one is then on that very network, loopback included."""
    progress: Callable[[str], None] = lambda line: None
    """Shows the user one line about something slow, such as a build."""
    shared: SharedFolder | None = None
    """A folder in which an agent is installed once for a run. Given only to a backend that `shares_folders`."""
    host_variables: tuple[str, ...] = ()
    """The names that a Compose file may read from the host's environment."""
    trusts_compose: bool = False
    """Whether the user lets a Compose file reach the host."""


@dataclass(frozen=True)
class Leftover:
    """Something that a backend made for a sandbox, and that still exists."""

    name: str
    """For people."""
    labels: Mapping[str, str]
    """Those of its spec."""
    remove: Callable[[], None]
    """Does nothing if it has gone meanwhile. Raises `SandboxError` if it stays."""


@dataclass(frozen=True)
class Capabilities:
    """What a backend states in its class attribute `capabilities`. The defaults are safe for one that says nothing."""

    runs_image: bool = True
    """False if its sandboxes run on this machine's own system, whatever the task's image."""
    owns_system: bool = False
    """Whether a sandbox's system files are surely its own, so that a probe may search and replace them."""
    expires: bool = True
    """Whether a sandbox ends at `environment.sandbox_ttl`."""
    billed: bool = False
    """Whether a service charges for sandboxes and for building their images."""
    shares_folders: bool = False
    """Whether it honours `SandboxSpec.shared`."""
    runs_compose: bool = False
    """Whether it honours `environment.compose`. Its sandboxes then offer `service`."""


class Machine(NamedTuple):
    """What all the sandboxes of a backend have to share."""

    cores: float
    memory: int
    """In megabytes."""
    is_this_one: bool = True
    """Whether its memory is the one that the harness runs in."""


class Sandbox(Protocol):
    """One running sandbox, with its own PID namespace. `stop` may come from another thread, and ends a call in
    progress.

    For sealed grading it may add `save_changes(archive, limit=…)`, which writes all that differs from the image as a
    tar file named from `/` and returns the paths that are gone, and `load_changes(archive)`, which unpacks one with its
    owners. Without them, its own `find` and `tar` are used.
    """

    @property
    def image_id(self) -> str | None:
        """The exact image that runs, where there is one."""

    def exec(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
    ) -> ExecResult:
        """Run `command`, of any length, in a new bash with no standard input.

        It returns when bash exits; background processes live on, and may keep writing. A timeout kills every
        process that the command started and keeps the output so far. Without `cwd` it starts in the image's
        default directory. A `cwd` that is missing makes a failed command. Calls may overlap.

        `user` is FROM_IMAGE or another of the spec's `users`, and is passed only when the spec has some.
        """

    def upload(self, archive: IO[bytes], directory: str) -> None:
        """Unpack a tar file into `directory`, creating that if needed. Modes, links and empty folders are kept."""

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        """Write the contents of `directory` to `archive` as a tar file, named relative to it. No link is followed.

        Raises `TransferError` if it is not a real directory or the tar file exceeds `limit` bytes.
        What arrives is hostile.
        """

    def switch_network(self, policy: Network) -> None:
        """Enforce `policy` from now on, or raise."""

    def refused_hosts(self) -> list[str]:
        """The hosts that the network policy has refused so far, where the backend can tell. Works after `stop`."""

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        """Open a TCP port on the sandbox's own loopback, under any policy, until `stop`.

        Each connection is handed to `serve` on the host, which must return at once and later close it.
        """

    def stop(self) -> None:
        """Destroy the sandbox. It never raises, and may be called twice."""


class FailedService(NamedTuple):
    cause: str
    lifetime: float | None
    """The seconds that it ran. None if it was ended from outside, by the machine or its owner."""


class Service(Protocol):
    """A container beside a sandbox. It may lack bash, and may have stopped."""

    def exec(self, command: str, *, timeout: float, user: str | None) -> ExecResult:
        """Run `command` with `sh`. In a service that has stopped it fails."""

    def download(self, path: str, archive: IO[bytes], *, limit: int) -> Literal["folder", "file", "link", "missing"]:
        """Write a tar file of a folder's contents, or of a file under its own name. What arrives is hostile."""


class Backend(Protocol):
    """Makes sandboxes, from several threads at once. It is built without arguments, and building it touches nothing."""

    def check(self, spec: SandboxSpec) -> None:
        """Raise `ConfigError`, naming the fix, if this machine or backend cannot honour `spec`.

        An `UnsupportedError` skips the task, where any other stops the run.
        Called once for each task before any trial starts, so anything slow is cached.
        """

    def start(self, spec: SandboxSpec) -> Sandbox:
        """Start a sandbox whose workdir exists. A failed start leaves nothing behind."""

    def leftovers(self) -> list[Leftover]:
        """All that exists of this backend's sandboxes, running ones included, with their labels."""


# What a backend or a sandbox may add, under the same name. One that lacks it gets the default.


def capabilities(backend: Backend | type[Backend] | None) -> Capabilities:
    """What the backend can do. One that states nothing, or is not known, runs an image and expires."""
    stated = getattr(backend, "capabilities", None)
    return stated if isinstance(stated, Capabilities) else Capabilities()


def held_images(backend: Backend) -> dict[str, int]:
    """The images that it can start without a download, with their sizes in bytes, for `lemans doctor` to try."""
    ask = getattr(backend, "held_images", None)
    return dict(ask()) if ask else {}


def fingerprint(backend: Backend, spec: SandboxSpec) -> str:
    """Changes when what a sandbox of `spec` would run on changes. A task's proof is kept under it.

    It starts no sandbox, but may build an image.
    """
    ask = getattr(backend, "fingerprint", None)
    return str(ask(spec)) if ask else ""


def granted(backend: Backend, spec: SandboxSpec) -> Granted:
    """What a sandbox really gets of each resource that `spec` asks for, or `not enforced`. It starts no sandbox."""
    ask = getattr(backend, "granted", None)
    return dict(ask(spec)) if ask else {}


def machine_of(backend: Backend) -> Machine | None:
    """The `cores` and `memory` that its sandboxes share, for which trials then queue. None if they share nothing."""
    ask = getattr(backend, "machine", None)
    return ask() if ask else None


def cpu_seconds(sandbox: Sandbox) -> float | None:
    """What its processes have used so far, ended ones included. It never raises, and another thread may ask."""
    ask = getattr(sandbox, "cpu_seconds", None)
    return ask() if ask else None


def prolong(sandbox: Sandbox, seconds: float) -> None:
    """Adds time that it spent in a queue to its `sandbox_ttl`. It never raises."""
    if ask := getattr(sandbox, "prolong", None):
        ask(seconds)


def network_of(sandbox: Sandbox) -> object | None:
    """What `start` needs, as `spec.network_of`, to put a sealed grader on its network. None if that cannot be done."""
    ask = getattr(sandbox, "network", None)
    return ask() if ask else None


def service_of(sandbox: Sandbox, name: str) -> Service:
    """A Compose service beside the sandbox, for a backend that `runs_compose`."""
    service: Service = sandbox.service(name)  # type: ignore[attr-defined]
    return service


def failed_services(sandbox: Sandbox) -> dict[str, FailedService]:
    """The Compose services that had come up and are down now, by name. Empty after `stop`."""
    ask = getattr(sandbox, "failed_services", None)
    return dict(ask()) if ask else {}


def live_folders(sandbox: Sandbox) -> tuple[str, ...]:
    """The folders that it shares with the sandbox whose network it is on, so that nothing is copied there."""
    ask = getattr(sandbox, "live_folders", None)
    return tuple(ask()) if ask else ()


def image_variables(sandbox: Sandbox) -> ImageVariables:
    """What the image's entry point and start-up files set, by user."""
    return getattr(sandbox, "image_variables", {})


def memory_kills(sandbox: Sandbox) -> int:
    """How many of its processes were killed for want of memory. Works after `stop`."""
    ask = getattr(sandbox, "memory_kills", None)
    return int(ask()) if ask else 0


def limit_storage(sandbox: Sandbox) -> None:
    """From the first call on, its files may grow by `resources.storage`. Beyond that it ends, and is `Wrecked`."""
    if ask := getattr(sandbox, "limit_storage", None):
        ask()


def fate_of(sandbox: Sandbox) -> Fate | None:
    """Its `state` as seen from outside (`running`, `wrecked`, `killed` or `failed`), and the `cause`.

    It never raises, and works after `stop`. Without it, no failure of a sandbox counts against an agent.
    """
    ask = getattr(sandbox, "fate", None)
    return ask() if ask else None
