"""A standing for each agent, model and variant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.spend import known_spend
from pytest_lemans.reports.statistics.cautions import cautions
from pytest_lemans.reports.statistics.estimates import Estimate, mean_over_tasks, pass_all_k, pass_at_k
from pytest_lemans.reports.statistics.trials import Attempts, Trial, by_entrant, is_reference, mean_credit, solve_rate
from pytest_lemans.reports.tally import Entrant, entrant_labels, grouped, mean_of_task_means
from pytest_lemans.results.store import Unreadable


@dataclass(frozen=True, kw_only=True)
class Standing:
    rank: int | None
    """Equal solve rates share one. None for the oracle, nop, an older version and one without a scored trial."""
    label: str
    agent: str
    model: str | None
    variant: str | None
    older: int
    solve_rate: Estimate | None
    credit: Estimate | None
    solve_rate_with_invalid: float
    pass_at_k: float | None
    pass_all_k: float | None
    tasks_with_k: int
    scored_tasks: int
    trials: int
    invalid: int
    solved: int
    cost_usd: float | None
    known_cost_usd: float
    unknown_calls: int
    older_trials: int
    """They are left out, except from the three figures above."""
    cost_per_solve_usd: float | None
    known_cost_per_solve_usd: float | None
    seconds_per_trial: float | None


@dataclass(frozen=True)
class Leaderboard:
    tasks: int
    k: int
    standings: list[Standing]
    warnings: list[str]


def leaderboard(trials: Sequence[Trial], unreadable: Sequence[Unreadable] = (), k: int | None = None) -> Leaderboard:
    entrants = {entrant: Attempts.of(own) for entrant, own in by_entrant(trials).items()}
    labels = dict(zip(entrants, entrant_labels(entrants), strict=True))
    scored = {entrant: attempts.scored_by_task() for entrant, attempts in entrants.items()}
    contenders = [entrant for entrant in entrants if not is_reference(entrant) and not entrant.older] or list(entrants)
    tasks = {row.task for entrant in contenders for row in entrants[entrant].rows}
    k = k or _usual_attempts([scored[entrant] for entrant in contenders])
    rates = {
        entrant: round(fmean(map(solve_rate, by_task.values())), 12)
        for entrant, by_task in scored.items()
        if by_task and not is_reference(entrant) and not entrant.older
    }
    ranks = {entrant: 1 + sum(other > rate for other in rates.values()) for entrant, rate in rates.items()}
    order = sorted(entrants, key=lambda entrant: (is_reference(entrant), entrant.older, -rates.get(entrant, -1)))
    standings = [_standing(each, labels[each], ranks.get(each), entrants[each], k) for each in order]
    warnings = cautions({labels[entrant]: entrants[entrant] for entrant in contenders}, tasks, unreadable)
    return Leaderboard(len(tasks), k, standings, warnings)


def _usual_attempts(entrants: Sequence[Mapping[str, Sequence[Row]]]) -> int:
    """The most scored attempts that every entrant has on at least half of its tasks."""
    sizes = [sorted(map(len, by_task.values())) for by_task in entrants if by_task]
    return min((own[len(own) // 2] for own in sizes), default=1)


def _standing(entrant: Entrant, label: str, rank: int | None, attempts: Attempts, k: int) -> Standing:
    rows, tasks = attempts.rows, attempts.scored_by_task().values()
    with_k = [(len(task), sum(row.solved for row in task), k) for task in tasks if len(task) >= k]
    solved = sum(row.solved for row in rows)
    known, unknown_calls = known_spend(attempts.paid), sum(row.unknown_calls for row in attempts.paid)
    per_solve = attempts.cost_usd / solved if solved else None
    return Standing(
        rank=rank,
        label=label,
        agent=entrant.agent,
        model=entrant.model,
        variant=entrant.variant,
        older=entrant.older,
        solve_rate=mean_over_tasks([solve_rate(task) for task in tasks]),
        credit=mean_over_tasks([mean_credit(task) for task in tasks]),
        solve_rate_with_invalid=fmean(map(solve_rate, grouped(rows, lambda row: row.task).values())),
        pass_at_k=fmean(pass_at_k(*task) for task in with_k) if with_k else None,
        pass_all_k=fmean(pass_all_k(*task) for task in with_k) if with_k else None,
        tasks_with_k=len(with_k),
        scored_tasks=len(tasks),
        trials=len(rows),
        invalid=sum(not row.scored for row in rows),
        solved=solved,
        cost_usd=None if unknown_calls else known,
        known_cost_usd=known,
        unknown_calls=unknown_calls,
        older_trials=len(attempts.left_out),
        cost_per_solve_usd=None if attempts.unknown_calls else per_solve,
        known_cost_per_solve_usd=per_solve,
        seconds_per_trial=mean_of_task_means((row for row in rows if row.scored), lambda row: row.duration),
    )
