"""An experiment while it runs: which pairs count, when it stops, and what it says."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pytest_lemans.reports.layout import duration, fixed, token_count
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.statistics.sequential import Ratio, Score, Verdict, expected, per_solved, smallest_change
from pytest_lemans.reports.summary import Entrant, Forecast
from pytest_lemans.session.plan import Cell, Design, Plan
from pytest_lemans.text import counted, listed, one_line

EXIT_CODES: dict[Verdict, int] = {"better": 0, "no_different": 0, "worse": 1, "undecided": 3}
_MOST_POINTS = 200
_MOST_FLIPS = 10
_USUAL_DISAGREEMENT = 0.3
_FEWEST_TO_GO_BY = 20


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    lines: list[str]
    figures: dict[str, Any]
    """For summary.json."""
    sides: dict[Entrant, str]


class Experiment:
    """A pair counts only once all that were drawn before it do, so quick trials and invalid ones tilt nothing."""

    def __init__(self, plan: Plan, design: Design, selected: Collection[Cell]) -> None:
        self._plan = plan
        self._design = design
        cells = {cell.number: cell for cell in selected}
        self._pairs = [(cells[n], cells[n + 1]) for n in sorted(cells) if n % 2 == 0 and n + 1 in cells]
        self._positions = {cell.nodeid: position for position, pair in enumerate(self._pairs) for cell in pair}
        self._tries: dict[str, list[Row]] = {}
        self._scores = [Score()]
        """After each pair that counts."""
        self.verdict: Verdict = "no_different" if design.is_same else "undecided"
        self._reach = len(self._pairs)
        """No pair from this one on can ever count."""
        self._obstacle: str | None = None
        self._any_solved = False
        self._finished = Score()
        """Of all whole pairs, also those that do not count yet."""
        self.leave_out(cell for cell in selected if cell.task.unsupported)
        if not design.is_same and len(self._pairs) != len(plan.cells) // 2:
            self.give_up(None, "pytest's selection leaves out some of its trials; choose tasks with --lemans-task")

    def needs(self, nodeid: str) -> bool:
        return self.verdict == "undecided" and self._positions.get(nodeid, math.inf) < self._reach

    @property
    def may_be_over(self) -> bool:
        """Whether the trials in flight are likely to bring the verdict, so that further ones would be paid in vain."""
        return self._finished.verdict(self._plan.options.margin) != "undecided"

    def record(self, nodeid: str, tries: list[Row]) -> None:
        """The last of the tries is scored. The others cost money too."""
        is_new, self._tries[nodeid] = nodeid not in self._tries, tries
        if is_new and nodeid in self._positions and (solved := self._solved(self._positions[nodeid])):
            self._finished = self._finished.after(solved[1] - solved[0])
        while self.verdict == "undecided" and self.pairs < self._reach and (solved := self._solved(self.pairs)):
            self._scores.append(self._scores[-1].after(solved[1] - solved[0]))
            self.verdict = self._scores[-1].verdict(self._plan.options.margin)
            self._any_solved |= any(solved)
            if self.verdict == "no_different" and not self._any_solved:
                self.verdict, self._reach = "undecided", self.pairs
                self._obstacle = "neither side solves anything, so not even a collapse could show"

    def _solved(self, position: int) -> tuple[bool, bool] | None:
        """By A and by B. None until both have a score."""
        a, b = (self._tries.get(cell.nodeid) for cell in self._pairs[position])
        return (a[-1].solved, b[-1].solved) if a and b else None

    def give_up(self, nodeid: str | None, reason: str) -> None:
        """This trial will have no score, or with None, the whole experiment lacks something."""
        position = self._positions.get(nodeid, self._reach) if nodeid else 0
        if position < self._reach or (not nodeid and not self._obstacle):
            self._reach, self._obstacle = position, reason

    def leave_out(self, cells: Iterable[Cell]) -> None:
        """A verdict without their tasks would be about another bench."""
        if tasks := {cell.task.name for cell in cells}:
            self.give_up(
                None, f"these tasks cannot run: {listed(tasks)}; mend them, or choose others with --lemans-task"
            )

    @property
    def pairs(self) -> int:
        """Those that count."""
        return len(self._scores) - 1

    # What it says

    def finding(self, stopped_by: str | None) -> Finding:
        design, score, margin = self._design, self._scores[-1], self._plan.options.margin
        pairs = [(self._tries[a.nodeid], self._tries[b.nodeid]) for a, b in self._pairs[: self.pairs]]
        solved = [sum(pair[side][-1].solved for pair in pairs) for side in (0, 1)]
        low, high = (0.0, 0.0) if design.is_same else score.interval()
        a, b = one_line(design.a), one_line(design.b)
        headline = {
            "better": f"BETTER: {b} solves more than {a}",
            "worse": f"WORSE: {b} solves less than {a}",
            "no_different": f"NO DIFFERENT: {b} is within {100 * margin:g} points of {a}",
            "undecided": f"UNDECIDED: {b} against {a}",
        }[self.verdict]
        lines = [
            f"NO DIFFERENT: the agent's settings and files are as at {a}, so nothing ran"
            if design.is_same
            else headline
        ]
        if pairs:
            tasks = counted(len({pair[0][-1].task for pair in pairs}), "task")
            lines.append(
                f"{_points(score.change)} points (95% interval {_points(low)} to {_points(high)}): "
                f"{solved[1]} solved against {solved[0]}, in {counted(len(pairs), 'pair')} on {tasks}"
            )
        ratios = _ratios(pairs)
        lines += [_ratio_line(name, ratio) for name, ratio in ratios.items() if ratio]
        if not ratios["cost_usd"] and any(row.unknown_calls for pair in pairs for tries in pair for row in tries):
            lines.append("cost for a solved task: not known, as some calls have no price")
        flipped = _flipped(pairs)
        lines += [
            f"  {one_line(each['task'])}: {each['solved_b']} against {each['solved_a']} of {each['pairs']}"
            for each in flipped[:_MOST_FLIPS]
        ]
        lines += [f"  and {len(flipped) - _MOST_FLIPS} more"] * (len(flipped) > _MOST_FLIPS)
        if flipped:
            lines.insert(-min(len(flipped), _MOST_FLIPS + 1), "tasks that flipped:")
        if pairs and (late := len(self._tries) - 2 * len(pairs)):
            lines.append(f"not in the verdict: {counted(late, 'trial')} of later pairs")
        if self.verdict == "undecided":
            limit = f"--lemans-max-trials {self._plan.options.max_trials} is used up"
            why = stopped_by or self._obstacle or (limit if len(pairs) == len(self._pairs) else "the run was cut short")
            lines += [f"it stopped, since {why}", *self._price_of_deciding(pairs)]
        step = -(-len(pairs) // (_MOST_POINTS - 1)) or 1
        shown = [(n, each) for n, each in enumerate(self._scores) if n and (n % step == 0 or n == len(pairs))]
        first = zip(self._pairs[0], (a, b), strict=True) if self._pairs else ()
        sides = {Entrant(*cell.place[1:]): name for cell, name in first}
        figures = {
            "verdict": self.verdict,
            "margin": margin,
            "pairs": len(pairs),
            "change": score.change if pairs else None,
            "low": round(low, 4),
            "high": round(high, 4),
            "a": {"name": design.a, "solved": solved[0]},
            "b": {"name": design.b, "solved": solved[1]},
            "history": [[n, *(round(value, 4) for value in (each.change, *each.interval()))] for n, each in shown],
            "per_solved": {name: ratio and ratio._asdict() for name, ratio in ratios.items()},
            "flipped": flipped,
        }
        return Finding(self.verdict, lines, figures, sides)

    def _price_of_deciding(self, pairs: Sequence["_Pair"]) -> list[str]:
        if not self._any_solved or not (needed := self._scores[-1].pairs_to_decide(self._plan.options.margin)):
            return []
        rows = [row for pair in pairs for tries in pair for row in tries]
        more = max(needed - len(pairs), 1)
        cost = sum(row.known_cost_usd for row in rows) / len(pairs) * more
        dollars = f"{'at least ' * any(row.unknown_calls for row in rows)}${fixed(cost, 2)}"
        return [f"if it goes on as so far, deciding takes about {2 * more:,} more trials and {dollars}"]


_Pair = tuple[list[Row], list[Row]]
_AMOUNTS: dict[str, tuple[str, Callable[[Row], float | None], Callable[[float], str]]] = {
    "cost_usd": ("cost", lambda row: None if row.unknown_calls else row.known_cost_usd, lambda usd: f"${usd:.3g}"),
    "seconds": ("time", lambda row: row.duration if row.scored else 0, duration),
    "tokens": ("tokens", lambda row: row.tokens if row.scored else row.tokens or 0, token_count),
}


def _ratios(pairs: Sequence[_Pair]) -> dict[str, Ratio | None]:
    """None for an amount that some trial lacks."""
    amounts = {
        name: [(sum(amount(row) or 0 for row in a), sum(amount(row) or 0 for row in b)) for a, b in pairs]
        for name, (_, amount, _) in _AMOUNTS.items()
        if all(amount(row) is not None for pair in pairs for tries in pair for row in tries)
    }
    found = per_solved([(a[-1].solved, b[-1].solved) for a, b in pairs], amounts)
    return {name: found.get(name) for name in _AMOUNTS}


def _ratio_line(name: str, ratio: Ratio) -> str:
    word, _, show = _AMOUNTS[name]
    known = ratio.low is not None and ratio.high is not None
    interval = f" ({_points((ratio.low or 0) - 1)}% to {_points((ratio.high or 0) - 1)}%)" if known else ""
    return f"{word} for a solved task: {show(ratio.b)} against {show(ratio.a)}, {_points(ratio.ratio - 1)}%{interval}"


def _points(share: float) -> str:
    return f"{round(100 * share, 1) + 0:+g}"


def _flipped(pairs: Sequence[_Pair]) -> list[dict[str, Any]]:
    """The largest fall first, each with a pair that shows it."""
    by_task = defaultdict(list)
    for a, b in pairs:
        by_task[a[-1].task].append((a[-1], b[-1]))
    flips: list[dict[str, Any]] = []
    for task, rows in sorted(by_task.items()):
        solved_a, solved_b = (sum(row.solved for row in side) for side in zip(*rows, strict=True))
        if solved_a != solved_b:
            one, other = next(pair for pair in rows if (pair[1].solved - pair[0].solved) * (solved_b - solved_a) > 0)
            counts = {"task": task, "pairs": len(rows), "solved_a": solved_a, "solved_b": solved_b}
            flips.append(counts | {"trial_a": one.trial, "trial_b": other.trial})
    return sorted(flips, key=lambda each: (each["solved_b"] - each["solved_a"]) / each["pairs"])


# `--lemans-dry-run`


def planning_lines(plan: Plan, design: Design, stored: Sequence[Row]) -> list[str]:
    if design.is_same:
        return [f"the agent's settings and files are as at {one_line(design.a)}, so nothing would run"]
    cells = list(plan.cells.values())
    pairs, costs = len(cells) // 2, Forecast(stored, lambda row: row.cost_usd)
    disagreement, source = _disagreement(stored, {cell.task.name for cell in cells})
    lines = [f"{source} two attempts of the same side at a task end differently {disagreement:.0%} of the time"]
    if (cap := plan.options.max_cost) is not None:
        lines.insert(0, f"it stops once it can tell, and at ${cap:g} (--lemans-max-cost) whatever the figures below")

    def price(cell: Cell) -> tuple[float | None, bool]:
        if cell.nodeid in plan.reused or not cell.is_paid:
            return 0, True
        # The other side is the best guess for one that has never run.
        for each in (cell, cells[cell.number ^ 1]):
            for variant in (each.task.variant, design.own_variant):
                if (known := costs.of(Entrant(each.task.agent.name, cell.model, variant), cell.task.name)) is not None:
                    return known, True
        return cell.task.agent.cost_limit, False

    def outlay(needed: int | None) -> str:
        if needed is None:
            return "too many trials"
        amounts, known = zip(*map(price, cells[: 2 * needed]), strict=True)
        beyond = f", more than --lemans-max-trials {plan.options.max_trials}" * (needed > pairs)
        if None in amounts:
            return f"about {2 * needed:,} trials{beyond}, of unknown cost (set agent.cost_limit)"
        dollars = f"${fixed(fmean(amounts) * 2 * needed, 2)}"
        return f"about {2 * needed:,} trials{beyond}, and {dollars if all(known) else f'at most {dollars}'}"

    for points in (5, 10, 20):
        score = expected(points / 100, disagreement)
        lines.append(f"to show a change of {points} points: {outlay(score.pairs_to_decide(0))}")
    margin = plan.options.margin
    lines.append(f"to show none beyond {100 * margin:g}: {outlay(expected(0, disagreement).pairs_to_decide(margin))}")
    least = smallest_change(disagreement, pairs)
    smallest = f"a change of {100 * least:.0f} points or more" if least else "no change"
    return [*lines, f"{counted(2 * pairs, 'trial')} can show {smallest}; {len(plan.reused)} of them are stored"]


def _disagreement(stored: Sequence[Row], tasks: Collection[str]) -> tuple[float, str]:
    """Between two attempts of one entrant at one version of a task."""
    groups = defaultdict(list)
    for row in stored:
        if row.scored and row.task in tasks and row.model:
            groups[row.place, row.identity].append(row.solved)
    shares = [2 * sum(each) * (len(each) - sum(each)) / math.perm(len(each), 2) for each in groups.values() if each[1:]]
    trials = sum(len(each) for each in groups.values() if each[1:])
    if trials < _FEWEST_TO_GO_BY:
        return _USUAL_DISAGREEMENT, "with too few repeated trials stored, it is assumed that"
    return fmean(shares), f"going by {trials:,} stored trials,"
