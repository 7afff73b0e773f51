"""Does the work with pytest-lemans."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from comparison.model import NAME, Model
from comparison.work import COMMAND, INSTRUCTION, Seconds, Work, timed, write_files, write_toml_task


@dataclass(frozen=True)
class Lemans:
    isolation: str
    proves: bool = False

    @property
    def name(self) -> str:
        return f"ours, {self.isolation}" + (", proved" if self.proves else "")

    def calls(self, work: Work) -> int:
        return 0 if work.oracle else work.trials * (work.commands + 1)

    def run(self, work: Work, model: Model, directory: Path) -> Seconds:
        if work.image:
            write_toml_task(work, directory)
        else:
            files = {
                "instruction.md": INSTRUCTION,
                "solution/solve.sh": "\n".join([COMMAND] * work.commands),
                "tests/test.sh": work.check,
            }
            write_files(directory / "bench/tasks/lines", files)
        write_files(directory / "bench", {"bench.yml": json.dumps(self._bench(work))})
        command = [sys.executable, "-m", "pytest", "-q", "--lemans-bench=bench", f"--lemans-attempts={work.trials}"]
        command += [f"--lemans-concurrency={work.at_once}"] if work.at_once > 1 else []
        command += [] if self.proves else ["--lemans-no-proof"]
        return timed(command, directory, model.variables)

    def solved(self, directory: Path) -> int:
        results = [json.loads(path.read_text()) for path in directory.glob("runs/**/result.json")]
        return sum(result["reward"] == 1 and result["isolation"] == self.isolation for result in results)

    def _bench(self, work: Work) -> dict[str, object]:
        verifier = {"isolation": self.isolation}
        if work.image:
            return {"environment": {"backend": "docker"}, "agent": {"name": "oracle"}, "verifier": verifier}
        offline = {"network": {"mode": "none"}}
        miniswen = {
            "name": "miniswen",
            "model": f"openai/{NAME}",
            "prices": {f"openai/{NAME}": {"input": 1, "output": 1}},
            "step_limit": work.commands + 1,
        }
        return {
            "environment": {"backend": "local", **offline},
            "agent": {**({"name": "oracle"} if work.oracle else miniswen), "environment": offline},
            "verifier": {**verifier, "environment": offline},
        }
