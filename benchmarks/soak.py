"""Run a grid of miniswen trials under random faults, resume it until it is whole, and check what is stored.

pytest, its workers, the gateway and sandboxes are killed, the provider and the model fail, and the disk fills. That
disk is a small tmpfs in a mount namespace of the soak's own. The seed fixes the order of the faults, though not the
instant at which each lands. Needs Linux, bubblewrap and util-linux.
"""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import soak_checks as checks
from soak_bench import COST_PER_REPLY, MODELS_OWN, PROVIDER_FAULTS, REWARDS, TASKS, UNPRICED, Provider, write_bench
from soak_faults import SECOND_RESUME, STOPS, WORKER_KILLED, Faults, adopt_orphans, containers_of, descendants, kill

CELLS = len(TASKS) * len(REWARDS)
REPLIES_PER_TRIAL = 2
LONGEST_ROUND = 2500
"""In trials. Each round deals the whole deck of faults."""
EXIT_PATIENCE = 30
_KEPT = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "DOCKER_HOST")
_MOUNT = 'mount -t tmpfs -o "$1" soak "$2" && shift 2 && exec "$@"'


class Soak:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.folder: Path = options.inside
        self.runs, self.scratch = self.folder / "disk/runs", self.folder / "disk/tmp"
        self.provider = Provider(options.seed)
        rounds = math.ceil(options.trials / LONGEST_ROUND)
        self.faults = Faults(self.folder / "disk", self.provider, options.seed, rounds, on_docker=bool(options.image))
        self.waiting: tuple[subprocess.Popen[bytes], Path] | None = None
        """A second resume, which takes over when the first has ended."""
        self.landed: Counter[str] = Counter()
        self.crashes: list[str] = []
        self.sessions = 0
        self.deadline = time.monotonic() + options.minutes * 60
        # None of the user's keys or proxies: the provider is all that a run can reach.
        kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
        self.environment = kept | self.provider.environment | {"TMPDIR": str(self.scratch)}
        self.scratch.mkdir()
        write_bench(self.folder / "bench", options.image)
        (self.folder / "pytest.ini").write_text("[pytest]\n")

    def run_until_whole(self) -> None:
        """The last session meets no fault, since it is the one that tidies up and writes the summary."""
        while time.monotonic() < self.deadline:
            done = len({(each["task"], each["model"], each["index"]) for each in checks.scored(self.runs)})
            print(f"{done} of {self.options.trials} scored, {self.landed.total()} faults dealt", flush=True)
            struck = self.landed.total()
            self._session()
            if self.crashes:
                return
            if (
                struck == self.landed.total()
                and not self.waiting
                and len(checks.scored(self.runs)) >= self.options.trials
            ):
                return
        self.crashes.append(f"the grid was not whole after {self.options.minutes:g} minutes")

    def _launch(self, *, is_second: bool = False) -> tuple[subprocess.Popen[bytes], Path]:
        """In one process, or in two workers when one is soon to be killed."""
        self.sessions += 1
        workers = 2 if self.faults.is_coming(WORKER_KILLED, sessions=2 if is_second else 1) else 0
        command = [sys.executable, "-m", "pytest", "--lemans-bench=bench", "--lemans-resume", "--lemans-retries=1"]
        command += [f"--lemans-attempts={self.options.trials // CELLS}", f"--lemans-runs-dir={self.runs}"]
        command += [f"-n{workers}", f"--lemans-concurrency={self.options.at_once // max(workers, 1)}"]
        command += ["-q", "--tb=no", "-rN", "-pno:cacheprovider", f"--basetemp={self.folder}/pytest"]
        log = self.folder / f"session-{self.sessions}.log"
        with (self.folder / "bench/bench.yml").open("a") as bench:
            bench.write("# A comment changes nothing that is measured.\n")
        with log.open("wb") as output:
            return subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=output, stderr=output), log

    def _session(self) -> None:
        self.provider.closed_for = None
        (run, log), self.waiting = self.waiting or self._launch(), None
        gap = REPLIES_PER_TRIAL * self.options.trials * 0.8 / self.faults.total
        due, endings = self.provider.billed + gap, {0, 1}
        while run.poll() is None and time.monotonic() < self.deadline:
            time.sleep(0.05)
            if self.landed.total() < self.faults.total and self.provider.billed >= due and len(endings) == 2:
                due = self.provider.billed + gap
                if fault := self.faults.strike(run):
                    self.landed[fault] += 1
                    endings |= {STOPS[fault]} if fault in STOPS else set()
                    self.waiting = self.waiting or (self._launch(is_second=True) if fault == SECOND_RESUME else None)
        run.kill()
        if run.wait() not in endings or "INTERNALERROR" in log.read_text(errors="replace"):
            self.crashes.append(f"pytest ended with status {run.returncode}: see {log.name}")

    def verdicts(self) -> dict[str, list[str]]:
        running = _still_running() + [each.name for each in (containers_of(self.runs) if self.options.image else ())]
        cleanup = self._lemans("cleanup", "--backend=local")
        results, lines = checks.stored_results(self.runs), checks.ledger_lines(self.runs)
        stored, summary = checks.ledger_dollars(self.runs), {}
        with suppress(OSError, ValueError):
            summary = json.loads((self.runs / "summary.json").read_text())
        summed_up, shown_unknown = summary.get("known_cost_usd") or 0, summary.get("unknown_calls") or 0
        # A call that was in flight when its gateway went is stored, and shown, as one of unknown cost.
        cut_short = sum(bool(line.get("in_flight")) for line in lines)
        landed, billed = self.landed + self.provider.landed, self.provider.billed
        unpriced, kinds = sum(landed[kind] for kind in UNPRICED), (*self.faults.kinds, *PROVIDER_FAULTS)

        print(f"\n{self.sessions} sessions stored {len(results)} tries:")
        _print_counts(Counter(result["outcome"]["name"] for result in results))
        print("faults that landed:")
        _print_counts({kind: landed[kind] for kind in kinds})
        print(
            f"${billed * COST_PER_REPLY:.3f} was billed and ${stored:.3f} is stored. {cut_short} calls outlived their "
            f"gateway, and {unpriced} stated no cost; {shown_unknown} are shown as of unknown cost.\n"
        )
        attempts, served = self.options.trials // CELLS, self.provider.billed_calls + unpriced
        return {
            "every kind of fault landed": [kind for kind in kinds if not landed[kind]],
            "every session ended in order": self.crashes,
            "every cell has exactly its attempts": checks.miscounted_cells(self.runs, TASKS, REWARDS, attempts),
            "no fault changed a grade": checks.wrong_grades(self.runs, REWARDS),
            "no fault of the model's voided a trial": checks.voided_by_the_model(self.runs, MODELS_OWN),
            "no file is half-written": checks.damaged_files(self.runs),
            "nothing is left running": running,
            "no scratch is left after `lemans cleanup`": cleanup + checks.leftovers(self.scratch),
            "the ledgers hold the spend": checks.miscounted_spend(stored, billed, COST_PER_REPLY, cut_short),
            "the summary holds the spend": checks.miscounted_spend(summed_up, billed, COST_PER_REPLY, cut_short),
            "the summary owns up to what it does not know": checks.hidden_calls(shown_unknown, served, lines),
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
    # Started in a shell's background, this process and its runs would ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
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
    if (failed := any(verdicts.values())) and soak.runs.exists():
        shutil.copytree(soak.runs, soak.folder / "runs")
    return int(failed)


def _on_a_private_disk(options: argparse.Namespace) -> int:
    """Run this command again where a tmpfs is mounted that no other process sees."""
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    (folder / "disk").mkdir()
    size = f"size={128 + options.trials // 10}m,nr_inodes={20_000 + 16 * options.trials}"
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
    parser.add_argument("--trials", type=int, default=1000, help=f"a multiple of {CELLS}, up to 10000 (default: 1000)")
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument("--at-once", type=int, default=64, help="trials in flight (default: 64)")
    parser.add_argument("--image", help="run on Docker, in this image with bash and git")
    parser.add_argument("--minutes", type=float, default=90, help="fail if it takes longer (default: 90)")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trials % CELLS or not 0 < options.trials <= 10_000 or options.at_once < 2:
        parser.error(f"--trials must be a multiple of {CELLS} up to 10000, and --at-once at least 2")
    return _soak(options) if options.inside else _on_a_private_disk(options)


if __name__ == "__main__":
    sys.exit(main())
