"""Whether B really beats A, over the tasks that both have scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Literal

from pytest_lemans.reports.rows import Row, has_partial_credit
from pytest_lemans.reports.statistics.cautions import cautions
from pytest_lemans.reports.statistics.estimates import Estimate, mean_over_tasks
from pytest_lemans.reports.statistics.paired import FEWEST_DECISIVE_TASKS, Difference, paired_difference
from pytest_lemans.reports.statistics.sides import Side
from pytest_lemans.reports.statistics.trials import Attempts, Trial, mean_credit, solve_rate
from pytest_lemans.reports.versions import what_differs
from pytest_lemans.text import counted, listed

Verdict = Literal["better", "worse", "no_clear_difference", "too_few_tasks"]


@dataclass(frozen=True, kw_only=True)
class Contender:
    """One side's figures, over the common tasks."""

    name: str
    agent: str | None
    """None when the side has no trials."""
    model: str | None
    variant: str | None
    solve_rate: Estimate | None
    credit: Estimate | None
    trials: int
    invalid: int
    cost_per_trial_usd: float | None
    """Each task's spend over its scored trials, averaged over tasks. None when any is unknown."""
    known_cost_per_trial_usd: float | None
    unknown_calls: int
    older_trials: int
    missing_tasks: list[str]
    """Tried by either side, and not scored by this one."""


@dataclass(frozen=True)
class Flip:
    task: str
    change: float
    solved_a: int
    scored_a: int
    solved_b: int
    scored_b: int


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Every difference is B minus A."""

    a: Contender
    b: Contender
    common_tasks: int
    changed_tasks: dict[str, list[str]]
    """Those whose files or grading differ between the sides, with what differs. They are in no figure."""
    solve_rate: Difference | None
    credit: Difference | None
    """None where credit says no more than the reward."""
    cost_change_usd: float | None
    flipped: list[Flip]
    verdict: Verdict
    warnings: list[str]


def compare(a: Side, b: Side) -> Comparison:
    shared = {trial.directory for trial in a.trials} & {trial.directory for trial in b.trials}
    attempts_a, attempts_b = Attempts.of(a.trials), Attempts.of(b.trials)
    before, after = attempts_a.scored_by_task(), attempts_b.scored_by_task()
    tried = {trial.row.task for trial in (*a.trials, *b.trials)}
    both = {task: _grading_differences(before[task], after[task]) for task in before if task in after}
    changed = {task: differences for task, differences in both.items() if differences}
    common = [task for task in both if task not in changed]

    def difference(score: Callable[[Sequence[Row]], float]) -> Difference | None:
        return paired_difference([score(after[task]) - score(before[task]) for task in common])

    first, second = _contender(a, before, common, tried), _contender(b, after, common, tried)
    cost_a, cost_b = first.cost_per_trial_usd, second.cost_per_trial_usd
    flips = [_flip(task, before[task], after[task]) for task in common]
    partial = has_partial_credit(row for task in common for row in (*before[task], *after[task]))
    change = difference(solve_rate)
    unreadable = list({file.path: file for file in (*a.unreadable, *b.unreadable)}.values())
    warnings = cautions({"A": attempts_a, "B": attempts_b}, tried, unreadable)
    if changed:
        warnings.append(changed_line(changed))
    return Comparison(
        a=first,
        b=second,
        common_tasks=len(common),
        changed_tasks=changed,
        solve_rate=change,
        credit=difference(mean_credit) if partial else None,
        cost_change_usd=None if cost_a is None or cost_b is None else cost_b - cost_a,
        flipped=sorted((flip for flip in flips if flip.change), key=lambda flip: (flip.change, flip.task)),
        verdict=_verdict(change, len(common)),
        warnings=[*warnings, f"A and B share {counted(len(shared), 'trial')}"] if shared else warnings,
    )


def _grading_differences(before: Sequence[Row], after: Sequence[Row]) -> list[str]:
    pairs = product({row.identity for row in before}, {row.identity for row in after})
    return min((one.grading_differences(other) for one, other in pairs), key=lambda names: (len(names), names))


def changed_line(changed: Mapping[str, Sequence[str]]) -> str:
    tasks, what = counted(len(changed), "task"), what_differs(changed.values())
    return f"{tasks} changed between A and B ({what}), and cannot be compared: {listed(changed)}"


def _verdict(change: Difference | None, tasks: int) -> Verdict:
    if change is None or tasks < FEWEST_DECISIVE_TASKS:
        return "too_few_tasks"
    if not change.significant:
        return "no_clear_difference"
    return "better" if change.value > 0 else "worse"


def _flip(task: str, before: Sequence[Row], after: Sequence[Row]) -> Flip:
    solved_a, solved_b = (sum(row.solved for row in rows) for rows in (before, after))
    return Flip(task, solve_rate(after) - solve_rate(before), solved_a, len(before), solved_b, len(after))


def _contender(side: Side, scored: Mapping[str, Sequence[Row]], common: Sequence[str], tried: set[str]) -> Contender:
    by_task: dict[str, list[Trial]] = {task: [] for task in common}
    for trial in side.trials:
        if trial.row.task in by_task:
            by_task[trial.row.task].append(trial)
    attempts = {task: Attempts.of(trials) for task, trials in by_task.items()}
    rows = [row for each in attempts.values() for row in each.rows]
    costs = [each.cost_usd / len(scored[task]) for task, each in attempts.items()]
    known, unknown_calls = fmean(costs) if costs else None, sum(each.unknown_calls for each in attempts.values())
    entrant = side.trials[0].entrant if side.trials else None
    return Contender(
        name=side.name,
        agent=entrant.agent if entrant else None,
        model=entrant.model if entrant else None,
        variant=entrant.variant if entrant else None,
        solve_rate=mean_over_tasks([solve_rate(scored[task]) for task in common]),
        credit=mean_over_tasks([mean_credit(scored[task]) for task in common]),
        trials=len(rows),
        invalid=sum(not row.scored for row in rows),
        cost_per_trial_usd=None if unknown_calls else known,
        known_cost_per_trial_usd=known,
        unknown_calls=unknown_calls,
        older_trials=sum(trial.row.left_out for trial in side.trials),
        missing_tasks=sorted(tried - scored.keys()),
    )
