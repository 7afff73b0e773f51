"""`lemans compare`, and its gate."""

import math
import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.rows import Filters, Row, has_partial_credit, unreplaced, what_differs
from pytest_lemans.reports.run_files import read_summary, standing_notes
from pytest_lemans.reports.statistics.estimates import (
    ALPHA,
    FEWEST_DECISIVE_TASKS,
    Difference,
    Estimate,
    mean_over_tasks,
    paired_difference,
)
from pytest_lemans.reports.statistics.leaderboard import (
    Attempts,
    Trial,
    by_entrant,
    cautions,
    is_reference,
    mean_credit,
    read_trials,
    solve_rate,
)
from pytest_lemans.reports.summary import Entrant
from pytest_lemans.results.model import short_model
from pytest_lemans.results.store import Unreadable
from pytest_lemans.results.unfinished import SHARDS, marked_since
from pytest_lemans.text import counted, listed, one_line

# Finds the one entrant that a side of a comparison names.


@dataclass(frozen=True)
class Side:
    name: str
    trials: list[Trial]
    unreadable: list[Unreadable]
    directories: list[Path]


def find_side(name: str, runs: Sequence[Path], filters: Filters, *, all_versions: bool = False) -> Side:
    """`name` is `DIR`, `WHO` or `DIR:WHO`. WHO is a model, a variant or an agent, or several joined by `+`.

    With `all_versions`, `WHO~1` is the version before the newest.
    """
    directory, who = _split(name)
    if directory is None and not all(map(os.path.isdir, runs)):
        missing = next(path for path in runs if not os.path.isdir(path))
        raise ConfigError(f"{name} is not a folder, nor is there a {missing} to find it in; give --runs-dir")
    directories = [Path(directory)] if directory else list(runs)
    trials, unreadable = read_trials(directories, filters, all_versions=all_versions)
    entrants = by_entrant(trials)
    if who:
        found = named(who, entrants)
    else:
        found = [entrant for entrant in entrants if not is_reference(entrant) and not entrant.older]
        found = found or list(entrants)
    if len(found) > 1 or (who and not found):
        where = directory or ", ".join(map(str, runs))
        problem = "is ambiguous" if found else f"is no folder, and no model, variant or agent in {where}"
        prefix = f"{directory}:" if directory else ""
        choices = [
            f"\n  {shlex.quote(one_line(prefix + spelling(each, entrants), 1000))}" for each in found or entrants
        ]
        advice = f"name one of:{''.join(choices)}" if choices else "no trial there matches the filters"
        raise ConfigError(f"{name} {problem}; {advice}")
    return Side(name, entrants[found[0]] if found else [], unreadable, directories)


def _split(name: str) -> tuple[str | None, str]:
    if not name:
        raise ConfigError("a side is empty; name a runs directory, a model or a variant")
    if os.path.isdir(name):
        return name, ""
    # A model id may hold a colon too.
    for position, character in enumerate(name):
        if character == ":" and os.path.isdir(name[:position]):
            return name[:position], name[position + 1 :]
    return None, name


def _spellings(entrant: Entrant) -> list[str]:
    """The shortest first. The last has all three parts, empty ones too, and so fits no other entrant."""
    agent, model, variant, older = entrant
    if older:
        return [f"{name}~{older}" for name in _spellings(entrant._replace(older=0))]
    models = [short_model(model), model] if model else []
    parts: list[list[str | None]] = [[name] for name in (*models, variant, agent)]
    parts += [[name, variant] for name in (*models, agent)]
    parts += [[agent, name, *rest] for rest in ([], [variant]) for name in models]
    return [*("+".join(filter(None, names)) for names in parts if all(names)), f"{agent}+{model or ''}+{variant or ''}"]


def named(who: str, entrants: Collection[Entrant]) -> list[Entrant]:
    found = [entrant for entrant in entrants if who in _spellings(entrant)]
    # The gem stores a model with the oracle's results too.
    return [entrant for entrant in found if not is_reference(entrant)] or found


def spelling(entrant: Entrant, entrants: Collection[Entrant]) -> str:
    spellings = _spellings(entrant)
    return next((name for name in spellings if named(name, entrants) == [entrant]), spellings[-1])


# Whether B really beats A, over the tasks that both have scored.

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
        warnings.append(_changed_line(changed))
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


def _changed_line(changed: Mapping[str, Sequence[str]]) -> str:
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


# The regression gate: does B solve *these* tasks less often than A, and is the evidence whole?
#
# A comparison's interval asks about further tasks like them, so there the task is the unit. Here every attempt counts.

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
        gaps.append(f"{_changed_line(comparison.changed_tasks)}; run both sides on today's")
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
