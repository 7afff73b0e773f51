"""The reasons why figures may not be comparable, as sentences."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from pytest_lemans.reports.figures import dollars, spent
from pytest_lemans.reports.spend import known_spend
from pytest_lemans.reports.statistics.trials import Attempts
from pytest_lemans.reports.tally import grouped
from pytest_lemans.reports.versions import left_out_lines
from pytest_lemans.results.identity import BENCH_FILES, FILES, Identity
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.results.store import Unreadable
from pytest_lemans.text import counted, listed, one_line

# These are what makes one entrant another, so they differ by design.
_ENTRANT_SETTINGS = frozenset({"name", "model", "prices", "options", "files"})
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
