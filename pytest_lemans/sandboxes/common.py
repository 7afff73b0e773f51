"""What the backends share, and commands that work in any sandbox."""

import fcntl
import itertools
import math
import os
import posixpath
import random
import shlex
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from pytest_lemans.bench.locate import user_cache
from pytest_lemans.bench.task import Image, Resources
from pytest_lemans.errors import ConfigError, LemansError, SandboxError
from pytest_lemans.results.files import room_at
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, ExecResult, Granted, Sandbox, SandboxSpec
from pytest_lemans.text import printable, tail

PROCESS_LIMIT = 4096
FAULT_STATUSES = frozenset(
    128 + signal.Signals[name] for name in ("SIGILL", "SIGTRAP", "SIGABRT", "SIGFPE", "SIGSEGV", "SIGXCPU", "SIGXFSZ")
)
"""Of a process 1 that was tampered with. From outside, the kernel lets only SIGKILL end one."""

# git refuses to work in a folder that another user owns.
_PREPARE_FOLDERS = """
workdir={workdir} shared=
if [[ ! -d $workdir ]]; then
    mkdir -p -- "$workdir" || exit
    shared={has_users}
    [[ ! $shared ]] || chmod a+rwx -- "$workdir" || exit
fi
for folder in {writable}; do [[ -d $folder ]] || mkdir -p -- "$folder" || exit; done
if ((!EUID)) && [[ $shared || ! -O $workdir ]] && type -P git >/dev/null; then
    git config --system --add safe.directory "$workdir" || exit
fi
"""


class BaseSandbox:
    def __init__(self, workdir: str) -> None:
        self._workdir = workdir
        self._stopping = threading.RLock()
        self._stopped = False

    def _absolute(self, directory: str) -> str:
        return posixpath.normpath(posixpath.join(self._workdir, directory))

    def _require_not_stopped(self) -> None:
        if self._stopped:
            raise SandboxError("The sandbox was stopped.")


def prepare_folders(workdir: str, spec: SandboxSpec) -> str:
    """A command that makes what an image lacks. A workdir made for a task with users is open to all of them."""
    return _PREPARE_FOLDERS.format(
        workdir=shlex.quote(workdir), has_users="1" if spec.users else "", writable=shlex.join(spec.writable)
    )


def asked_for(resources: Resources, granted: Granted) -> Granted:
    return {name: amount for name, amount in granted.items() if getattr(resources, name)}


def cache_folder(name: str) -> Path:
    """Made if it is missing. Raises OSError if it cannot be."""
    folder = user_cache("pytest-lemans", name)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@cache
def bash_script(module_file: str, name: str) -> str:
    """The text of scripts/NAME.sh beside a module."""
    return (Path(module_file).with_name("scripts") / f"{name}.sh").read_text(encoding="utf-8")


def failure_reason(result: ExecResult) -> str:
    if result.timed_out:
        return f"it did not end within {result.duration:.0f} seconds."
    return printable(tail(result.output, 500)) or f"status {result.exit_code}"


def unknown_user(user: str) -> SandboxError:
    return SandboxError(
        f"The sandbox has no user {printable(user)}. Add that user to the image, or name another in the task."
    )


def required_image(spec: SandboxSpec, backend: str) -> Image:
    if spec.environment.image is None:
        raise ConfigError(
            f"The {backend} backend needs an image, and this task has none. "
            "Add environment/Dockerfile to the bench, or set environment.image in bench.yml."
        )
    return spec.environment.image


# Shell commands that work in any sandbox.

# The ceiling keeps a repository above the workdir from making git skip the patch's paths.
APPLY_PATCH = 'GIT_CEILING_DIRECTORIES="${PWD%/*}" git apply --binary --whitespace=nowarn'


class CommandError(LemansError):
    """A command that had to succeed did not. The sandbox itself still works."""


