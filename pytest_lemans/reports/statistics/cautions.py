"""The reasons why figures may not be comparable, as sentences."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from pytest_lemans.reports.figures import counted
from pytest_lemans.reports.statistics.trials import Attempts
from pytest_lemans.results.store import Unreadable
from pytest_lemans.text import one_line

_MOST_NAMED = 5


def listed(names: Collection[str]) -> str:
    named = ", ".join(one_line(name) for name in sorted(names)[:_MOST_NAMED])
    return named if len(names) <= _MOST_NAMED else f"{named} and {len(names) - _MOST_NAMED} more"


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
    if attempts.unknown_costs:
        yield f"{label} has {counted(attempts.unknown_costs, 'trial')} of unknown cost"
    digests = {task: {row.settings_digest for row in rows} - {None} for task, rows in scored.items()}
    if mixed := [task for task, seen in digests.items() if len(seen) > 1]:
        yield f"{label} pools trials that ran with different settings: {listed(mixed)}"


def _differing_conditions(entrants: Iterable[Attempts]) -> Iterable[str]:
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for trial in (trial for attempts in entrants for trial in attempts.counted if trial.row.scored):
        for name, value in trial.conditions.items():
            values[name, trial.row.task].add(value)
    differing: dict[str, dict[str, set[str]]] = defaultdict(dict)
    for (name, task), seen in sorted(values.items()):
        if len(seen) > 1:
            differing[name][task] = seen
    for name, tasks in differing.items():
        shown = "" if name.endswith("_digest") else f" ({listed(set().union(*tasks.values()))})"
        yield f"{one_line(name)}{shown} differs between trials of {counted(len(tasks), 'task')}: {listed(tasks)}"
