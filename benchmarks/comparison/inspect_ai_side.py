"""Installs Inspect AI in an environment of its own, and does the work with it."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from comparison.model import NAME, Model
from comparison.work import CACHE, INSTRUCTION, Seconds, Work, output_of, timed

VERSION = "0.3.298"


@dataclass(frozen=True)
class Inspect:
    program: Path
    name = f"Inspect {VERSION}"

    @classmethod
    def install(cls) -> Self:
        home = CACHE / f"inspect-{VERSION}-{sys.implementation.cache_tag}"
        if not (home / "complete").exists():
            print(f"installing Inspect {VERSION} in {home}", file=sys.stderr)
            output_of([sys.executable, "-m", "venv", "--clear", str(home)])
            output_of([str(home / "bin/python"), "-m", "pip", "install", f"inspect-ai=={VERSION}", "openai"])
            (home / "complete").touch()
        return cls(home / "bin/inspect")

    def calls(self, work: Work) -> int:
        return work.trials * (work.commands + 1)

    def run(self, work: Work, model: Model, directory: Path) -> Seconds:
        shutil.copy(Path(__file__).with_name("inspect_ai_task.py"), directory / "task.py")
        facts = {"instruction": INSTRUCTION, "trials": work.trials, "check": work.check}
        (directory / "work.json").write_text(json.dumps(facts))
        command = [str(self.program), "eval", "task.py", f"--model=openai/{NAME}", "-M", "responses_api=false"]
        command += ["--display=none", "--log-dir=logs", "--no-log-realtime", "--ctl-server=false"]
        # Not --max-sandboxes, with which Inspect sleeps for up to a second before each sample.
        command += [f"--max-{what}={work.at_once}" for what in ("samples", "connections", "subprocesses")]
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
