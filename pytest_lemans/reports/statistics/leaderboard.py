"""`lemans leaderboard`: standings of entrants and of tasks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum
from pathlib import Path
from statistics import fmean
from typing import Literal, Self

from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import CHECKS, PASSED, Checks
from pytest_lemans.reports.layout import dollars, spent
from pytest_lemans.reports.rows import Filters, Row, known_spend, left_out_lines, lineages, select, versioned
from pytest_lemans.reports.statistics.estimates import Estimate, mean_over_tasks, pass_all_k, pass_at_k
from pytest_lemans.reports.summary import Entrant, entrant_labels, grouped, in_order, mean_of_task_means, version_name
from pytest_lemans.results.identity import BENCH_FILES, FILES, Identity
from pytest_lemans.results.model import REFERENCE_AGENTS
from pytest_lemans.results.store import StoredTrial, Unreadable
from pytest_lemans.text import counted, listed, one_line

# Stored trials as the statistics need them, and which of them count as attempts.


@dataclass(frozen=True, slots=True)
class Trial:
    row: Row
    directory: str

    @classmethod
    def of(cls, stored: StoredTrial) -> Self:
        return cls(Row.from_result(stored.result), str(stored.directory.path))

    @property
    def entrant(self) -> Entrant:
        return Entrant.of(self.row)


def is_reference(entrant: Entrant) -> bool:
    """The oracle and nop measure the bench, not a model."""
    return entrant.agent in REFERENCE_AGENTS


def read_trials(
    directories: Iterable[Path], filters: Filters, *, all_versions: bool = False
) -> tuple[list[Trial], list[Unreadable]]:
    """Those that are `left_out` are among them."""
    trials, unreadable = select(directories, filters, Trial.of)
    return with_versions(trials, all_versions=all_versions), unreadable


def with_versions(trials: Sequence[Trial], *, all_versions: bool) -> list[Trial]:
    rows = versioned([trial.row for trial in trials], all_versions=all_versions)
    return [trial if trial.row is row else Trial(row, trial.directory) for trial, row in zip(trials, rows, strict=True)]


@dataclass(frozen=True)
class Attempts:
    """One entrant's trials. A trial and its restarts share their work, so they are one attempt."""

    counted: list[Trial]
    replaced: list[Trial]
    left_out: list[Trial]
    cost_usd: float
    """The known spend of the counted and the replaced, each dollar once."""
    unknown_calls: int

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Self:
        left_out = [trial for trial in trials if trial.row.left_out]
        ranked = [[trials[position] for position in each] for each in lineages([trial.row for trial in trials])]
        trials = [trial for trial in trials if not trial.row.left_out]
        return cls(
            counted=[lineage[0] for lineage in ranked],
            replaced=[trial for lineage in ranked for trial in lineage[1:]],
            left_out=left_out,
            cost_usd=known_spend([trial.row for trial in trials]),
            unknown_calls=sum(trial.row.unknown_calls for trial in trials),
        )

    @property
    def rows(self) -> list[Row]:
        return [trial.row for trial in self.counted]

    @property
    def paid(self) -> list[Row]:
        """Every trial, since the spend of each counts."""
        return [trial.row for trial in (*self.counted, *self.replaced, *self.left_out)]

    def scored_by_task(self) -> dict[str, list[Row]]:
        return dict(sorted(grouped((row for row in self.rows if row.scored), lambda row: row.task).items()))


def by_entrant(trials: Iterable[Trial]) -> dict[Entrant, list[Trial]]:
    groups: dict[Entrant, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.entrant, []).append(trial)
    return {entrant: groups[entrant] for entrant in in_order(groups)}


def solve_rate(rows: Sequence[Row]) -> float:
    return sum(row.solved for row in rows) / len(rows)


def mean_credit(rows: Sequence[Row]) -> float:
    return min(max(sum(row.credit or 0 for row in rows) / len(rows), 0.0), 1.0)


# The reasons why figures may not be comparable, as sentences.

# These are what makes one entrant another, so they differ by design.
_ENTRANT_SETTINGS = frozenset({"name", "model", "prices", "options", "files", "remove"})
_DIGESTS = {FILES: "task_digest", BENCH_FILES: "profile_digest"}


def cautions(entrants: Mapping[str, Attempts], tasks: Collection[str], unreadable: Sequence[Unreadable]) -> list[str]:
    """`entrants` are keyed by their labels, and each should have scored all of `tasks`."""
    found = [caution for label, attempts in entrants.items() for caution in _of_one(label, attempts, tasks)]
    found += _differing_conditions(entrants.values())
    if unreadable:
        paths = [str(file.path) for file in unreadable]
        found.append(f"{counted(len(paths), 'unreadable result')} left out: {listed(paths)}")
    return found


