"""Installs Inspect AI in an environment of its own, and does the work with it."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from comparison.model import NAME, Model
from comparison.work import INSTRUCTION, Seconds, Work, output_of, timed

VERSION = "0.3.298"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytest-lemans-benchmarks")
_CHECK_DOCKER = """
import asyncio
from inspect_ai.util._sandbox.docker.prereqs import validate_prereqs
asyncio.run(validate_prereqs())
"""


@dataclass(frozen=True)
class Inspect:
    program: Path
    name = "Inspect"

    @classmethod
    def install(cls) -> Self:
        home = _CACHE / f"inspect-{VERSION}-{sys.implementation.cache_tag}"
        if not (home / "complete").exists():
            print(f"installing Inspect {VERSION} in {home}", file=sys.stderr)
            output_of([sys.executable, "-m", "venv", "--clear", str(home)])
            output_of([str(home / "bin/python"), "-m", "pip", "install", f"inspect-ai=={VERSION}", "openai"])
            (home / "complete").touch()
        return cls(home / "bin/inspect")

    def docker_obstacle(self) -> str | None:
        """Why Inspect refuses this machine's Docker, by its own check."""
        done = subprocess.run([self.program.with_name("python"), "-c", _CHECK_DOCKER], capture_output=True, text=True)
        return done.stderr.rpartition("ERROR: ")[2].strip().partition("\n")[0] if done.returncode else None

    def calls(self, work: Work) -> int:
        return work.trials * (work.commands + 1)

    def run(self, work: Work, model: Model, directory: Path) -> Seconds:
        shutil.copy(Path(__file__).with_name("inspect_ai_task.py"), directory / "task.py")
        facts = {"instruction": INSTRUCTION, "trials": work.trials, "check": work.check, "docker": bool(work.image)}
        (directory / "work.json").write_text(json.dumps(facts))
        if work.image:
            (directory / "compose.yaml").write_text(json.dumps({"services": {"default": _service(work.image)}}))
        command = [str(self.program), "eval", "task.py", f"--model=openai/{NAME}", "-M", "responses_api=false"]
        command += ["--display=none", "--log-dir=logs"]
        command += [f"--max-{what}={work.at_once}" for what in ("samples", "connections")]
        # Inspect keeps traces and buffers of each run there.
        private = {"XDG_DATA_HOME": str(directory / "data")}
        return timed(command, directory, model.variables | private)

    def solved(self, directory: Path) -> int:
        (log,) = directory.glob("logs/*.eval")
        header = json.loads(output_of([str(self.program), "log", "dump", "--header-only", str(log)]))
        if header["status"] != "success":
            sys.exit(f"Inspect failed: {header.get('error', {}).get('message')}")
        share: float = header["results"]["scores"][0]["metrics"]["accuracy"]["value"]
        return round(share * int(header["results"]["completed_samples"]))


def _service(image: str) -> dict[str, object]:
    """As in the compose file that Inspect writes for itself, but with an image that it need not pull."""
    return {
        "image": image,
        "x-local": True,
        "command": "tail -f /dev/null",
        "init": True,
        "network_mode": "none",
        "stop_grace_period": "1s",
    }
