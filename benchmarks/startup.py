"""Measure what the plugin adds to a pytest run that does not use it, and one oracle trial from command to exit."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE_BENCH = Path(__file__).resolve().parents[1] / "example_bench"


def time_pytest(directory: Path, *arguments: str) -> float:
    """Wall seconds of a run in which exactly one test passes."""
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode != 0 or "1 passed" not in done.stdout:
        sys.exit(f"{' '.join(command)} did not pass:\n{done.stdout}{done.stderr}")
    return seconds


def plugin_overhead(directory: Path, rounds: int) -> list[float]:
    """Differences within pairs of runs, which take turns to go first so that drift cancels."""
    (directory / "test_nothing.py").write_text("def test_nothing(): pass\n")
    variants = {"with": (), "without": ("-p", "no:lemans")}
    differences = []
    for round_number in range(rounds + 1):
        order = sorted(variants, reverse=round_number % 2 == 1)
        seconds = {name: time_pytest(directory, *variants[name]) for name in order}
        differences.append(seconds["with"] - seconds["without"])
    return differences[1:]


def oracle_trial(directory: Path, rounds: int, task: str) -> list[float]:
    arguments = (f"--lemans-bench={EXAMPLE_BENCH}", "--lemans-agent=oracle", f"--lemans-task={task}")
    return [time_pytest(directory, "-p", "no:cacheprovider", *arguments) for _ in range(rounds + 1)][1:]


def show(label: str, samples: list[float]) -> None:
    low, median, high = (1000 * seconds for seconds in statistics.quantiles(samples, method="inclusive"))
    print(f"{label}: median {median:.0f} ms, quartiles {low:.0f} to {high:.0f} ms, {len(samples)} rounds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="after one to warm up (default: %(default)s)")
    rounds = parser.parse_args().rounds
    if rounds < 2:
        parser.error("--rounds must be 2 or more")
    with tempfile.TemporaryDirectory() as scratch:
        show("plugin overhead", plugin_overhead(Path(scratch), rounds))
        for task, grader in (("busiest-clients", "a script"), ("fix-invoice-total", "pytest and `submission`")):
            show(f"one oracle trial, graded by {grader}", oracle_trial(Path(scratch), rounds, task))


if __name__ == "__main__":
    main()
