"""Ends what the agent left running, and spares what `setup` started."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.commands import run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.trial.shell import call


@dataclass(frozen=True)
class Processes:
    """Those that ran at one moment."""

    sandbox: Sandbox
    recorded: tuple[str, ...]

    @classmethod
    def record(cls, sandbox: Sandbox) -> "Processes":
        listing = run_checked(sandbox, "listing the sandbox's processes", call("processes", "list_processes"))
        if f"namespace {_host_namespace()}" in listing.splitlines():
            raise SandboxError("this backend shares the host's processes; it must give each sandbox a PID namespace")
        return cls(sandbox, tuple(re.findall(r"^process (\d+:\d+)$", listing, re.MULTILINE)))

    def kill_others(self) -> None:
        run_checked(self.sandbox, "ending the agent's processes", call("processes", "kill_all_except", *self.recorded))


def _host_namespace() -> str | None:
    try:
        return f"{os.readlink('/proc/self/ns/pid')} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    except OSError:
        return None
