"""Time pytest-lemans beside Inspect AI, taking turns on the same scripted model. Exits 1 if a target is missed."""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from comparison.inspect_ai_side import VERSION, Inspect
from comparison.lemans import Lemans
from comparison.model import serving
from comparison.work import Work, output_of

from pytest_lemans.reports.layout import text_table

Side = Inspect | Lemans
TEST_IMAGES = Path(__file__).resolve().parents[1] / "bin/test-images"


@dataclass(frozen=True)
class Row:
    title: str
    work: Work
    target: float
    on_docker: bool = False
    per_turn: bool = False


ONE = Row("One trial with no model", Work(trials=1, commands=1, oracle=True), 0.25)
HUNDRED = Row("100 trials of 5 commands, 2 at a time", Work(trials=100, commands=5, at_once=2), 1.1)
ROWS = {
    "one": ONE,
    "hundred": HUNDRED,
    "turn": Row("Each further turn", Work(trials=1, commands=201), 1, per_turn=True),
    "wide": Row("32 at once, 11 calls of 1 s", Work(trials=32, commands=10, at_once=32, call_seconds=1), 1.75),
    "docker-one": replace(ONE, on_docker=True),
    "docker-hundred": replace(HUNDRED, on_docker=True),
}


def in_containers(row: Row, image: str, most_trials: int) -> Row:
    trials = min(row.work.trials, most_trials)
    title = f"Docker: {row.title.replace(str(row.work.trials), str(trials), 1)}"
    return replace(row, title=title, work=replace(row.work, image=image, trials=trials))


def measure(side: Side, row: Row) -> float:
    """Seconds, of a run that is shown to have done all of the work."""
    work = row.work
    with tempfile.TemporaryDirectory(prefix="compare-") as scratch, serving(work) as model:
        seconds = side.run(work, model, Path(scratch))
        solved, calls = side.solved(Path(scratch)), len(model.arrivals)
    done = f"{solved} solved, {calls} model calls, {model.most_at_once} conversations at once"
    if solved != work.trials or calls != side.calls(work) or model.most_at_once > work.at_once:
        sys.exit(f"{side.name} did other work than {work}: {done}")
    print(f"{row.title}: {side.name} {seconds.wall:.2f} s, CPU {seconds.cpu:.2f} s; {done}", file=sys.stderr)
    # From the second call on, since the first turn still loads code.
    return (model.arrivals[-1] - model.arrivals[1]) / (calls - 2) if row.per_turn else seconds.wall


def medians(sides: list[Side], row: Row, rounds: int) -> list[float]:
    """A different side goes first in each round, so that drift cancels."""
    samples: dict[str, list[float]] = {side.name: [] for side in sides}
    for number in range(rounds):
        first = number % len(sides)
        for side in sides[first:] + sides[:first]:
            samples[side.name].append(measure(side, row))
    return [statistics.median(seconds) for seconds in samples.values()]


def shown(seconds: float, row: Row) -> str:
    return f"{1000 * seconds:.1f} ms" if row.per_turn else f"{seconds:.2f} s"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="(default: all)")
    parser.add_argument("--rounds", type=int, default=1, help="to take the median of (default: %(default)s)")
    parser.add_argument(
        "--isolation",
        nargs="+",
        choices=("sealed", "fresh", "shared"),
        default=["sealed"],
        help="of our grading; the first is held to the targets (default: sealed)",
    )
    parser.add_argument(
        "--docker-trials",
        type=int,
        default=HUNDRED.work.trials,
        help="of docker-hundred, the slowest row; with fewer, start-up weighs more (default: %(default)s)",
    )
    parser.add_argument("--image", help="for the Docker rows, with bash and git (default: bin/test-images plain)")
    options = parser.parse_args()
    if min(options.rounds, options.docker_trials) < 1:
        parser.error("--rounds and --docker-trials must be 1 or more")
    return options


def main() -> None:
    options = parse_options()
    rows = [ROWS[name] for name in options.rows]
    judged, *others = map(Lemans, dict.fromkeys(options.isolation))
    inspect = Inspect.install()
    obstacle = None
    if any(row.on_docker for row in rows) and (obstacle := inspect.docker_obstacle()):
        rows = [row for row in rows if not row.on_docker]
    if any(row.on_docker for row in rows):
        image = options.image or output_of([str(TEST_IMAGES), "plain"]).split()[-1]
        rows = [in_containers(row, image, options.docker_trials) if row.on_docker else row for row in rows]
    medians([inspect, judged], Row("Warming up", Work(trials=1, commands=1), 0), 1)

    table, missed = [], False
    for row in rows:
        theirs, ours, *rest = medians([inspect, judged, *others], row, options.rounds)
        met = ours <= row.target * theirs
        missed |= not met
        verdict = [f"{ours / theirs:.2f}", f"≤ {row.target}", "met" if met else "MISSED"]
        beside = [f"{shown(seconds, row)} ({seconds / theirs:.2f})" for seconds in rest]
        table.append([row.title, shown(theirs, row), shown(ours, row), *verdict, *beside])
    headers = ["Work", f"Inspect {VERSION}", f"Ours, {judged.name}", "Ratio", "Target", "Verdict"]
    print(text_table([headers + [f"Ours, {side.name}" for side in others], *table]))
    if obstacle:
        sys.exit(f"The Docker rows were not measured. Inspect, which needs `docker compose` too, says: {obstacle}")
    sys.exit(missed)


if __name__ == "__main__":
    main()
