"""Measure `lemans report` over a large store, and `lemans --help`, each from command to exit."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

LEMANS = Path(sys.executable).with_name("lemans")
MODELS, TASKS = 10, 400
REPORTS: tuple[Sequence[str], ...] = ([], ["-A"], ["--format", "csv"], ["--format", "json"], ["--format", "markdown"])


def stored_result(number: int, chance: random.Random) -> dict[str, Any]:
    task, model = f"task-{number // MODELS % TASKS}", f"provider/model-{number % MODELS}"
    clock = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=number)
    phases = []
    for name in ("environment_setup", "agent", "verifier"):
        started, clock = clock, clock + timedelta(seconds=chance.uniform(5, 900))
        phases.append({"name": name, "started_at": started.isoformat(), "finished_at": clock.isoformat()})
    result = {
        "format": 1,
        "trial": f"{task}__{number:07}",
        "task": task,
        "agent": "miniswen",
        "model": model,
        "index": number // (MODELS * TASKS) + 1,
        **dict.fromkeys(("profile_digest", "task_digest", "settings_digest"), "0123456789abcdef"),
        "revision": {"commit": "c" * 40, "dirty": False},
        "backend": "docker",
        "isolation": "fresh",
        "settings": {part: {f"key_{key}": key for key in range(8)} for part in ("agent", "environment", "verifier")},
        "tags": ["python", "web"],
        "metadata": {"category": "feature"},
        "phases": phases,
        "outcome": {"name": "agent_error", "scored": False, "detail": "the provider failed"},
        "usage": {
            "input_tokens": chance.randrange(10**7),
            "output_tokens": chance.randrange(10**5),
            "cached_tokens": 0,
            "steps": chance.randrange(200),
            "cost_usd": chance.uniform(0, 5),
            "cost_source": {"name": "litellm", "model": model, "priced_as": model, "registry": "litellm"},
        },
        "duration": round(chance.uniform(15, 2700), 1),
    }
    if chance.random() < 0.97:
        features = {name: chance.random() < 0.5 for name in ("search", "paging", "export")}
        result |= {"reward": float(chance.random() < 0.6), "credit": round(chance.random(), 2), "features": features}
        result["outcome"] = {"name": "completed", "scored": True}
    return result


def fill(runs: Path, trials: int) -> None:
    chance = random.Random(0)
    for number in range(trials):
        result = stored_result(number, chance)
        directory = runs / result["model"].rpartition("/")[2] / result["trial"]
        directory.mkdir(parents=True)
        (directory / "result.json").write_text(json.dumps(result, indent=2))


def measure(arguments: list[str], output: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes."""
    start = time.perf_counter()
    with output.open("wb") as file:
        process = subprocess.Popen([LEMANS, *arguments], stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"lemans {' '.join(arguments)} failed")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def show(label: str, arguments: list[str], output: Path, rounds: int) -> None:
    wall, cpu, megabytes = zip(*(measure(arguments, output) for _ in range(rounds)), strict=True)
    print(f"{label}: {statistics.median(wall):.2f} s, {statistics.median(cpu):.2f} s of CPU, {max(megabytes):.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20_000, help="(default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="times are their median (default: %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs, output = Path(scratch, "runs"), Path(scratch, "output")
        fill(runs, options.trials)
        measure(["report", str(runs), "-A", "agent"], output)
        if f" {options.trials} trials:" not in output.read_text():
            sys.exit(f"the report does not count {options.trials} trials:\n{output.read_text()}")
        for flags in REPORTS:
            show(" ".join(["lemans report", *flags]), ["report", str(runs), *flags], output, options.rounds)
        show("lemans --help", ["--help"], output, options.rounds)


if __name__ == "__main__":
    main()
