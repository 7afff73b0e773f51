"""Run a grid of miniswen trials under random faults, resume it until it is whole, and check what is stored.

Workers, the gateway, sandboxes and the controller are killed, the provider fails, and the disk fills. That disk is a
small tmpfs in a mount namespace of the soak's own. The seed fixes the order of the faults, though not the instant at
which each lands. Needs Linux, bubblewrap and util-linux.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import soak_checks as checks
from soak_bench import COST_PER_REPLY, PROVIDER_FAULTS, REWARDS, TASKS, Provider, write_bench
from soak_faults import DECK, GATEWAY_KILLED, Faults, adopt_orphans, descendants, kill

CELLS = len(TASKS) * len(REWARDS)
REPLIES_PER_TRIAL = 2
LONGEST_ROUND = 200
"""In trials. Each round deals the whole deck of faults."""
EXIT_PATIENCE = 30
_MOUNT = 'mount -t tmpfs -o "$1" soak "$2" && shift 2 && exec "$@"'


class Soak:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.folder: Path = options.inside
        self.runs, self.scratch = self.folder / "disk/runs", self.folder / "disk/tmp"
        self.faults = Faults(self.folder / "disk", options.seed)
        self.provider = Provider(options.seed)
        self.landed: Counter[str] = Counter()
        self.crashes: list[str] = []
        self.sessions = 0
        self.deadline = time.monotonic() + options.minutes * 60
        # None of the user's keys or proxies: the provider is all that a run can reach.
        kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ}
        self.environment = kept | self.provider.environment | {"TMPDIR": str(self.scratch)}
        self.scratch.mkdir()
        write_bench(self.folder / "bench")
        (self.folder / "pytest.ini").write_text("[pytest]\n")

    def run_until_whole(self) -> None:
        """The last session meets no fault, since it is the one that tidies up and writes the summary."""
        while time.monotonic() < self.deadline:
            done = len({(each["task"], each["model"], each["index"]) for each in checks.scored(self.runs)})
            print(f"{done} of {self.options.trials} scored, {self.landed.total()} faults dealt", flush=True)
            struck = self.landed.total()
            self._session()
            if struck == self.landed.total() and len(checks.scored(self.runs)) >= self.options.trials:
                return
        self.crashes.append(f"the grid was not whole after {self.options.minutes:g} minutes")

    def _session(self) -> None:
        self.sessions += 1
        command = [sys.executable, "-m", "pytest", "--lemans-bench=bench", "--lemans-resume", "--lemans-retries=1"]
        command += [f"--lemans-attempts={self.options.trials // CELLS}", f"--lemans-runs-dir={self.runs}"]
        command += [f"-n{self.options.workers}", "-q", "-pno:cacheprovider", f"--basetemp={self.folder}/pytest"]
        log = self.folder / f"session-{self.sessions}.log"
        with log.open("wb") as output:
            run = subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=output, stderr=output)
        gap = REPLIES_PER_TRIAL * min(self.options.trials * 0.5, LONGEST_ROUND) / sum(DECK.values())
        most = sum(DECK.values()) * math.ceil(self.options.trials / LONGEST_ROUND)
        due = self.provider.billed + gap
        while run.poll() is None and time.monotonic() < self.deadline:
            time.sleep(0.05)
            if self.landed.total() < most and self.provider.billed >= due:
                due = self.provider.billed + gap
                if fault := self.faults.strike(run):
                    self.landed[fault] += 1
        run.kill()
        if run.wait() not in (0, 1, -9) or "INTERNALERROR" in log.read_text(errors="replace"):
            self.crashes.append(f"pytest ended with status {run.returncode}: see {log.name}")

    def verdicts(self) -> dict[str, list[str]]:
        running = _still_running()
        cleanup = self._lemans("cleanup", "--backend=local")
        results = checks.stored_results(self.runs)
        stored = checks.ledger_dollars(self.runs)
        summed_up = 0.0
        with suppress(OSError, ValueError):
            summed_up = json.loads((self.runs / "summary.json").read_text())["known_cost_usd"] or 0
        # A trial has one call in flight at most, and only the gateway's death can lose it.
        may_be_lost = self.options.workers * self.landed[GATEWAY_KILLED]
        landed, billed = self.landed + self.provider.landed, self.provider.billed

        print(f"\n{self.sessions} sessions stored {len(results)} tries:")
        _print_counts(Counter(result["outcome"]["name"] for result in results))
        print("faults that landed:")
        _print_counts({kind: landed[kind] for kind in (*DECK, *PROVIDER_FAULTS)})
        print(
            f"{billed} whole replies were billed and {round(stored / COST_PER_REPLY)} are stored; {may_be_lost} may be "
            "lost, one a worker for each death of the gateway.\nA dropped or cut-off reply states no cost.\n"
        )
        attempts = self.options.trials // CELLS
        return {
            "every kind of fault landed": [kind for kind in (*DECK, *PROVIDER_FAULTS) if not landed[kind]],
            "every session ended in order": self.crashes,
            "every cell has exactly its attempts": checks.miscounted_cells(self.runs, TASKS, REWARDS, attempts),
            "no fault changed a grade": checks.wrong_grades(self.runs, REWARDS),
            "no file is half-written": checks.damaged_files(self.runs),
            "nothing is left running": running,
            "no scratch is left after `lemans cleanup`": cleanup + checks.leftovers(self.scratch),
            "the ledgers hold the spend": checks.miscounted_spend(stored, billed, COST_PER_REPLY, may_be_lost),
            "the summary holds the spend": checks.miscounted_spend(summed_up, billed, COST_PER_REPLY, may_be_lost),
        }

    def _lemans(self, *arguments: str) -> list[str]:
        """Returns its complaint, if it fails."""
        command = [str(Path(sys.executable).with_name("lemans")), *arguments]
        ran = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        return [ran.stderr] if ran.returncode else []


def _still_running() -> list[str]:
    deadline = time.monotonic() + EXIT_PATIENCE
    while (running := descendants(os.getpid())) and time.monotonic() < deadline:
        time.sleep(0.2)
    return [f"{process.pid} {process.command[:100]}" for process in running]


def _print_counts(counts: dict[str, int]) -> None:
    for name, count in counts.items():
        print(f"{count:7} {name}")


def _soak(options: argparse.Namespace) -> int:
    adopt_orphans()
    started = time.monotonic()
    soak = Soak(options)
    try:
        soak.run_until_whole()
        verdicts = soak.verdicts()
    finally:
        for process in descendants(os.getpid()):
            kill(process.pid)
    for claim, problems in verdicts.items():
        print(f"FAILED  {claim} ({len(problems)})" if problems else f"ok      {claim}")
        for problem in problems[:10]:
            print(f"          {problem}")
    print(f"{options.trials} trials, seed {options.seed}, {time.monotonic() - started:.0f} s")
    if failed := any(verdicts.values()):
        shutil.copytree(soak.runs, soak.folder / "runs")
    return int(failed)


def _on_a_private_disk(options: argparse.Namespace) -> int:
    """Run this command again where a tmpfs is mounted that no other process sees."""
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    (folder / "disk").mkdir()
    size = f"size={32 + options.trials // 10}m,nr_inodes={2000 + 16 * options.trials}"
    unshare, again = ["unshare", "--mount"], [sys.executable, __file__, *sys.argv[1:], f"--inside={folder}"]
    if os.geteuid():
        unshare += ["--map-current-user", "--keep-caps"]
        # bubblewrap refuses a user who holds capabilities.
        again = ["setpriv", "--ambient-caps=-all", "--inh-caps=-all", *again]
    status = subprocess.call([*unshare, "sh", "-c", _MOUNT, "sh", size, str(folder / "disk"), *again])
    if status:
        print(f"the logs and the runs are kept in {folder}")
    else:
        shutil.rmtree(folder)
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help=f"a multiple of {CELLS}, up to 2000 (default: 1000)")
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument("--workers", type=int, default=4, help="default: 4")
    parser.add_argument("--minutes", type=float, default=20, help="fail if it takes longer (default: 20)")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trials % CELLS or not 0 < options.trials <= 2000 or options.workers < 1:
        parser.error(f"--trials must be a multiple of {CELLS} up to 2000, and --workers at least 1")
    return _soak(options) if options.inside else _on_a_private_disk(options)


if __name__ == "__main__":
    sys.exit(main())
