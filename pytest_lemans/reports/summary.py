"""The lines under a report."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from pytest_lemans.reports.figures import counted, fixed, percent
from pytest_lemans.reports.layout import padded
from pytest_lemans.reports.rows import Row, has_partial_credit
from pytest_lemans.reports.tally import Entrant, Tally, entrant_labels, tally_by_entrant
from pytest_lemans.text import one_line

_MOST_TASKS_NAMED = 5


def summary_lines(rows: Sequence[Row], unreadable: int = 0, superseded: Sequence[Row] = ()) -> list[str]:
    """The gem's summary, then whatever a reader must know before trusting it.

    `superseded` are invalid tries that a retry or a resume replaced. Only their spend counts.
    """
    total = Tally.of(rows, superseded)
    labelled = _labelled_tallies(tally_by_entrant(rows, superseded), total)
    show_credit = has_partial_credit(rows)
    lines = [label + _summary(tally, show_credit) for label, tally in labelled]
    if unreadable:
        lines[-1] += f" · {unreadable} unreadable result(s) skipped"
    lines += [label + _rate_with_invalid(tally) for label, tally in labelled if tally.invalid]
    if superseded:
        lines.append(f"the cost includes {counted(len(superseded), 'invalid try', 'invalid tries')} since replaced")
    return lines + caveats(rows, superseded)


def caveats(rows: Sequence[Row], superseded: Sequence[Row] = ()) -> list[str]:
    unknown = sum(row.cost_unknown for row in (*rows, *superseded))
    lines = [f"warning: the spend of {counted(unknown, 'trial')} is unknown, and not in the cost"] if unknown else []
    return lines + _mixed_digest_warnings(rows)


def _labelled_tallies(tallies: dict[Entrant, Tally], total: Tally) -> list[tuple[str, Tally]]:
    if len(tallies) <= 1:
        return [("", total)]
    named = sorted(zip(entrant_labels(tallies), tallies.values(), strict=True), key=lambda pair: pair[0])
    named.append(("total", total))
    labels = padded([label for label, _ in named])
    return [(f"{label}  ", tally) for label, (_, tally) in zip(labels, named, strict=True)]


def _summary(tally: Tally, show_credit: bool) -> str:
    rate = f" ({percent(tally.solved, tally.scored)})" if tally.scored else ""
    parts = [f"{tally.trials} trials: {tally.scored} scored, {tally.invalid} invalid, {tally.solved} solved{rate}"]
    if show_credit and tally.credit is not None:
        parts.append(f"credit {fixed(tally.credit, 2)}")
    parts.append(_cost(tally))
    if passes := tally.pass_at_k:
        share = percent(passes.solved_tasks, passes.tasks)
        parts.append(f"pass@{passes.attempts or 'k'} {passes.solved_tasks}/{passes.tasks} tasks ({share})")
    return " · ".join(parts)


def _cost(tally: Tally) -> str:
    known = f"${fixed(tally.cost_usd, 4)}"
    if not tally.unknown_costs:
        return known
    return f"{known} + unknown" if tally.cost_usd else "cost unknown"


def _rate_with_invalid(tally: Tally) -> str:
    rate = percent(tally.solved, tally.trials)
    return f"with invalid trials counted as 0: {tally.solved}/{tally.trials} solved ({rate})"


def _mixed_digest_warnings(rows: Sequence[Row]) -> list[str]:
    mixed = {
        "task_digest": _mixed_tasks(rows, "task_digest"),
        "profile_digest": _mixed_tasks(rows, "profile_digest"),
        # Settings name the agent and the model, so they differ between entrants by design.
        "settings_digest": _mixed_tasks(rows, "settings_digest", *Entrant._fields),
    }
    return [
        f"warning: mixed {digest}, so these tasks' trials did not all measure the same thing: {_listed(tasks)}"
        for digest, tasks in mixed.items()
        if tasks
    ]


def _mixed_tasks(rows: Sequence[Row], digest: str, *within: str) -> list[str]:
    distinct = set(map(attrgetter(digest, "task", *within), rows))
    counts = Counter(values[1:] for values in distinct if values[0])
    return sorted({group[0] for group, count in counts.items() if count > 1})


def _listed(tasks: Sequence[str]) -> str:
    named = ", ".join(one_line(task) for task in tasks[:_MOST_TASKS_NAMED])
    return named if len(tasks) <= _MOST_TASKS_NAMED else f"{named} and {len(tasks) - _MOST_TASKS_NAMED} more"
