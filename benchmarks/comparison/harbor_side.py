"""Installs Harbor in an environment of its own, and does the work with its oracle."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from comparison.model import Model
from comparison.work import CACHE, Seconds, Work, output_of, timed, write_toml_task

VERSION = "0.26.0"
_FROM_CONDA_FORGE = ("python=3.12", "pip", "docker-compose", "docker-buildx")


@dataclass(frozen=True)
class Harbor:
    home: Path
    waits: bool = False
    """As it comes, its containers' first process ignores SIGTERM, so Compose waits 10 s after each trial."""

    @property
    def name(self) -> str:
        return f"Harbor {VERSION}" + (" as it comes" if self.waits else "")

    @classmethod
    def install(cls) -> Self:
        home = CACHE / f"harbor-{VERSION}"
        if not (home / "complete").exists():
            if not shutil.which("micromamba"):
                sys.exit("Harbor's Python and Docker Compose come from conda-forge. Install micromamba.")
            print(f"installing Harbor {VERSION} in {home}", file=sys.stderr)
            shutil.rmtree(home, ignore_errors=True)
            output_of(["micromamba", "create", "--yes", "-p", str(home), "-c", "conda-forge", *_FROM_CONDA_FORGE])
            output_of([str(home / "bin/python"), "-m", "pip", "install", f"harbor=={VERSION}"])
            (home / "complete").touch()
        return cls(home)

    def calls(self, work: Work) -> int:
        return 0

    def run(self, work: Work, model: Model, directory: Path) -> Seconds:
        task = write_toml_task(work, directory)
        command = [str(self.home / "bin/harbor"), "run", f"--path={task}", "--agent=oracle", "--quiet", "--yes"]
        command += [f"--n-attempts={work.trials}", f"--n-concurrent={work.at_once}", "--jobs-dir=jobs"]
        if not self.waits:
            overlay = directory / "no-grace.yaml"
            overlay.write_text(json.dumps({"services": {"main": {"stop_grace_period": "0s"}}}))
            command.append(f"--extra-docker-compose={overlay}")
        # The plugins are named in settings of their own, which lack the user's context.
        (directory / "docker").mkdir()
        (directory / "docker/config.json").write_text(json.dumps({"cliPluginsExtraDirs": [str(self.home / "bin")]}))
        engine = output_of(["docker", "context", "inspect", "--format={{.Endpoints.docker.Host}}"]).strip()
        variables = {
            "DOCKER_CONFIG": str(directory / "docker"),
            "DOCKER_HOST": os.environ.get("DOCKER_HOST") or engine,
            "DOCKER_BUILDKIT": "0",
            "HARBOR_TELEMETRY": "0",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        return timed(command, directory, variables)

    def solved(self, directory: Path) -> int:
        results = [json.loads(path.read_text()) for path in directory.glob("jobs/*/*/result.json")]
        solved = {"reward": 1}
        return sum(not each["exception_info"] and each["verifier_result"]["rewards"] == solved for each in results)
