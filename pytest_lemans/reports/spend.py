"""What a set of trials cost. A restart's figure includes spend of its source, which must count only once."""

import math
from collections.abc import Sequence

from pytest_lemans.reports.rows import Row


def known_spend(rows: Sequence[Row]) -> float:
    """What each trial paid itself, and what was inherited from a source that is not here to state it."""
    sources = {row.inheritance.source for row in rows if row.inheritance}
    stated = {row.trial: row.known_cost_usd for row in rows if row.trial in sources} if sources else {}
    paid = []
    inherited_from: dict[str, float] = {}
    for row in rows:
        cost = row.known_cost_usd
        if inheritance := row.inheritance:
            source, inherited = inheritance.source, inheritance.cost_usd
            if inheritance.all_of_source:
                inherited = max(inherited, min(cost, stated.get(source, 0)))
            # Restarts of one source each inherit a beginning of its spend, so the longest holds the others.
            inherited_from[source] = max(inherited, inherited_from.get(source, 0))
            cost = max(cost - inherited, 0)
        paid.append(cost)
    unstated = (max(inherited - stated.get(source, 0), 0) for source, inherited in inherited_from.items())
    return math.fsum([*paid, *unstated])
