"""Print a run's log, from its sandbox while that lives, else from the vault."""

from __future__ import annotations

import argparse
import secrets
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.commandline import positive
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.remote import fleet, layout
from pytest_lemans.remote.vault import RUN_LOG, opened, run_checked, warn
from pytest_lemans.text import printable

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.daytona.service import Machine

_MEGABYTES = 16
_LONGEST = _MEGABYTES * 1000**2


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_id", metavar="RUN_ID")
    parser.add_argument("--tail", type=positive, metavar="N", help="only the last N lines")


def run(options: argparse.Namespace) -> int:
    log = _log(options)
    if len(log) > _LONGEST:
        warn(f"only the last {_MEGABYTES} MB are shown")
    if text := printable(log[-_LONGEST:].decode(errors="replace")):
        print(text.removesuffix("\n"))
    return 0


def _log(options: argparse.Namespace) -> bytes:
    from pytest_lemans.sandboxes.daytona.service import Service

    service = Service.connect()
    for each in fleet.orchestrators(service):
        if each.run_id == options.run_id and each.live:
            try:
                return _end_of(each.machine, layout.LOG, options.tail)
            except SandboxError as error:
                warn(f"trying the vault, as the sandbox gave no log: {error}")
    with opened(service, options) as vault:
        [archived] = vault.named([options.run_id])
        if RUN_LOG not in archived.files:
            raise ConfigError(f"the vault has no log of {archived.id}: a log is stored only when its run ends")
        return _end_of(vault.helper, vault.path(archived, RUN_LOG), options.tail)


def _end_of(machine: Machine, path: str, lines: int | None) -> bytes:
    """It is cut in the sandbox, and is one byte over the limit if there was more."""
    excerpt = f"/tmp/lemans-log-{secrets.token_hex(6)}"
    log = shlex.quote(path)
    last_lines = f" | tail -n {lines}" if lines else ""
    run_checked(machine, f"test -f {log} && tail -c {_LONGEST + 1} {log}{last_lines} > {excerpt}", f"read {path}")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, RUN_LOG)
            machine.get(excerpt, file, _LONGEST + 1)
            return file.read_bytes()
    finally:
        with suppress(SandboxError):
            run_checked(machine, f"rm -f {excerpt}", "tidy up")
