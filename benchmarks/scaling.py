"""Measure whether ten times the usual size costs at most about ten times as much, through the real commands.

Each row runs at size 1, at its usual size and at ten times that. Size 1 is the cost of starting, which is taken off the
other two before they are compared: left in, it would hide a term that grows with the square.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.server import HTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from chat import ChatHandler, Choice, bash_call

ABOUT_TEN = 13
# Seconds. A smaller difference between two runs is noise, and dividing by it would give any ratio.
RESOLUTION = 0.1
MODEL = "openai/scripted"
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--lemans-bench=bench"]
LEMANS = str(Path(sys.executable).with_name("lemans"))
OFFLINE = {"environment": {"network": {"mode": "none"}}}
LAST_MESSAGES = "messages.json"
# In a process of its own: a command's peak memory is never reported as less than that of the process that started it.
OUR_PART = """
import json, pathlib, sys, time, timeit
from pytest_lemans.gateway.apis.chat import checked
request = json.loads(pathlib.Path(sys.argv[1]).read_bytes())
send = lambda: checked(json.loads(json.dumps(request)))
call = timeit.Timer(send, "import gc; gc.enable()", time.process_time)
print(call.timeit(20) / 20)
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float
    """The peak of the largest process."""
    sent: int = 0
    """Bytes that the model received."""


class Command:
    def __init__(self, arguments: Sequence[str], folder: Path, variables: dict[str, str] | None = None) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        self._log = folder / "log"
        self._started = time.perf_counter()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                arguments, cwd=folder, env=environment | (variables or {}), stdout=log, stderr=log
            )

    @property
    def output(self) -> str:
        return self._log.read_text()

    def finish(self, *expected: str) -> Cost:
        _, status, usage = os.wait4(self.process.pid, 0)
        wall = time.perf_counter() - self._started
        self.process.returncode = os.waitstatus_to_exitcode(status)
        for text in expected:
            require(text in self.output, f"{text!r} is not in the output:\n{self.output[-3000:]}")
        return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        sys.exit(f"the work was not done: {otherwise}")


