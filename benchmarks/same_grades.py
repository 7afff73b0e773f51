"""Run one seeded bench with tight time limits at 1 and at 128 in flight. Exits 1 if any grade differs.

Agents' commands and graders all keep a core busy, and may take twice as long as they do alone. Some answers are wrong,
and some too slow. A third run, on a backend that queues nothing, shows that the load can change these grades.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

from chat import ChatHandler, Choice, bash_call

SECONDS, SLACK = 0.3, 2
ANSWERS = {"right": 1, "wrong": 0, "slow": 0}
UNQUEUED = """
from pytest_lemans.sandboxes.local.backend import LocalBackend

class Unqueued(LocalBackend):
    def machine(self):
        return None

def pytest_lemans_backends():
    return {"unqueued": Unqueued}
"""


class Turn(ChatHandler):
    def choose(self, request: bytes) -> Choice:
        messages = json.loads(request)["messages"]
        turn = sum(message["role"] == "assistant" for message in messages)
        command = re.findall(r"Run `(.*?)`", str(messages))[0]
        return bash_call(turn, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" if turn else command)


def spin(rounds: int) -> str:
    return f"for ((i = 0; i < {rounds}; i++)); do :; done"


def rounds_a_second() -> float:
    began = time.perf_counter()
    subprocess.run(["bash", "-c", spin(1_000_000)], check=True)
    return 1_000_000 / (time.perf_counter() - began)


def write_bench(bench: Path, answers: list[str]) -> None:
    rounds = round(SECONDS * rounds_a_second())
    grader = f"{spin(rounds)}\nif [[ $(<answer) == slow ]]; then {spin(5 * rounds)}; fi\n[[ $(<answer) != wrong ]]\n"
    for number, answer in enumerate(answers):
        (task := bench / f"tasks/{number}").joinpath("tests").mkdir(parents=True)
        (task / "instruction.md").write_text(f"Run `{spin(rounds)}; echo {answer} > answer`.\n")
        (task / "tests/test.sh").write_text(f"[[ -e answer ]] || exit 1\n{grader}")
    agent = {"name": "miniswen", "model": "openai/m", "prices": {"openai/m": {"input": 1, "output": 1}}}
    limits = {"timeout": 10, "exec_timeout": SLACK * SECONDS}
    settings = {"environment": {"backend": "local"}, "agent": agent | limits, "verifier": {"timeout": SLACK * SECONDS}}
    (bench / "bench.yml").write_text(json.dumps(settings))
    (bench / "conftest.py").write_text(UNQUEUED)


def grades(folder: Path, port: int, at_once: int, backend: str) -> dict[int, float | None]:
    runs, base = folder / f"runs-{backend}-{at_once}", f"http://127.0.0.1:{port}/v1"
    environment = {"PATH": os.environ["PATH"], "OPENAI_BASE_URL": base, "OPENAI_API_KEY": "scripted-key-for-loopback"}
    command = [sys.executable, "-m", "pytest", "--lemans-bench=bench", f"--lemans-runs-dir={runs}", "--lemans-no-proof"]
    command += [f"--lemans-concurrency={at_once}", f"--lemans-backend={backend}"]
    ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if ran.returncode not in (0, 1):
        sys.exit(ran.stdout + ran.stderr)
    results = (json.loads(path.read_bytes()) for path in runs.glob("*/*/result.json"))
    return {int(result["task"]): result["reward"] for result in results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=128, help="all in flight at once (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    options = parser.parse_args()
    answers = random.Random(options.seed).choices(list(ANSWERS), (4, 1, 1), k=options.trials)
    differing = []
    with tempfile.TemporaryDirectory() as scratch, ThreadingHTTPServer(("127.0.0.1", 0), Turn) as model:
        model.socket.listen(1024)
        threading.Thread(target=model.serve_forever, daemon=True).start()
        write_bench(Path(scratch, "bench"), answers)
        for at_once, backend in ((1, "local"), (options.trials, "local"), (options.trials, "unqueued")):
            began, given = time.perf_counter(), grades(Path(scratch), model.server_port, at_once, backend)
            differing.append(sum(given.get(task) != ANSWERS[answer] for task, answer in enumerate(answers)))
            seconds = time.perf_counter() - began
            print(f"{at_once} in flight on {backend}: {differing[-1]} of {len(answers)} grades wrong, {seconds:.0f} s")
    sys.exit(bool(differing[0] or differing[1] or not differing[2]))


if __name__ == "__main__":
    main()
