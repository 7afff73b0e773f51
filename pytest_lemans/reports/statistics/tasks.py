"""Each task across the models, to find the tasks and checks that tell none of them apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import CHECKS, PASSED, Checks
from pytest_lemans.reports.statistics.cautions import cautions
from pytest_lemans.reports.statistics.trials import Attempts, Trial, by_entrant, is_reference, solve_rate
from pytest_lemans.reports.tally import entrant_labels, version_name
from pytest_lemans.results.store import Unreadable
from pytest_lemans.text import counted, listed

_LARGEST_CHECKS = 16 * 1024 * 1024


@dataclass(frozen=True, kw_only=True)
class TaskStanding:
    task: str
    solve_rate: float | None
    """Each model weighs the same."""
    solved_by: Literal["all", "some", "none"] | None
    """Of the scored trials."""
    models: int
    """Those with a scored trial."""
    trials: int
    invalid: int
    solve_rates: dict[str, float]
    """By label, with the oracle and nop, which are in no other figure."""
    trials_with_checks: int
    checks: int
    always_passed: list[str]
    never_passed: list[str]


@dataclass(frozen=True)
class TaskBoard:
    tasks: list[TaskStanding]
    warnings: list[str]


def task_board(trials: Sequence[Trial], unreadable: Sequence[Unreadable] = ()) -> TaskBoard:
    """The hardest task first."""
    entrants = by_entrant(trials)
    everyone = dict(zip(entrant_labels(entrants), map(Attempts.of, entrants.values()), strict=True))
    tasks: dict[str, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for label, attempts in everyone.items():
        for trial in attempts.counted:
            older = trial.row.older
            tasks[f"{trial.row.task} ({version_name(older)})" if older else trial.row.task][label].append(trial)
    damaged: list[str] = []
    standings = [_standing(task, by_label, damaged) for task, by_label in tasks.items()]
    standings.sort(key=lambda each: (each.solve_rate is None, each.solve_rate, each.task))
    models = {
        label: own
        for entrant, (label, own) in zip(entrants, everyone.items(), strict=True)
        if not is_reference(entrant) and not entrant.older
    }
    warnings = cautions(models, {row.task for own in models.values() for row in own.rows}, unreadable)
    if damaged:
        warnings.append(f"the checks of {counted(len(damaged), 'trial')} could not be read: {listed(damaged)}")
    return TaskBoard(standings, warnings)


def _standing(task: str, by_label: Mapping[str, Sequence[Trial]], damaged: list[str]) -> TaskStanding:
    scored = {label: [trial.row for trial in own if trial.row.scored] for label, own in by_label.items()}
    rates = {label: solve_rate(rows) for label, rows in scored.items() if rows}
    models = [label for label, own in by_label.items() if not is_reference(own[0].entrant)]
    model_rates = [rates[label] for label in models if label in rates]
    trials = [trial for label in models for trial in by_label[label]]
    rate = fmean(model_rates) if model_rates else None
    graded, passes = _passes((trial for trial in trials if trial.row.scored), damaged)
    return TaskStanding(
        task=task,
        solve_rate=rate,
        solved_by=None if rate is None else "all" if rate == 1 else "some" if rate else "none",
        models=len(model_rates),
        trials=len(trials),
        invalid=sum(not trial.row.scored for trial in trials),
        solve_rates=rates,
        trials_with_checks=graded,
        checks=len(passes),
        always_passed=sorted(name for name, count in passes.items() if count == graded),
        never_passed=sorted(name for name, count in passes.items() if not count),
    )


def _passes(trials: Iterable[Trial], damaged: list[str]) -> tuple[int, Counter[str]]:
    """How many trials reported checks, and how many of them passed each. A check that did not run did not pass."""
    graded, passes = 0, Counter[str]()
    for trial in trials:
        try:
            checks = _checks(Path(trial.directory, CHECKS))
        except (OSError, GradingError):
            damaged.append(trial.row.trial)
            continue
        if checks:
            graded += 1
            passes.update(dict.fromkeys(checks.failures, 0))
            for name, status in checks.checks.items():
                passes[name] += status == PASSED and name not in checks.failures
    return graded, passes


def _checks(file: Path) -> Checks | None:
    if not file.is_file():
        return None
    with file.open("rb") as stream:
        return Checks.parse(stream.read(min(file.stat().st_size, _LARGEST_CHECKS)))
