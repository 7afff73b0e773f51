"""The lines under a report."""

from collections.abc import Sequence

from pytest_lemans.reports.figures import fixed, percent, spent
from pytest_lemans.reports.layout import padded
from pytest_lemans.reports.rows import Row, has_partial_credit
from pytest_lemans.reports.tally import Entrant, Tally, entrant_labels, tally_by_entrant
from pytest_lemans.reports.versions import left_out_lines
from pytest_lemans.text import counted


def summary_lines(rows: Sequence[Row], unreadable: int = 0, uncounted: Sequence[Row] = ()) -> list[str]:
    """The gem's summary, then what it leaves out.

    `uncounted` are tries that a retry or a resume replaced, and trials of older versions. Only their spend counts.
    """
    total = Tally.total(rows, uncounted)
    labelled = _labelled_tallies(tally_by_entrant(rows, uncounted), total)
    show_credit = has_partial_credit(rows)
    lines = [label + _summary(tally, show_credit) for label, tally in labelled]
    if unreadable:
        lines[-1] += f" · {unreadable} unreadable result(s) skipped"
    lines += [label + _rate_with_invalid(tally) for label, tally in labelled if tally.invalid]
    if total.replaced:
        lines.append(f"the cost includes {counted(total.replaced, 'invalid try', 'invalid tries')} since replaced")
    if restarted := sum(row.restarted for row in rows):
        lines.append(f"{counted(restarted, 'scored trial')} replaced by a restart, and only in the cost")
    if any(row.older for row in rows):
        lines.append("the total has the cost of every version, and the trials of the newest")
    return lines + left_out_lines(uncounted)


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
    parts.append(spent(f"${fixed(tally.cost_usd, 4)}", tally.unknown_calls))
    if passes := tally.pass_at_k:
        share = percent(passes.solved_tasks, passes.tasks)
        parts.append(f"pass@{passes.attempts or 'k'} {passes.solved_tasks}/{passes.tasks} tasks ({share})")
    return " · ".join(parts)


def _rate_with_invalid(tally: Tally) -> str:
    rate = percent(tally.solved, tally.trials)
    return f"with invalid trials counted as 0: {tally.solved}/{tally.trials} solved ({rate})"
