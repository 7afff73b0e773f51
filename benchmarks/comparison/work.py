"""What both harnesses are asked to do, and the timing of a command that does it."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION = "Add lines to lines.txt, one with each command."
COMMAND = "echo line >> lines.txt"


@dataclass(frozen=True)
class Work:
    trials: int
    commands: int
    """In each trial. The model is called once more than that, to say that it is done."""
    at_once: int = 1
    call_seconds: float = 0
    image: str | None = None
    """Without one, each harness uses its `local` sandbox."""
    oracle: bool = False
    """Inspect has no such agent, and calls the model all the same."""

    @property
    def check(self) -> str:
        """Passes only if every command ran, and in a workdir of the trial's own."""
        return f'[ "$(wc -l < lines.txt)" = {self.commands} ]'


@dataclass(frozen=True)
class Seconds:
    wall: float
    cpu: float
    """Of the command and all that it waited for, so not of Docker's engine and containers."""


def timed(command: Sequence[str], directory: Path, variables: Mapping[str, str]) -> Seconds:
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    # Both keep their bytecode, as they do by default.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    output_of(command, directory, {**environment, **variables})
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return Seconds(wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def output_of(
    command: Sequence[str], directory: Path | None = None, environment: Mapping[str, str] | None = None
) -> str:
    done = subprocess.run(
        command, cwd=directory, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode != 0:
        output = done.stdout[-3000:] + done.stderr[-3000:]
        sys.exit(f"{' '.join(command)} ended with status {done.returncode}:\n{output}")
    return done.stdout