def run_checked(
    sandbox: Sandbox,
    purpose: str,
    command: str,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
) -> str:
    """The output of `command`. If it fails, the error starts with `purpose`."""
    ran = sandbox.exec(command, timeout=timeout, env=env, cwd=cwd)
    if ran.exit_code != 0:
        ending = f"timed out after {timeout:g} s" if ran.timed_out else f"failed with status {ran.exit_code}"
        raise CommandError(f"{purpose} {ending}\n{tail(ran.output)}".strip())
    return ran.output


def empty_directories(*directories: str) -> str:
    """A command that leaves each a real, empty folder. A link in its place is removed, not followed."""
    return f"""
for directory in {shlex.join(directories)}; do
    if [[ -L $directory || -e $directory && ! -d $directory ]]; then rm -f -- "$directory" || exit; fi
    [[ -d $directory ]] || mkdir -p -- "$directory" || exit
    [[ -r $directory && -w $directory && -x $directory ]] || chmod u+rwx -- "$directory" || exit
    shopt -s dotglob nullglob
    entries=("$directory"/*)
    if ((${{#entries[@]}})) && ! rm -rf -- "${{entries[@]}}" 2>/dev/null; then
        # Some are locked, or there are too many for one command line.
        chmod -R u+rwX -- "$directory"
        entries=("$directory"/*)
        printf '%s\\0' "${{entries[@]}}" | xargs -0 rm -rf -- || exit
    fi
done
"""


def remove_directories(*directories: str) -> str:
    """A command that removes each folder or, where the backend keeps it mounted, empties it."""
    return f"{empty_directories(*directories)}rmdir -- {shlex.join(directories)} 2>/dev/null || true\n"


# Bash for the backends that run commands in containers. It marks their processes, so that a timeout finds them all.

FIRST_MARK = 1_900_000_001
REFUSE_NUL = "echo bash: a command cannot hold a NUL byte; exit 126"

# Otherwise one command that removes or locks the workdir would fail every later one, the one that mends it included.
_ENTER_WORKDIR = """{{ cd -- {0} 2>/dev/null || {{
    cd /
    [[ -d {0} ]] || {{ mv -f -- {0} {0}.replaced 2>/dev/null; mkdir -p -- {0}; }}
    chmod u+rwx -- {0} && cd -- {0}
}}; }}"""


def functions() -> str:
    """Bash that defines lemans_kill_marked and lemans_count_kills."""
    return bash_script(__file__, "kill_marked") + bash_script(__file__, "memory_kills")


def entering(cwd: str | None, *, workdir: str, default: str) -> str:
    """Bash that goes to a command's folder. The workdir is put back if need be, and `default` gives way to `/`."""
    if not cwd:
        return f"{{ cd -P -- {shlex.quote(default)} 2>/dev/null || cd /; }}"
    if cwd == workdir:
        return _ENTER_WORKDIR.format(shlex.quote(cwd))
    start = "" if cwd.startswith("/") else f"cd -- {shlex.quote(default)} && "
    return f"{start}CDPATH= cd -- {shlex.quote(cwd)}"


def invocation(command: str, mark: int, env: Mapping[str, str], enter: str) -> str:
    """Bash that sets lemans_mark and lemans_command, and defines lemans_prepare. `enter` comes from `entering`."""
    if any("\0" in text for text in (command, enter, *env, *env.values())):
        # Bash would drop the byte, and the rest may mean something else.
        command, env, enter = REFUSE_NUL, {}, ":"
    steps = [enter, *(f"export -- {shlex.quote(f'{name}={value}')}" for name, value in env.items())]
    return f"lemans_prepare() {{ {' && '.join(steps)}; }}\nlemans_mark={mark} lemans_command={shlex.quote(command)}"


# Keeps a sandbox to its storage where no quota can be set.

_FASTEST_WRITER = 2 * 2**30
"""Bytes a second."""
_BLIND_PAUSE = 30


