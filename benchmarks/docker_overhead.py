"""Compare a whole trial on the docker backend with the same commands and copies made by the bare docker command."""

import argparse
import io
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from pytest_lemans.bench.load import load_bench
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.docker.sandbox import DockerSandbox
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, ExecResult, Sandbox, SandboxSpec
from pytest_lemans.session.extensions import builtin_agents
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.request import RunContext, TrialRequest

TARGET = 1.5
CONTAINER = f"lemans-benchmark-{secrets.token_hex(6)}"
BENCH = {
    "bench.yml": (
        "environment: {backend: docker, image: 'IMAGE', network: {mode: none}}\n"
        "agent: {name: oracle, environment: {network: {mode: none}}}\n"
        "verifier: {isolation: shared}\n"
    ),
    "tasks/greet/instruction.md": "Write hello into greeting.txt.\n",
    "tasks/greet/solution/solve.sh": "echo hello >greeting.txt\n",
    "tasks/greet/tests/test.sh": "grep -qx hello greeting.txt\n",
}


@dataclass(frozen=True)
class Call:
    arguments: tuple[str, ...]
    feed: bytes = b""
    status: int = 0


class RecordingSandbox(DockerSandbox):
    """Notes the docker call that does the same as each of its own."""

    def __init__(self, spec: SandboxSpec, calls: list[Call]) -> None:
        self.calls = calls
        super().__init__(spec)

    def exec(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
    ) -> ExecResult:
        result = super().exec(command, timeout=timeout, env=env, cwd=cwd, user=user)
        options = [f"--env={name}={value}" for name, value in (env or {}).items()]
        options += [f"--workdir={cwd}"] if cwd else []
        options += [f"--user={user}"] if user else []
        self.calls.append(Call(("exec", *options, CONTAINER, "bash", "-c", command), status=result.exit_code))
        return result

    def upload(self, archive: IO[bytes], directory: str) -> None:
        content = archive.read()
        super().upload(io.BytesIO(content), directory)
        self.calls.append(Call(("cp", "-", f"{CONTAINER}:{directory}"), content))

    def download(self, directory: str, archive: IO[bytes], *, limit: int) -> None:
        super().download(directory, archive, limit=limit)
        self.calls.append(Call(("cp", f"{CONTAINER}:{directory}", "-")))


class RecordingBackend(DockerBackend):
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def start(self, spec: SandboxSpec) -> Sandbox:
        return RecordingSandbox(spec, self.calls)


def write_bench(root: Path, image: str) -> TrialRequest:
    for name, content in BENCH.items():
        path = root / "bench" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content.replace("IMAGE", image))
    return TrialRequest(
        task=load_bench(root / "bench").tasks[0],
        model=None,
        attempt=1,
        agent=builtin_agents()["oracle"],
        backend=DockerBackend(),
        run=RunContext("benchmark", root / "runs"),
    )


def time_trial(request: TrialRequest) -> float:
    start = time.perf_counter()
    result = run_trial(request).result
    if result.reward != 1:
        sys.exit(f"The trial did not pass: {result.outcome}")
    return time.perf_counter() - start


def docker(call: Call) -> None:
    done = subprocess.run(["docker", *call.arguments], input=call.feed, capture_output=True)
    if done.returncode != call.status:
        sys.exit(f"docker {call.arguments[0]} ended with status {done.returncode}: {done.stderr.decode()}")


def time_bare(image: str, calls: list[Call]) -> float:
    options = ("--detach", f"--name={CONTAINER}", "--network=none", "--memory=2g", "--user=0", "--entrypoint=sleep")
    start = time.perf_counter()
    try:
        for call in (Call(("run", *options, image, "600")), *calls):
            docker(call)
    finally:
        docker(Call(("rm", "--force", "--volumes", CONTAINER)))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="one with bash and git, such as $(bin/test-images plain)")
    parser.add_argument("--rounds", type=int, default=10, help="after one to warm up (default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    with tempfile.TemporaryDirectory() as scratch:
        request, recorder = write_bench(Path(scratch), options.image), RecordingBackend()
        time_trial(replace(request, backend=recorder))
        time_bare(options.image, recorder.calls)
        pairs = [(time_trial(request), time_bare(options.image, recorder.calls)) for _ in range(options.rounds)]
    trial, bare = (statistics.median(samples) for samples in zip(*pairs, strict=True))
    print(f"one trial: median {trial:.2f} s, {options.rounds} rounds")
    print(f"{len(recorder.calls) + 2} bare docker calls: median {bare:.2f} s")
    print(f"ratio: {trial / bare:.2f} (target: at most {TARGET})")
    sys.exit(trial / bare > TARGET)


if __name__ == "__main__":
    main()
