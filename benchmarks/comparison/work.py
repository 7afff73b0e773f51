"""What the harnesses are asked to do, and the timing of a command that does it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION = "Add lines to lines.txt, one with each command."
COMMAND = "echo line >> lines.txt"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytest-lemans-benchmarks")


@dataclass(frozen=True)
class Work:
    trials: int
    commands: int
    """In each trial. The model is called once more than that, to say that it is done."""
    at_once: int = 1
    call_seconds: float = 0
    image: str | None = None
    """With one, the task is a `task.toml`. Without, each harness uses its `local` sandbox."""
    oracle: bool = False
    """Inspect has no such agent, and calls the model all the same."""

    @property
    def check(self) -> str:
        """Passes only if every command ran, and in a workdir of the trial's own."""
        return f'[ "$(wc -l < lines.txt)" = {self.commands} ]'


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def write_toml_task(work: Work, directory: Path) -> Path:
    """In `bench`, and returns its folder. Its network is the format's default, `public`."""
    task = directory / "bench/tasks/lines"
    files = {
        "task.toml": f'[environment]\ndocker_image = {json.dumps(work.image)}\nworkdir = "/srv"',
        "instruction.md": INSTRUCTION,
        "solution/solve.sh": "\n".join(["#!/bin/bash", *[COMMAND] * work.commands]),
        "tests/test.sh": f"#!/bin/bash\nif {work.check}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt",
    }
    write_files(task, files)
    (task / "environment").mkdir()
    return task


@dataclass(frozen=True)
class Seconds:
    wall: float
    cpu: float
    """Of the whole machine but for the scripted model, so that no helper process, sandbox or engine is missed."""


def timed(command: Sequence[str], directory: Path, variables: Mapping[str, str]) -> Seconds:
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    # Both keep their bytecode, as they do by default.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    before, start = _cpu_of_others(), time.perf_counter()
    output_of(command, directory, {**environment, **variables})
    return Seconds(time.perf_counter() - start, _cpu_of_others() - before)


def _cpu_of_others() -> float:
    user, nice, system, _idle, _waiting, interrupts, deferred = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + interrupts + deferred) / os.sysconf("SC_CLK_TCK") - time.process_time()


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
