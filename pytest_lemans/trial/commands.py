"""Running a task's commands, and the harness's own, in a sandbox."""

import os
import posixpath
import re
import shlex
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import IO

from pytest_lemans.bench.task import FROM_IMAGE, EnvironmentSettings, Healthcheck, Network
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.common import CommandError, bash_script, run_checked
from pytest_lemans.sandboxes.protocol import (
    DEFAULT_TIMEOUT,
    HARNESS_DIRECTORIES,
    ExecResult,
    Sandbox,
    memory_kills,
)
from pytest_lemans.text import one_line, tail
from pytest_lemans.trial.queue import Place
from pytest_lemans.waiting import pause

# The bash that a trial runs inside its sandbox.

STAGING = "/lemans"
"""Where files wait on their way in or out. It is gone whenever the agent or a grader runs."""


def script(name: str) -> str:
    return bash_script(__file__, name)


def call(name: str, function: str, *arguments: object) -> str:
    """A command that calls one function of a script."""
    return f"{script(name)}\n{function} {shlex.join(map(str, arguments))}\n"


# A sandbox as the task's own commands meet it. The harness's commands get neither its variables nor its users.

FOR_EVER = 14 * 24 * 3600
"""The timeout of an agent that runs inside the sandbox."""


@dataclass(frozen=True)
class TaskSandbox:
    """Every command gets `variables` below its own, and runs as `user` unless it names another."""

    sandbox: Sandbox
    variables: Mapping[str, str] = field(repr=False)
    user: str | None = None
    place: Place = field(default_factory=Place)

    @property
    def image_id(self) -> str | None:
        return self.sandbox.image_id

    def exec(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
    ) -> ExecResult:
        env = {**self.variables, **(env or {})} if self.variables else env
        user = self.user if user is None else user
        # The contract passes `user` only to a sandbox whose spec has users.
        as_user = {} if user is None else {"user": user}
        run = partial(self.sandbox.exec, command, timeout=timeout, env=env, cwd=cwd, **as_user)
        return self.place.run(run, is_program=timeout == FOR_EVER)

    def upload(self, archive: IO[bytes], directory: str) -> None:
        self.sandbox.upload(archive, directory)

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        self.sandbox.download(directory, archive, limit=limit)

    def switch_network(self, policy: Network) -> None:
        self.sandbox.switch_network(policy)

    def refused_hosts(self) -> list[str]:
        return self.sandbox.refused_hosts()

    def memory_kills(self) -> int:
        return memory_kills(self.sandbox)

    def listen(self, serve: Callable[[socket.socket], None]) -> int:
        return self.sandbox.listen(serve)

    def stop(self) -> None:
        self.sandbox.stop()


# Where a sandbox's workdir is, and whether the harness may treat it as the task's own folder.

_SYSTEM = ("/bin", "/sbin", "/lib", "/lib64", "/etc", "/run", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/local/bin")
_KERNEL = ("/proc", "/sys", "/dev")


def workdir_of(sandbox: Sandbox, environment: EnvironmentSettings) -> str:
    """Asks the sandbox only if the image decides. Call it before an agent has worked there."""
    if environment.workdir != FROM_IMAGE:
        return environment.workdir
    output = run_checked(sandbox, "finding the image's workdir", "pwd -P")
    # An image's BASH_ENV or a missing locale may print first.
    workdir = output.removesuffix("\n").rpartition("\n")[2]
    if not workdir.startswith("/"):
        raise CommandError(f"the image's workdir is not a folder: {one_line(output)}")
    return workdir


@cache
def holds_the_system(workdir: str) -> bool:
    """Such a workdir, `/` for one, must never be recorded, reset, walked or given other modes."""
    path = PurePosixPath(posixpath.normpath("/" + workdir.lstrip("/")))
    not_the_tasks = (*_KERNEL, *HARNESS_DIRECTORIES)
    holds = any(PurePosixPath(folder).is_relative_to(path) for folder in (*_SYSTEM, *not_the_tasks))
    return holds or any(map(path.is_relative_to, not_the_tasks))


# Waits for a health check to pass, counting failures as Docker does.


def await_health(sandbox: TaskSandbox, check: Healthcheck, workdir: str) -> None:
    """A try that begins within the start period may fail freely. After it, `retries` failures raise `CommandError`."""
    started = time.monotonic()
    failures = 0
    while True:
        starting = time.monotonic() - started < check.start_period
        ran = sandbox.exec(check.command, timeout=check.timeout, cwd=workdir)
        if ran.exit_code == 0:
            return
        failures += not starting
        if failures >= max(check.retries, 1):
            ending = f"timed out after {check.timeout:g} s" if ran.timed_out else f"exited with status {ran.exit_code}"
            summary = f"the health check `{one_line(check.command)}` failed {failures} time(s), and last {ending}"
            raise CommandError(f"{summary}\n{tail(ran.output)}".strip())
        with sandbox.place.idle():
            pause(check.start_interval if starting else check.interval)


# The harness puts files in place as root, and a grader may be someone else.

_TIMEOUT = 600


def other_user_id(sandbox: Sandbox, user: str | None) -> int | None:
    """The number of `user`, unless that is the harness's own."""
    if user is None:
        return None
    number = _id_of(sandbox, user)
    return number if number and number != _id_of(sandbox, None) else None


def give_to(sandbox: Sandbox, owner: int | None, path: PurePosixPath | str) -> None:
    """By owner and not by mode, since a grader may test the modes that the agent set."""
    if owner is not None:
        command = call("artifacts", "hand_over", owner, path)
        run_checked(sandbox, f"giving {path} to the grader's user", command, timeout=_TIMEOUT)


def _id_of(sandbox: Sandbox, user: str | None) -> int:
    output = run_checked(TaskSandbox(sandbox, {}, user), "finding the grader's user", 'echo "$EUID"', cwd="/")
    try:
        return int(output.split()[-1])
    except (IndexError, ValueError):
        raise CommandError(f"the grader's user has no number: {one_line(output)}") from None


def answer(output: str) -> str:
    """What a script printed. An image's BASH_ENV or a missing locale may print first."""
    return output.partition("lemans-answer\n")[2]


# Ends what the agent left running, and spares what `setup` started.


@dataclass(frozen=True)
class Processes:
    """Those that ran at one moment."""

    sandbox: Sandbox
    recorded: tuple[str, ...]
    sockets: tuple[str, ...] = ()
    """The Unix sockets on which they listened."""

    @classmethod
    def record(cls, sandbox: Sandbox) -> "Processes":
        listing = run_checked(sandbox, "listing the sandbox's processes", call("processes", "list_processes"))
        if f"namespace {_host_namespace()}" in listing.splitlines():
            raise SandboxError("this backend shares the host's processes; it must give each sandbox a PID namespace")
        processes = re.findall(r"^process (\d+:\d+)$", listing, re.MULTILINE)
        return cls(sandbox, tuple(processes), tuple(re.findall(r"^socket (.+)$", listing, re.MULTILINE)))

    def kill_others(self) -> None:
        run_checked(self.sandbox, "ending the agent's processes", call("processes", "kill_all_except", *self.recorded))


def _host_namespace() -> str | None:
    try:
        return f"{os.readlink('/proc/self/ns/pid')} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    except OSError:
        return None
