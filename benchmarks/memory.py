"""Measure the memory (PSS) of a whole run, with all its miniswen trials in flight, against a scripted local model."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

from chat import ChatHandler, Choice, bash_call

TARGET_MB = 8
TURNS = 10
PATIENCE_SECONDS = 900
MODEL = "openai/scripted"
BENCH = f"""
environment: {{backend: local, network: {{mode: none}}}}
agent:
  name: miniswen
  model: {MODEL}
  prices: {{{MODEL}: {{input: 1, output: 1}}}}
  environment: {{network: {{mode: none}}}}
"""


class Model(ThreadingHTTPServer):
    """Has each trial read some output for a few turns, then holds its last call until `release` is set."""

    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Turn)
        self.held: list[int] = []
        self.release = threading.Event()


class Turn(ChatHandler):
    server: Model

    def choose(self, request: bytes) -> Choice:
        turn = sum(message["role"] == "assistant" for message in json.loads(request)["messages"])
        command = "seq 1000; echo hello > greeting.txt"
        if turn == TURNS:
            self.server.held.append(turn)
            self.server.release.wait()
            command = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
        return bash_call(turn, command)


def write_bench(bench: Path) -> None:
    task = bench / "tasks/greeting"
    (task / "tests").mkdir(parents=True)
    (bench / "bench.yml").write_text(BENCH)
    (task / "instruction.md").write_text("Write hello into greeting.txt.\n")
    (task / "tests/test.sh").write_text("grep -qsx hello greeting.txt || exit 1\n")


def tree_of(root: int) -> list[int]:
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            children[int(stat.read_text().rpartition(")")[2].split()[1])].append(int(stat.parent.name))
    tree = [root]
    for pid in tree:
        tree += children[pid]
    return tree


def megabytes_by_kind(root: int) -> dict[str, list[float]]:
    kinds = defaultdict(list)
    for pid in tree_of(root):
        # A process may end meanwhile. One that may not be read is an error, or the figure would be too low.
        with suppress(FileNotFoundError, ProcessLookupError):
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            kind = "pytest" if pid == root else "gateway" if b"pytest_lemans.gateway" in command else "sandboxes"
            kinds[kind].append(sum(int(line.split()[1]) for line in rollup if line.startswith("Pss:")) * 1024 / 1e6)
    return kinds


def measure(scratch: Path, trials: int) -> dict[str, list[float]]:
    write_bench(scratch / "bench")
    model = Model()
    threading.Thread(target=model.serve_forever, daemon=True).start()
    base = f"http://127.0.0.1:{model.server_port}/v1"
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    environment |= {"OPENAI_BASE_URL": base, "OPENAI_API_BASE": base, "OPENAI_API_KEY": "scripted-key-for-loopback"}
    environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-m", "pytest", "-q", "--lemans-bench=bench", "--lemans-no-proof"]
    command += [f"--lemans-attempts={trials}", f"--lemans-concurrency={trials}"]
    log = scratch / "log"
    deadline = time.monotonic() + PATIENCE_SECONDS
    with log.open("w") as output:
        run = subprocess.Popen(command, cwd=scratch, env=environment, stdout=output, stderr=output)
    try:
        while len(model.held) < trials:
            if run.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"only {len(model.held)} of {trials} trials reached their last call:\n{log.read_text()}")
            time.sleep(0.2)
        kinds = megabytes_by_kind(run.pid)
        model.release.set()
        if run.wait() != 0 or f"{trials} passed" not in log.read_text():
            sys.exit(f"the trials did not all pass:\n{log.read_text()}")
        return kinds
    finally:
        model.release.set()
        run.terminate()
        run.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=128, help="in flight at once (default: %(default)s)")
    trials = parser.parse_args().trials
    if trials < 2:
        parser.error("--trials must be 2 or more")
    totals = []
    for count in (1, trials):
        with tempfile.TemporaryDirectory() as scratch:
            kinds = {kind: sum(sizes) for kind, sizes in measure(Path(scratch), count).items()}
        totals.append(sum(kinds.values()))
        print(f"{count} in flight: " + ", ".join(f"{kind} {size:.0f} MB" for kind, size in kinds.items()))
    further = (totals[1] - totals[0]) / (trials - 1)
    print(f"each further trial takes {further:.1f} MB (target: at most {TARGET_MB})")
    sys.exit(further > TARGET_MB)


if __name__ == "__main__":
    main()