def _of_one(label: str, attempts: Attempts, tasks: Collection[str]) -> Iterable[str]:
    label, scored = one_line(label), attempts.scored_by_task()
    tried = {row.task for row in attempts.rows}
    if untried := set(tasks) - tried:
        yield f"{label} did not face {counted(len(untried), 'task')} of {len(tasks)}: {listed(untried)}"
    if invalid := tried - scored.keys():
        yield f"{label} has only invalid trials of {counted(len(invalid), 'task')}: {listed(invalid)}"
    if regraded := [trial.row.trial for trial in attempts.replaced if trial.row.scored]:
        yield f"{label} had {counted(len(regraded), 'scored trial')} replaced by a restart: {listed(regraded)}"
    if calls := sum(row.unknown_calls for row in attempts.paid):
        yield f"{label} spent {spent(dollars(known_spend(attempts.paid)), calls)}"
    yield from (f"{label} has {line}" for line in left_out_lines(trial.row for trial in attempts.left_out))


def _conditions(identity: Identity, agent: str) -> Iterable[tuple[str, str]]:
    """What should be the same for everyone who takes a task."""
    for name, value in identity.values().items():
        section, _, key = name.partition(".")
        if section != "agent" or not (key.partition(".")[0] in _ENTRANT_SETTINGS or agent in REFERENCE_AGENTS):
            yield name, value


def _differing_conditions(entrants: Iterable[Attempts]) -> Iterable[str]:
    rows = (row for attempts in entrants for row in attempts.rows if row.scored and not row.older)
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for task, own in grouped(rows, lambda row: row.task).items():
        for identity, agent in {(row.identity, row.agent) for row in own}:
            for name, value in _conditions(identity, agent):
                values[name, task].add(value)
            for name in identity.differences(own[0].identity):
                if name in _DIGESTS:
                    values[_DIGESTS[name], task] = {"one", "another"}
    differing: dict[str, dict[str, set[str]]] = defaultdict(dict)
    for (name, task), seen in sorted(values.items()):
        if len(seen) > 1:
            differing[name][task] = seen
    for name, tasks in differing.items():
        shown = "" if name.endswith("_digest") else f" ({listed(set().union(*tasks.values()))})"
        yield f"{one_line(name)}{shown} differs between trials of {counted(len(tasks), 'task')}: {listed(tasks)}"


# A standing for each agent, model and variant.


@dataclass(frozen=True, kw_only=True)
class Standing:
    rank: int | None
    """Equal solve rates share one. None for the oracle, nop, an older version and one that lacks too many tasks."""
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
    ranks = _ranks(rates, _on_the_newest_tasks({entrant: scored[entrant] for entrant in rates}))
    order = sorted(entrants, key=lambda each: (is_reference(each), each.older, each not in ranks, -rates.get(each, -1)))
    standings = [_standing(each, labels[each], ranks.get(each), entrants[each], k) for each in order]
    warnings = cautions({labels[entrant]: entrants[entrant] for entrant in contenders}, tasks, unreadable)
    if unranked := [one_line(labels[entrant]) for entrant in rates if entrant not in ranks]:
        warnings.append(f"no rank, since missing or changed tasks could change it: {listed(unranked)}")
    return Leaderboard(len(tasks), k, standings, warnings)


def _on_the_newest_tasks(scored: Mapping[Entrant, Mapping[str, Sequence[Row]]]) -> dict[Entrant, dict[str, float]]:
    """Each one's solve rates, without the tasks whose files or grading someone else has met in a later form."""
    rows = (row for by_task in scored.values() for own in by_task.values() for row in own)
    newest = {
        task: max(own, key=lambda row: max(row.renewed or row.start, row.regraded or 0)).identity
        for task, own in grouped(rows, lambda row: row.task).items()
    }
    return {
        entrant: {
            task: solve_rate(own)
            for task, own in by_task.items()
            if not all(each.grading_differences(newest[task]) for each in {row.identity for row in own})
        }
        for entrant, by_task in scored.items()
    }


def _ranks(rates: Mapping[Entrant, float], by_task: Mapping[Entrant, Mapping[str, float]]) -> dict[Entrant, int]:
    """Only of those who stay on the same side of each rival, however they would do on the rival's further tasks."""

    def is_settled(entrant: Entrant, rival: Entrant) -> bool:
        own = by_task[entrant]
        if not (lacking := len(by_task[rival].keys() - own.keys())):
            return True
        worst, best = (round((fsum(own.values()) + gained) / (len(own) + lacking), 12) for gained in (0, lacking))
        return min(worst, rates[entrant]) > rates[rival] or max(best, rates[entrant]) < rates[rival]

    ranked = {entrant: rate for entrant, rate in rates.items() if all(is_settled(entrant, rival) for rival in rates)}
    return {entrant: 1 + sum(other > rate for other in ranked.values()) for entrant, rate in ranked.items()}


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


# Each task across the models, to find the tasks and checks that tell none of them apart.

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
    standings = [_task_standing(task, by_label, damaged) for task, by_label in tasks.items()]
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


def _task_standing(task: str, by_label: Mapping[str, Sequence[Trial]], damaged: list[str]) -> TaskStanding:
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
