"""Time pytest-lemans beside Inspect AI and Harbor, taking turns on the same work. Exits 1 if a target is missed."""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from comparison.harbor_side import Harbor
from comparison.inspect_ai_side import Inspect
from comparison.lemans import Lemans
from comparison.model import serving
from comparison.work import Seconds, Work, output_of

from pytest_lemans.reports.layout import text_table

Side = Harbor | Inspect | Lemans
TEST_IMAGES = Path(__file__).resolve().parents[1] / "bin/test-images"


@dataclass(frozen=True)
class Row:
    title: str
    work: Work
    target: float | None
    cpu_target: float | None = None
    peer: Literal["Inspect", "Harbor", "no proof"] = "Inspect"
    per_turn: bool = False


ONE = Work(trials=1, commands=1, oracle=True)
WIDE = Work(trials=32, commands=10, at_once=32, call_seconds=1)
ROWS = {
    "one": Row("One trial with no model", ONE, 0.25),
    "hundred": Row("100 trials of 5 commands, 2 at a time", Work(trials=100, commands=5, at_once=2), 0.7, 1),
    "turn": Row("Each further turn", Work(trials=1, commands=201), 0.35, per_turn=True),
    "wide": Row("32 at once, 11 calls of 1 s", WIDE, 0.8),
    "wider": Row("128 at once, 11 calls of 1 s", replace(WIDE, trials=128, at_once=128), 0.8),
    "docker-one": Row("Docker: one trial", ONE, 0.5, peer="Harbor"),
    "docker-twenty": Row("Docker: 20 trials, 4 at a time", replace(ONE, trials=20, at_once=4), 0.5, peer="Harbor"),
    "proof": Row("One trial with a model, after its proof", Work(trials=1, commands=1), None, peer="no proof"),
}


def measure(side: Side, row: Row) -> Seconds:
    """Of a run that is shown to have done all of the work."""
    work = row.work
    with tempfile.TemporaryDirectory(prefix="compare-") as scratch, serving(work) as model:
        seconds = side.run(work, model, Path(scratch))
        solved, calls = side.solved(Path(scratch)), len(model.arrivals)
    done = f"{solved} solved, {calls} model calls, {model.most_at_once} conversations at once"
    if solved != work.trials or calls != side.calls(work) or model.most_at_once > work.at_once:
        sys.exit(f"{side.name} did other work than {work}: {done}")
    print(f"{row.title}: {side.name} {seconds.wall:.2f} s, CPU {seconds.cpu:.2f} s; {done}", file=sys.stderr)
    # From the second call on, since the first turn still loads code.
    return replace(seconds, wall=(model.arrivals[-1] - model.arrivals[1]) / (calls - 2)) if row.per_turn else seconds


def medians(sides: list[Side], row: Row, rounds: int) -> list[Seconds]:
    """A different side goes first in each round, so that drift cancels."""
    samples: dict[Side, list[Seconds]] = {side: [] for side in sides}
    for number in range(rounds):
        first = number % len(sides)
        for side in sides[first:] + sides[:first]:
            samples[side].append(measure(side, row))
    return [
        Seconds(statistics.median(run.wall for run in runs), statistics.median(run.cpu for run in runs))
        for runs in samples.values()
    ]


def adjusted(row: Row, options: argparse.Namespace) -> Row:
    if row.peer == "Harbor":
        image = options.image or output_of([str(TEST_IMAGES), "full"]).split()[-1]
        row = replace(row, work=replace(row.work, image=image))
    if (most := options.most_trials) and most < row.work.trials:
        fewer = replace(row.work, trials=most)
        row = replace(row, title=f"{row.title}, cut to {most}", work=fewer, target=None, cpu_target=None)
    return row


def sides_of(row: Row, options: argparse.Namespace) -> list[Side]:
    """The peer, the side that is held to the target, and those that are shown beside them."""
    ours = [Lemans(isolation) for isolation in dict.fromkeys(options.isolation)]
    if row.peer == "no proof":
        return [ours[0], replace(ours[0], proves=True)]
    if row.peer == "Inspect":
        return [Inspect.install(), *ours]
    harbor = Harbor.install()
    return [harbor, *ours, *([replace(harbor, waits=True)] if options.harbor_as_it_comes else [])]


def line(row: Row, sides: list[Side], seconds: list[float], target: float | None) -> list[str]:
    def shown(figure: float) -> str:
        return f"{1000 * figure:.1f} ms" if row.per_turn else f"{figure:.2f} s"

    theirs, ours, *rest = seconds
    verdict = [f"≤ {target}", "met" if ours <= target * theirs else "MISSED"] if target else ["", ""]
    beside = "; ".join(f"{side.name}: {shown(figure)}" for side, figure in zip(sides[2:], rest, strict=True))
    return [row.title, sides[0].name, shown(theirs), shown(ours), f"{ours / theirs:.2f}", *verdict, beside]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="(default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="to take the median of (default: %(default)s)")
    parser.add_argument(
        "--isolation",
        nargs="+",
        choices=("sealed", "fresh", "shared"),
        default=["sealed"],
        help="of our grading; the first is held to the targets (default: sealed)",
    )
    parser.add_argument("--most-trials", type=int, help="of any row, for a quick try; no target then applies")
    parser.add_argument(
        "--harbor-as-it-comes", action="store_true", help="also time Harbor with its wait of 10 s after each trial"
    )
    parser.add_argument("--image", help="for Docker, with bash, git and python3 (default: bin/test-images full)")
    options = parser.parse_args()
    if options.rounds < 1 or (options.most_trials is not None and options.most_trials < 1):
        parser.error("--rounds and --most-trials must be 1 or more")
    return options


def main() -> None:
    options = parse_options()
    table, warm = [], set[tuple[Side, str | None]]()
    for name in options.rows:
        row = adjusted(ROWS[name], options)
        sides, image = sides_of(row, options), row.work.image
        for side in sides:
            if (side, image) not in warm:
                measure(side, Row("Warming up", replace(ONE, image=image, oracle=bool(image)), None))
                warm.add((side, image))
        seconds = medians(sides, row, options.rounds)
        table.append(line(row, sides, [each.wall for each in seconds], row.target))
        if row.cpu_target:
            of_cpu = replace(row, title="The same, in CPU time")
            table.append(line(of_cpu, sides, [each.cpu for each in seconds], row.cpu_target))
    print(text_table([["Work", "Peer", "Theirs", "Ours", "Ratio", "Target", "Verdict", "Beside"], *table]))
    print(f"Our grading is {options.isolation[0]}. The proof is left out, except in its own row.")
    sys.exit(any("MISSED" in cells for cells in table))


if __name__ == "__main__":
    main()
