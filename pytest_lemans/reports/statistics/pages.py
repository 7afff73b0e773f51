"""Shows the statistics as text, Markdown, CSV and JSON."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pytest_lemans.reports.layout import (
    MISSING,
    CsvValue,
    cost_cell,
    csv_table,
    dollars,
    duration,
    fixed,
    markdown_block,
    markdown_table,
    text_table,
)
from pytest_lemans.reports.statistics.compare import Comparison, Contender
from pytest_lemans.reports.statistics.estimates import FEWEST_DECISIVE_TASKS, Difference, Estimate
from pytest_lemans.reports.statistics.leaderboard import Leaderboard, Standing, TaskBoard, TaskStanding
from pytest_lemans.reports.summary import version_name
from pytest_lemans.results.model import REFERENCE_AGENTS, short_model
from pytest_lemans.text import counted, one_line

_MOST_CHECKS_NAMED = 10


@dataclass(frozen=True)
class Page:
    tables: list[list[list[str]]]
    """Each starts with its header, and is left out if that is all."""
    warnings: list[str]
    notes: list[str] = field(default_factory=list)

    def show(self, *, markdown: bool) -> str:
        parts = [(markdown_table if markdown else text_table)(table) for table in self.tables if table[1:]]
        if lines := [*(f"warning: {warning}" for warning in self.warnings), *self.notes]:
            parts.append(markdown_block(lines) if markdown else "\n".join(lines))
        return "\n\n".join(parts)


def as_json(value: Leaderboard | TaskBoard | Comparison, **more: object) -> str:
    return json.dumps({"format": 1, **asdict(value), **more}, indent=2)


def as_csv(board: Leaderboard | TaskBoard) -> str:
    if isinstance(board, Leaderboard):
        records = [_standing_record(each) | {"k": board.k, "tasks": board.tasks} for each in board.standings]
    else:
        records = [_task_record(task) for task in board.tasks]
    return csv_table([list(records[0]), *(list(record.values()) for record in records)])


def _standing_record(standing: Standing) -> dict[str, CsvValue]:
    record: dict[str, CsvValue] = {}
    for name, value in asdict(standing).items():
        if name in ("solve_rate", "credit"):
            ends = value or {}
            record |= {name: ends.get("value"), f"{name}_low": ends.get("low"), f"{name}_high": ends.get("high")}
        else:
            record[name] = value
    return record


def _task_record(task: TaskStanding) -> dict[str, Any]:
    record = asdict(task) | {"always_passed": len(task.always_passed), "never_passed": len(task.never_passed)}
    del record["solve_rates"]
    return record


def _rate(value: float | None) -> str:
    return MISSING if value is None else f"{fixed(100 * value, 1)}%"


def _credit(value: float) -> str:
    return fixed(value, 2)


def _signed(value: float, decimals: int) -> str:
    return ("-" if value < 0 else "+" if value else "") + fixed(abs(value), decimals)


def _points(value: float) -> str:
    return _signed(100 * value, 1)


def _ranged(estimate: Estimate | Difference | None, show: Callable[[float], str]) -> str:
    return f"{show(estimate.value)} ({show(estimate.low)} to {show(estimate.high)})" if estimate else MISSING


def leaderboard_page(board: Leaderboard) -> Page:
    standings, k = board.standings, board.k
    short = [short_model(model) for model in {each.model for each in standings}]

    def model(each: Standing) -> str:
        if not each.model or each.agent in REFERENCE_AGENTS:
            return MISSING
        return each.model if short.count(short_model(each.model)) > 1 else short_model(each.model)

    def over_k(each: Standing, value: float | None) -> str:
        partly = 0 < each.tasks_with_k < each.scored_tasks
        return _rate(value) + (f" ({counted(each.tasks_with_k, 'task')})" if partly else "")

    columns: list[tuple[str, bool, Callable[[Standing], str]]] = [
        ("rank", True, lambda each: str(each.rank or MISSING)),
        ("agent", True, lambda each: each.agent),
        ("model", True, model),
        ("variant", any(each.variant for each in standings), lambda each: each.variant or MISSING),
        ("version", any(each.older for each in standings), lambda each: version_name(each.older)),
        ("solved (95% CI)", True, lambda each: _ranged(each.solve_rate, _rate)),
        ("credit (95% CI)", True, lambda each: _ranged(each.credit, _credit)),
        (f"pass@{k}", k > 1, lambda each: over_k(each, each.pass_at_k)),
        (f"pass^{k}", k > 1, lambda each: over_k(each, each.pass_all_k)),
        ("invalid as 0", True, lambda each: _rate(each.solve_rate_with_invalid)),
        ("tasks", True, lambda each: f"{each.scored_tasks}/{max(board.tasks, each.scored_tasks)}"),
        ("scored", True, lambda each: f"{each.trials - each.invalid}/{each.trials}"),
        ("cost/solve", True, _cost_per_solve),
        ("time/trial", True, lambda each: duration(each.seconds_per_trial)),
    ]
    shown = {name: show for name, wanted, show in columns if wanted}
    return Page([[list(shown), *([show(each) for show in shown.values()] for each in standings)]], board.warnings)


def _cost_per_solve(standing: Standing) -> str:
    exact = standing.cost_per_solve_usd is not None
    return cost_cell(standing.known_cost_per_solve_usd, 0 if exact else standing.unknown_calls)


def task_page(board: TaskBoard) -> Page:
    tasks = [["task", "solved", "solved by", "models", "scored", "checks", "always passed", "never passed"]]
    checks = [["task", "passed by", "check"]]
    for each in board.tasks:
        counts = each.checks, len(each.always_passed), len(each.never_passed)
        tasks.append(
            [each.task, _rate(each.solve_rate), each.solved_by or MISSING, str(each.models)]
            + [f"{each.trials - each.invalid}/{each.trials}"]
            + [str(count) if each.trials_with_checks else MISSING for count in counts]
        )
        for word, names in (("none", each.never_passed), ("all", each.always_passed)):
            shown = names[:_MOST_CHECKS_NAMED]
            if len(names) > len(shown):
                shown.append(f"and {len(names) - len(shown)} more (see --format json)")
            checks += [[each.task, f"{word} of {counted(each.trials_with_checks, 'trial')}", name] for name in shown]
    return Page([tasks, checks], board.warnings)


def comparison_page(comparison: Comparison, closing: Sequence[str] = ()) -> Page:
    sides = [["side", "name", "agent", "model", "solved (95% CI)", "credit (95% CI)", "scored", "cost/trial"]]
    sides += [[letter, *_side_cells(side)] for letter, side in (("A", comparison.a), ("B", comparison.b))]
    changes = [["B - A", "change (95% CI)", "p-value"]]
    if rate := comparison.solve_rate:
        changes.append(["solved", f"{_ranged(rate, _points)} points", _p_value(rate)])
        if credit := comparison.credit:
            changes.append(["credit", _ranged(credit, lambda value: _signed(value, 3)), _p_value(credit)])
        changes.append(["cost/trial", _cost_change(comparison), MISSING])
    flips = [["flipped task", "A", "B", "change"]]
    for flip in comparison.flipped:
        before, after = f"{flip.solved_a}/{flip.scored_a}", f"{flip.solved_b}/{flip.scored_b}"
        flips.append([flip.task, before, after, "better" if flip.change > 0 else "worse"])
    return Page([sides, changes, flips], comparison.warnings, [_verdict(comparison), *closing])


def _side_cells(side: Contender) -> list[str]:
    used = side.model and side.agent not in REFERENCE_AGENTS
    model = "+".join(filter(None, [short_model(side.model) if used else None, side.variant])) or MISSING
    cost = cost_cell(side.known_cost_per_trial_usd, side.unknown_calls)
    estimates = _ranged(side.solve_rate, _rate), _ranged(side.credit, _credit)
    return [side.name, side.agent or MISSING, model, *estimates, f"{side.trials - side.invalid}/{side.trials}", cost]


def _p_value(difference: Difference) -> str:
    shown = "under 0.0001" if difference.p_value < 0.0001 else fixed(difference.p_value, 4)
    return shown if difference.exact else f"{shown} (approximate)"


def _cost_change(comparison: Comparison) -> str:
    change, before = comparison.cost_change_usd, comparison.a.cost_per_trial_usd
    if change is None:
        return "?"
    change = round(change, 9)
    amount = ("-" if change < 0 else "+" if change else "") + dollars(abs(change))
    return f"{amount} ({_signed(100 * change / before, 0)}%)" if before else amount


def _verdict(comparison: Comparison) -> str:
    a, b = f"A ({one_line(comparison.a.name)})", f"B ({one_line(comparison.b.name)})"
    tasks, flipped = counted(comparison.common_tasks, "common task"), len(comparison.flipped)
    needed = f"it takes at least {FEWEST_DECISIVE_TASKS}"
    if comparison.verdict == "too_few_tasks":
        return f"verdict: too few tasks to tell: {tasks}, and {needed}"
    if comparison.verdict == "no_clear_difference":
        why = f", and {needed} flips to show one" if flipped < FEWEST_DECISIVE_TASKS else ""
        return f"verdict: no clear difference: {flipped} of {tasks} flipped{why}"
    return f"verdict: {b} is {comparison.verdict} than {a} over {tasks}"