def pause_before_filling(room: float) -> float:
    """Seconds after which to look again, before any writer can have used up `room` bytes."""
    return min(max(room / _FASTEST_WRITER, 0.01), 1)


class StorageWatch:
    """Measuring a sandbox's files is slow. It is done only once the disk has lost enough room for them to be too many.

    `free` gives the disk's free bytes, or infinity if the disk is out of sight. `end` ends the sandbox.
    """

    def __init__(
        self, megabytes: int | None, free: Callable[[], float], used: Callable[[], int], end: Callable[[], None]
    ) -> None:
        self.exceeded: str | None = None
        """What to say, once the sandbox has outgrown its storage."""
        self._megabytes = megabytes or 0
        self._free, self._used, self._end = free, used, end
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._limit: float | None = None
        self._last_free, self._measured_at = free(), time.monotonic()
        self._at_most: float = 0
        """What its files took when last measured, plus all the room that the disk has lost since."""

    def begin(self) -> None:
        """What the sandbox holds by now, up to a tenth of its storage if that is more, is the task's and is free."""
        with self._lock:
            if self._limit is not None or not self._megabytes:
                return
            storage = self._megabytes * 2**20
            self._add_losses()
            if self._at_most > storage / 10 or self._last_free == math.inf:
                self._at_most = self._used()
            self._limit = storage + max(self._at_most, storage / 10)
        threading.Thread(target=self._watch, daemon=True).start()

    def look(self) -> float:
        """Returns how many more bytes the sandbox may surely write."""
        with self._lock, suppress(SandboxError):
            if self._limit is None or self.exceeded or self._closed.is_set():
                return math.inf
            self._add_losses()
            is_due = self._last_free == math.inf and time.monotonic() > self._measured_at + _BLIND_PAUSE
            if self._at_most > self._limit or is_due:
                self._at_most, self._measured_at = self._used(), time.monotonic()
            if self._at_most > self._limit:
                self.exceeded = f"Its files outgrew environment.resources.storage, which is {self._megabytes} MB."
                self._end()
            return self._limit - self._at_most
        return math.inf

    def close(self) -> None:
        self._closed.set()

    def _add_losses(self) -> None:
        before, self._last_free = self._last_free, self._free()
        self._at_most += before - self._last_free if math.inf > before > self._last_free else 0

    def _watch(self) -> None:
        while not self._closed.wait(pause_before_filling(self.look())):
            pass


def granted_storage(resources: Resources, disk: Path) -> int:
    """No more than the disk has room for."""
    return int(min(resources.storage or 0, room_at(disk).free_bytes / 2**20))


# Shares a machine's cores among sandboxes, across all the workers and runs of one user.


class CoreLease:
    """The `count` cores that the fewest sandboxes have. `cores` is empty if that would be all of them.

    A core has a row of seats, each a lock file, so the kernel frees those of a process that dies.
    """

    def __init__(
        self, available: Collection[int], count: int, preferred: Collection[int] = (), seats: str = "cores"
    ) -> None:
        self.cores: list[int] = []
        self._seats: list[int] = []
        if not 0 < count < len(available):
            return
        # Other users and machines cannot see the seats. Chance keeps them from all starting on the same core.
        order = random.SystemRandom().sample(sorted(available), len(available))
        order.sort(key=lambda core: core not in preferred)
        with suppress(OSError):
            self._take_seats(cache_folder(seats), order, count)
        self.cores = sorted([*self.cores, *(core for core in order if core not in self.cores)][:count])

    def release(self) -> None:
        while self._seats:
            os.close(self._seats.pop())

    def _take_seats(self, folder: Path, order: list[int], count: int) -> None:
        for row in itertools.count():
            for core in order:
                if core not in self.cores and self._take(folder / f"{core}.{row}"):
                    self.cores.append(core)
                    if len(self.cores) == count:
                        return

    def _take(self, seat: Path) -> bool:
        self._seats.append(os.open(seat, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            fcntl.flock(self._seats[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._seats.pop())
            return False
        return True
