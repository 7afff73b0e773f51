"""The regression gate: does B solve *these* tasks less often than A, and is the evidence whole?

A comparison's interval asks about further tasks like them, so there the task is the unit. Here every attempt counts.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.run_files import read_summary
from pytest_lemans.reports.selection import Filters
from pytest_lemans.reports.statistics.comparison import Comparison, changed_line
from pytest_lemans.reports.statistics.estimates import ALPHA
from pytest_lemans.reports.statistics.sides import Side
from pytest_lemans.reports.statistics.trials import Attempts
from pytest_lemans.reports.untried import standing_notes
from pytest_lemans.reports.versions import unreplaced
from pytest_lemans.results.unfinished import SHARDS, marked_since
from pytest_lemans.text import counted, listed

PASSED, REGRESSION, CANNOT_TELL = 0, 1, 3
_NEGLIGIBLE = 1e-18


class Counts(NamedTuple):
    """Of one task."""

    solved_a: int
    scored_a: int
    solved_b: int
    scored_b: int


@dataclass(frozen=True)
class Gate:
    exit_code: int
    p_value: float | None
    lines: list[str]


def chance_of_so_few(tasks: Iterable[Counts]) -> float:
    """That B gets at most these solves, were each task's dealt at random among the attempts of both sides.

    It is Fisher's exact test, one-sided, with a stratum for each task.
    """
    chances, slack = [1.0], 0
    for solved_a, scored_a, solved_b, scored_b in tasks:
        solved = solved_a + solved_b
        fewest, most = max(0, solved - scored_a), min(solved, scored_b)
        if fewest == most:
            continue
        deals = math.comb(scored_a + scored_b, solved)
        summed = [0.0] * (len(chances) + most - fewest)
        for shift, of_b in enumerate(range(fewest, most + 1)):
            chance = math.comb(scored_b, of_b) * math.comb(scored_a, solved - of_b) / deals
            for position, earlier in enumerate(chances, shift):
                summed[position] += chance * earlier
        # The far ends would be most of the work.
        first, *_, last = [position for position, chance in enumerate(summed) if chance > _NEGLIGIBLE] * 2
        chances, slack = summed[first : last + 1], slack + solved_b - fewest - first
    return min(math.fsum(chances[: max(slack + 1, 0)]), 1.0)


def regression_gate(
    a: Side, b: Side, comparison: Comparison, filters: Filters, margin: float, max_invalid: float
) -> Gate:
    sides = {"A": (a, Attempts.of(a.trials)), "B": (b, Attempts.of(b.trials))}
    before, after = (attempts.scored_by_task() for _, attempts in sides.values())
    common = [task for task in before if task in after and task not in comparison.changed_tasks]
    tasks = [Counts(*_solved_of(before[task]), *_solved_of(after[task])) for task in common]
    p_value = chance_of_so_few(tasks)
    fall = -comparison.solve_rate.value if comparison.solve_rate else 0
    shown = "< 0.0001" if p_value < 0.0001 else f"= {p_value:.4f}"
    test = f"one-sided p {shown} on these {counted(len(tasks), 'task')}"

    gaps, mostly_lost = [], False
    for letter, (side, attempts) in sides.items():
        lost = len(unreplaced(attempts.rows)) + len(side.unreadable)
        trials = lost + sum(row.scored for row in attempts.rows)
        mostly_lost |= 2 * lost > trials
        if lost > max_invalid * trials:
            gaps.append(f"{lost} of {letter}'s {counted(trials, 'trial')} invalid or unreadable; run it with --resume")
        gaps += [f"{letter}: {gap}" for gap in _gaps_of_latest_run(side, filters)]
    for letter, contender in (("A", comparison.a), ("B", comparison.b)):
        if missing := contender.missing_tasks:
            gaps.append(f"{letter} has no scored trial of {counted(len(missing), 'task')}: {listed(missing)}")
    if comparison.changed_tasks:
        gaps.append(f"{changed_line(comparison.changed_tasks)}; run both sides on today's")
    if {trial.directory for trial in a.trials} & {trial.directory for trial in b.trials}:
        gaps.append("A and B share trials; name two different runs, models or variants")

    if p_value < ALPHA and round(fall, 12) > margin and not mostly_lost:
        beyond = f" beyond the margin of {margin:g}" if margin else ""
        return Gate(REGRESSION, p_value, [f"gate failed: a regression{beyond} ({test})"])
    if not _could_show_a_fall(tasks):
        gaps.append("there are too few trials, or A solved too few, to show even a total collapse; add attempts")
    if gaps:
        return Gate(
            CANNOT_TELL, p_value if tasks else None, ["gate failed: it cannot tell", *(f"  {gap}" for gap in gaps)]
        )
    within = f"the fall is within {margin:g}" if p_value < ALPHA else "no regression shows"
    return Gate(PASSED, p_value, [f"gate passed: {within} ({test})"])


def _solved_of(rows: Sequence[Row]) -> tuple[int, int]:
    return sum(row.solved for row in rows), len(rows)


def _could_show_a_fall(tasks: Sequence[Counts]) -> bool:
    """Where B is clearly better, there is none to show."""
    collapse = (task._replace(solved_b=0) for task in tasks)
    swapped = (Counts(*task[2:], *task[:2]) for task in tasks)
    return chance_of_so_few(collapse) < ALPHA or chance_of_so_few(swapped) < ALPHA


def _gaps_of_latest_run(side: Side, filters: Filters) -> Iterator[str]:
    """What a run did not try leaves no result."""
    rows = [trial.row for trial in side.trials]
    notes = standing_notes(side.directories, rows, filters.tasks)
    if tasks := {note.task for note in notes if not rows or note.place[1:] == rows[0].place[1:]}:
        yield f"its runs found broken or unsupported: {listed(tasks)}"
    own = {row.trial for row in rows}
    for runs in side.directories:
        for folder in (runs, *sorted((runs / SHARDS).glob("*"))):
            summary = read_summary(folder)
            if marked_since(folder, summary.finished_at if summary else None):
                yield f"the latest run in {folder} did not finish; run it with --resume"
                continue
            ours = summary and (not summary.trial_ids or not own.isdisjoint(summary.trial_ids))
            if summary and ours and summary.skipped and not filters.tasks:
                yield f"the latest run in {folder} skipped {counted(summary.skipped, 'trial')}"
