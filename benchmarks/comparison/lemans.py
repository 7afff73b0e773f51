"""Does the work with pytest-lemans."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from comparison.model import NAME, Model
from comparison.work import COMMAND, INSTRUCTION, Seconds, Work, timed


@dataclass(frozen=True)
class Lemans:
    isolation: str

    @property
    def name(self) -> str:
        return self.isolation

    def calls(self, work: Work) -> int:
        return 0 if work.oracle else work.trials * (work.commands + 1)

    def run(self, work: Work, model: Model, directory: Path) -> Seconds:
        files = {
            "bench.yml": json.dumps(self._bench(work)),
            "tasks/lines/instruction.md": INSTRUCTION,
            "tasks/lines/solution/solve.sh": "\n".join([COMMAND] * work.commands),
            "tasks/lines/tests/test.sh": work.check,
        }
        for name, content in files.items():
            path = directory / "bench" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")
        command = [sys.executable, "-m", "pytest", "-q", "--lemans-bench=bench", f"--lemans-attempts={work.trials}"]
        command += [f"-n{work.at_once}"] if work.at_once > 1 else []
        return timed(command, directory, model.variables)

    def solved(self, directory: Path) -> int:
        results = [json.loads(path.read_text()) for path in directory.glob("runs/**/result.json")]
        return sum(result["reward"] == 1 and result["isolation"] == self.isolation for result in results)

    def _bench(self, work: Work) -> dict[str, object]:
        offline = {"network": {"mode": "none"}}
        backend = {"backend": "docker", "image": work.image} if work.image else {"backend": "local"}
        miniswen = {
            "name": "miniswen",
            "model": f"openai/{NAME}",
            "prices": {f"openai/{NAME}": {"input": 1, "output": 1}},
            "step_limit": work.commands + 1,
        }
        return {
            "environment": {**backend, **offline},
            "agent": {**({"name": "oracle"} if work.oracle else miniswen), "environment": offline},
            "verifier": {"isolation": self.isolation, "environment": offline},
        }
