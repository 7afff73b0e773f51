"""Compare a sealed trial on Docker with a `fresh` one, on a small image and on a large one."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_lemans import Agent, AgentContext, AgentResponse, load_bench
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.request import Proof, RunContext, TrialRequest

TARGET = 1.3
LARGE = "lemans-benchmark-large"
# 2 GB in 40,000 files.
FILL = (
    "for n in $(seq 40); do mkdir /usr/share/$n && head -c 50M /dev/zero | split -b 52429 -a 3 - /usr/share/$n/; done"
)
WORK = {
    "the workdir": "echo hello >greeting.txt",
    "the system too": "echo hello >greeting.txt; cp /bin/true /usr/local/bin/new; echo more >>/etc/issue",
}


class Worker(Agent):
    def run(self, context: AgentContext) -> AgentResponse:
        context.sandbox.exec(context.step.instruction, cwd="/app")
        return AgentResponse()


def time_trial(image: str, isolation: str, work: str) -> float:
    files = {
        "bench.yml": f"environment: {{backend: docker, image: '{image}', network: {{mode: none}}}}\n"
        f"verifier: {{isolation: {isolation}}}\n",
        "tasks/greet/instruction.md": work,
        "tasks/greet/solution/solve.sh": work,
        "tasks/greet/tests/test.sh": "grep -qsx hello greeting.txt || exit 1\n",
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(content)
        run, proof = RunContext("benchmark", Path(folder, "runs")), Proof(needs_processes=False)
        request = TrialRequest(load_bench(folder).tasks[0], None, 1, Worker, DockerBackend(), run, proof=proof)
        start = time.perf_counter()
        result = run_trial(request).result
        if (result.reward, result.isolation) != (1, isolation):
            sys.exit(f"The trial did not pass: {result.outcome}")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="with bash and git, such as that of bin/test-images plain")
    parser.add_argument("--rounds", type=int, default=3, help="to take the median of (default: %(default)s)")
    options = parser.parse_args()
    recipe = f"FROM {options.image}\nRUN {FILL}\n"
    subprocess.run(["docker", "build", "--quiet", "--tag", LARGE, "-"], input=recipe, text=True, check=True)
    ratios = []
    for image in (options.image, LARGE):
        for name, work in WORK.items():
            rounds = [[time_trial(image, each, work) for each in ("fresh", "sealed")] for _ in range(options.rounds)]
            fresh, sealed = map(statistics.median, zip(*rounds, strict=True))
            ratios.append(sealed / fresh)
            print(
                f"{image}, changing {name}: fresh {fresh:.2f} s, sealed {sealed:.2f} s, {ratios[-1]:.2f} x", flush=True
            )
    print(f"`docker rmi {LARGE}` frees 2 GB")
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
