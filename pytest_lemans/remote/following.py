"""`--sync`: shows an orchestrator's log until it ends, and brings its trials here."""

import argparse
import base64
import codecs
import tempfile
import time
from pathlib import Path

from pytest_lemans.commandline import INTERRUPTED
from pytest_lemans.errors import SandboxError
from pytest_lemans.remote import job, layout
from pytest_lemans.remote.unpacking import LARGEST_ARCHIVE, unpack
from pytest_lemans.remote.vault import run_checked, warn
from pytest_lemans.sandboxes.daytona.service import Machine
from pytest_lemans.text import printable

_FIRST_POLL, _LONGEST_POLL = 0.2, 3.0
_CHUNK = 90_000
_CRASHED = "crashed"
_STATE = f"if test -e {job.ENDED}; then s={_CRASHED}; fi; echo $(cat {job.EXIT_CODE} 2>/dev/null || echo $s)"


def follow(machine: Machine, run_id: str, options: argparse.Namespace) -> int:
    log = _Log(machine)
    try:
        try:
            code = log.show_until_the_end()
        except KeyboardInterrupt:
            warn("stopping the run and fetching its trials; press Ctrl-C again to leave them for pull-runs")
            run_checked(machine, f"touch {job.CANCEL}", "cancel the run")
            log.show_until_the_end()
            code = INTERRUPTED
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, layout.RUNS_ARCHIVE)
            machine.get(job.ARCHIVE, archive, LARGEST_ARCHIVE)
            added = unpack(archive, options.runs_dir)
    except SandboxError as error:
        raise SandboxError(
            f"{error}\nSandbox {machine.id} is left as it is. Fetch its trials with: lemans-remote pull-runs {run_id}"
        ) from error
    print(printable(f"{len(added)} trial{'' if len(added) == 1 else 's'} added to {options.runs_dir}"))
    if not options.keep:
        try:
            machine.delete()
        except SandboxError as error:
            warn(f"sandbox {machine.id} is left to stop itself: {error}")
    return code


class _Log:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._shown = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show_until_the_end(self) -> int:
        pause = _FIRST_POLL
        while True:
            # The state is read first, so that no line is written between the last read and the end.
            read = f"tail -c +{self._shown + 1} {layout.LOG} | head -c {_CHUNK} | base64"
            state, _, encoded = run_checked(self._machine, f"s=running; {_STATE}; {read}", "read the log").partition(
                "\n"
            )
            chunk = base64.b64decode(encoded)
            self._shown += len(chunk)
            print(printable(self._decoder.decode(chunk)), end="", flush=True)
            if len(chunk) == _CHUNK:
                continue
            if state.isdecimal():
                return int(state)
            if state == _CRASHED:
                raise SandboxError("the orchestrator ended before it had archived its trials")
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL)
