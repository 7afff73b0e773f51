"""Which stored trials count: of the versions of a task the newest, and of a trial and its restarts one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from pytest_lemans.reports.rows import Row
from pytest_lemans.results.identity import Identity
from pytest_lemans.text import counted, one_line

_MOST_NAMED = 5


@dataclass
class _Version:
    """Identities that do not differ. There are several where older results record less."""

    identities: list[Identity] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)

    def takes(self, new: Identity) -> bool:
        """One of the gem's can match two of ours that differ from each other, and must not join them."""
        alike = [each for each in self.identities if bool(each.settings) == bool(new.settings)]
        same = [each for each in self.identities if not each.differences(new)]
        return bool(same) and all(each in same for each in alike)


def versioned(rows: Sequence[Row], *, all_versions: bool) -> list[Row]:
    """In the same order. A trial of an older identity says what differs, and is an entrant of its own or left out."""
    places: dict[object, dict[Identity, list[int]]] = {}
    for position, row in enumerate(rows):
        places.setdefault(row.place, {}).setdefault(row.identity, []).append(position)
    marked = list(rows)
    for by_identity in places.values():
        if len(by_identity) == 1:
            continue
        newest, *others = _newest_first(by_identity, rows)
        for age, version in enumerate(others, 1):
            found = (version.identities[0].differences(each) for each in newest.identities)
            differs = tuple(next(filter(None, found)))
            for position in version.rows:
                marked[position] = replace(rows[position], differs=differs, older=age if all_versions else 0)
    if any(row.inheritance for row in rows):
        for _, *replaced in lineages(marked):
            for position in replaced:
                marked[position] = replace(marked[position], restarted=marked[position].scored)
    return marked


def lineages(rows: Sequence[Row]) -> list[list[int]]:
    """The positions of each trial and its restarts, which share their work. The one that counts comes first."""
    sources = {row.trial: row.inheritance.source for row in rows if row.inheritance}
    found: dict[object, list[tuple[tuple[bool, int, float, str], int]]] = {}
    for position, row in enumerate(rows):
        ancestry = [row.trial]
        while (source := sources.get(ancestry[-1])) and source not in ancestry:
            ancestry.append(source)
        if not row.left_out:
            rank = row.scored, len(ancestry), row.start, row.trial
            found.setdefault((row.place, row.older, ancestry[-1]), []).append((rank, position))
    return [[position for _, position in sorted(lineage, reverse=True)] for lineage in found.values()]


def unreplaced(rows: Sequence[Row]) -> list[Row]:
    """Of one entrant's trials, each invalid last try of an attempt: no retry or resume has scored it since."""
    unnumbered = count(-1, -1)
    in_order = sorted(rows, key=lambda row: (row.start, not row.scored))
    latest = {(row.task, row.attempt or next(unnumbered)): row for row in in_order}
    # A resume takes an invalid trial without a number for the first attempt.
    first = {task: row.start for (task, attempt), row in latest.items() if attempt == 1 and row.scored}
    return [row for row in latest.values() if not row.scored and (row.attempt or first.get(row.task, -1) < row.start)]


def _newest_first(by_identity: dict[Identity, list[int]], rows: Sequence[Row]) -> list[_Version]:
    """By when each way of grading was last used, since a regrade renews old trials; then by the latest start."""
    started = {each: max(rows[row].renewed or rows[row].start for row in own) for each, own in by_identity.items()}
    graded = {each: max(started[each], *(rows[row].regraded or 0 for row in own)) for each, own in by_identity.items()}

    def recency(identity: Identity) -> tuple[float, float]:
        alike = (time for other, time in graded.items() if not identity.grading_differences(other))
        return max(alike), started[identity]

    versions: list[_Version] = []
    for identity in sorted(by_identity, key=recency, reverse=True):
        version = next((each for each in versions if each.takes(identity)), None)
        if version is None:
            versions.append(version := _Version())
        version.identities.append(identity)
        version.rows += by_identity[identity]
    return versions


def what_differs(differences: Iterable[Sequence[str]]) -> str:
    """From the differences of each of some trials, the commonest first."""
    names = [name for name, _ in Counter(name for each in differences for name in each).most_common()]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(one_line(name, 80) for name in names[:_MOST_NAMED]) + more


def left_out_lines(rows: Iterable[Row]) -> list[str]:
    differences = [row.differs for row in rows if row.left_out]
    if not differences:
        return []
    return [
        f"{counted(len(differences), 'older trial')} left out, which measured something else "
        f"({what_differs(differences)}); the cost includes them, and --all-versions shows them"
    ]