def write(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_bench(folder: Path, agent: dict[str, Any] | None = None, **settings: Any) -> None:
    environment = {"backend": "local", **OFFLINE["environment"]}
    document = {"environment": environment, "agent": {"name": "oracle", **OFFLINE, **(agent or {})}, **settings}
    write(folder, {"bench/bench.yml": json.dumps(document)})


def write_tasks(folder: Path, count: int, *, toml: bool = False) -> None:
    """Their solutions fail, so that `-x` ends a run at its first trials."""
    if (folder / "bench").exists():
        return
    write_bench(folder)
    for number in range(count):
        files = {"instruction.md": f"Task {number}.\n", "tests/test.sh": "exit 1\n", "solution/solve.sh": "true\n"}
        if toml:
            files["task.toml"] = f'version = "1.0"\n[metadata]\ntags = ["group-{number % 7}"]\n'
        else:
            files["instruction.md"] = f"---\ntags: [group-{number % 7}]\n---\nTask {number}.\n"
        write(folder / f"bench/tasks/task-{number:05}", files)


def collect(folder: Path, tasks: int, *, toml: bool = False) -> Cost:
    write_tasks(folder, tasks, toml=toml)
    command = Command([*PYTEST, "--collect-only", "-q"], folder)
    cost = command.finish()
    items = {line for line in command.output.splitlines() if "/instruction.md::" in line}
    require(len(items) == tasks, f"{len(items)} of {tasks} tasks were collected:\n{command.output[-3000:]}")
    return cost


def collect_toml(folder: Path, tasks: int) -> Cost:
    return collect(folder, tasks, toml=True)


def collect_in_workers(folder: Path, tasks: int) -> Cost:
    """`--collect-only` starts no workers, so this is a run up to its first results."""
    write_tasks(folder, tasks)
    return Command([*PYTEST, "-n2", "-x"], folder).finish(f"2 workers [{tasks} item", "BROKEN")


class Model(HTTPServer):
    """Asks for `turns` commands, the last of which submits. It parses only the last request, to stay out of the way."""

    def __init__(self, turns: int) -> None:
        super().__init__(("127.0.0.1", 0), Turn)
        self.turns = turns
        self.answered = self.received = 0
        self.last_messages: list[dict[str, Any]] = []


class Turn(ChatHandler):
    server: Model

    def choose(self, request: bytes) -> Choice:
        model = self.server
        model.received += len(request)
        model.answered += 1
        command = f"echo {model.answered} | tee -a turns.txt; seq 50"
        if model.answered >= model.turns:
            model.last_messages = json.loads(request)["messages"]
            command = f"echo {model.answered} >>turns.txt; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
        return bash_call(model.answered, command, f"This is turn {model.answered}.")


def converse(folder: Path, turns: int) -> Cost:
    prices = {MODEL: {"input": 1, "output": 1}}
    limits = {"step_limit": turns + 1, "cost_limit": 1000, "timeout": "2h"}
    write_bench(folder, {"name": "miniswen", "model": MODEL, "prices": prices, **limits})
    grader = f"seq {turns} | cmp - turns.txt || exit 1\n"
    write(folder / "bench/tasks/count", {"instruction.md": "Count.\n", "tests/test.sh": grader})
    with Model(turns) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        base = f"http://127.0.0.1:{model.server_port}/v1"
        variables = {"OPENAI_BASE_URL": base, "OPENAI_API_BASE": base, "OPENAI_API_KEY": "scripted-key-for-loopback"}
        variables |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        cost = Command(PYTEST, folder, variables).finish("1 passed")
        model.shutdown()
    require(len(model.last_messages) == 2 * turns, "the last request did not hold the whole conversation")
    write(folder, {LAST_MESSAGES: json.dumps({"messages": model.last_messages}, separators=(",", ":"))})
    return cost._replace(sent=model.received)


def long_trial(folder: Path, turns: int) -> Path:
    if not (folder / "runs").exists():
        converse(folder, turns)
    return min(folder.glob("runs/*/*/trajectory.json")).parent


def audit(folder: Path, turns: int) -> Cost:
    trial = long_trial(folder, turns)
    return Command([LEMANS, "audit", str(trial)], folder).finish("1 without findings, 0 not fully audited")


def view(folder: Path, turns: int) -> Cost:
    """From starting the server until it has sent the trial's page."""
    trial = long_trial(folder, turns)
    command = Command([LEMANS, "view", "--port", "0"], folder)
    try:
        while not (urls := [word for word in command.output.split() if word.startswith("http://")]):
            require(command.process.poll() is None, f"the viewer did not start:\n{command.output}")
            time.sleep(0.01)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{urls[0].rstrip('/')}/trials/{trial.name}.html") as response:
            page = response.read().decode()
    finally:
        command.process.terminate()
    require(page.count("This is turn ") >= turns, "the page lacks some turns")
    return command.finish()


def workdir(folder: Path, files: int, isolation: str) -> Cost:
    """Setup makes the files, a hundred to a folder, and the agent changes one in a hundred."""
    make = "((n % 100)) || mkdir d$((n / 100)); echo $n >d$((n / 100))/f$((n % 100))"
    fill = f"for ((n = 0; n < {files}; n++)); do {make}; done"
    write_bench(folder, setup=[fill], verifier={"isolation": isolation, **OFFLINE})
    changed = -(-files // 100)
    counts = f"$(find . -type f -name 'f*' | wc -l) = {files} && $(cat d*/f0 | grep -c changed) = {changed}"
    task = {
        "instruction.md": "Change the first file of each folder.\n",
        "solution/solve.sh": 'for file in d*/f0; do echo changed >>"$file"; done\n',
        "tests/test.sh": f"[[ {counts} ]] || exit 1\n",
    }
    write(folder / "bench/tasks/change", task)
    cost = Command(PYTEST, folder).finish("1 passed")
    patches = [patch.read_text().count("+changed") for patch in folder.glob("runs/*/*/agent.patch")]
    require(set(patches) == {changed}, f"agent.patch holds {patches} changes, not {changed}")
    return cost


@dataclass(frozen=True)
class Row:
    usual: int
    unit: str
    folder: str
    """Rows with the same folder share their input."""
    run: Callable[[Path, int], Cost]


ROWS = {
    "collect": Row(500, "tasks", "tasks", collect),
    "collect-workers": Row(500, "tasks", "tasks", collect_in_workers),
    "collect-toml": Row(500, "tasks", "toml", collect_toml),
    "trajectory": Row(200, "turns", "trajectory", converse),
    "audit": Row(200, "turns", "trajectory", audit),
    "viewer": Row(200, "turns", "trajectory", view),
    "workdir-shared": Row(5000, "files", "shared", lambda folder, files: workdir(folder, files, "shared")),
    "workdir-fresh": Row(5000, "files", "fresh", lambda folder, files: workdir(folder, files, "fresh")),
}


def growth(start: float, usual: float, large: float) -> float:
    return (large - start) / max(usual - start, RESOLUTION)


def measure(name: str, scratch: Path, rounds: int, share: float) -> bool:
    row = ROWS[name]
    costs = []
    smaller = max(2, round(row.usual * share))
    for size, times in ((1, rounds), (smaller, rounds), (10 * smaller, 1)):
        folder = scratch / f"{row.folder}-{size}"
        folder.mkdir(exist_ok=True)
        cost = Cost._make(map(min, zip(*(row.run(folder, size) for _ in range(times)), strict=True)))
        sent = f", {cost.sent / 1e6:,.0f} MB sent" if cost.sent else ""
        figures = f"{cost.wall:6.2f} s, {cost.cpu:6.2f} s of CPU, {cost.megabytes:4.0f} MB{sent}"
        print(f"{name:<16}{size:>7,} {row.unit}: {figures}", flush=True)
        costs.append(cost)
    start, usual, large = costs
    wall, cpu = growth(start.wall, usual.wall, large.wall), growth(start.cpu, usual.cpu, large.cpu)
    holds = max(wall, cpu) <= ABOUT_TEN
    verdict = "holds" if holds else "GROWS FASTER" if cpu > ABOUT_TEN else "WAITS LONGER (is the machine busy?)"
    print(f"  {large.wall / usual.wall:.1f} x in all; without the start {wall:.1f} x, CPU {cpu:.1f} x: {verdict}")
    if large.sent:
        explain_bytes(start, usual, large, folder / LAST_MESSAGES)
    return holds


def explain_bytes(start: Cost, usual: Cost, large: Cost, messages: Path) -> None:
    """CPU time is a x turns + b x bytes, and two sizes give b."""
    per_byte = (large.cpu - start.cpu - 10 * (usual.cpu - start.cpu)) / (large.sent - 10 * usual.sent)
    ours = float(subprocess.check_output([sys.executable, "-c", OUR_PART, messages])) / messages.stat().st_size
    print(f"  Each request holds the whole conversation, so the model gets {large.sent / usual.sent:.0f} x the bytes.")
    print(
        f"  They take {per_byte * large.sent:.1f} s of the CPU time, {per_byte * 1e9:.0f} ms a MB. Writing and checking"
        f" the request takes {ours * 1e9:.0f} ms a MB; the rest is passing it on to the model."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=2, help="the two smaller sizes take their best (default: 2)")
    parser.add_argument("--share", type=float, default=1, help="of each size, for a quick look (default: 1)")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    with tempfile.TemporaryDirectory() as scratch:
        faster = [
            name for name in options.rows or ROWS if not measure(name, Path(scratch), options.rounds, options.share)
        ]
    print(f"Above {ABOUT_TEN} x: {', '.join(faster) or 'none'}")
    return 1 if faster else 0


if __name__ == "__main__":
    sys.exit(main())
