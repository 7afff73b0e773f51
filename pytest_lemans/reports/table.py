"""The per-trial report: one line a trial."""

from collections.abc import Callable, Iterable, Sequence

from pytest_lemans.reports import figures
from pytest_lemans.reports.layout import CsvValue, csv_table, markdown_table, text_table
from pytest_lemans.reports.rows import Row, common_features, has_partial_credit, in_default_order, with_total_steps
from pytest_lemans.reports.tally import version_name
from pytest_lemans.reports.view import Column, View, figure_column, name_column
from pytest_lemans.results.encoding import timestamp
from pytest_lemans.results.model import short_model

_FIELDS: dict[str, Callable[[Row], CsvValue]] = {
    "task": lambda row: row.task,
    "agent": lambda row: row.agent,
    "model": lambda row: row.model,
    "reward": lambda row: row.reward,
    "credit": lambda row: row.credit,
    "completed_steps": lambda row: row.completed_steps,
    "total_steps": lambda row: row.total_steps,
    "features_passed": lambda row: sum(row.features.values()) if row.features else None,
    "features_total": lambda row: len(row.features) if row.features else None,
    "outcome": lambda row: row.outcome,
    "scored": lambda row: row.scored,
    "cost_usd": lambda row: row.cost_usd,
    "steps": lambda row: row.steps,
    "tokens": lambda row: row.tokens,
    "duration": lambda row: row.duration,
    "started_at": lambda row: timestamp(row.started_at, "seconds") if row.started_at else None,
    "trial": lambda row: row.trial,
    "tags": lambda row: " ".join(row.tags),
    "detail": lambda row: row.detail,
}


def trial_table(rows: Iterable[Row]) -> str:
    return text_table(_default_view(rows).cells())


def trial_markdown(rows: Iterable[Row]) -> str:
    return markdown_table(_default_view(rows).cells())


def trial_csv(rows: Iterable[Row]) -> str:
    return csv_table(_default_view(rows).values())


def _default_view(rows: Iterable[Row]) -> View[Row]:
    return trial_view(in_default_order(with_total_steps(rows)))


def trial_view(rows: Sequence[Row], show_features: bool = False) -> View[Row]:
    has_variants = any(row.variant for row in rows)
    has_older = any(row.older for row in rows)
    features = [_feature_column(name, show_features) for name in common_features(rows)]
    columns: list[Column[Row]] = [
        name_column("task", lambda row: row.task),
        name_column("agent", lambda row: row.agent),
        name_column("model", lambda row: short_model(row.model)),
        name_column("variant", lambda row: row.variant, has_variants),
        name_column("version", lambda row: version_name(row.older), has_older),
        figure_column("reward", lambda row: row.reward, figures.number),
        figure_column("credit", lambda row: row.credit, figures.number, has_partial_credit(rows)),
        Column("progress", _progress, _share_of_steps, any(row.completed_steps is not None for row in rows)),
        Column("features", _features, _share_of_features, any(row.features for row in rows)),
        name_column("outcome", lambda row: row.outcome),
        Column("cost_usd", _cost, lambda row: row.cost_usd),
        Column("steps", lambda row: figures.MISSING if row.steps is None else str(row.steps), lambda row: row.steps),
        figure_column("tokens", lambda row: row.tokens, figures.token_count),
        figure_column("duration", lambda row: row.duration, figures.duration),
        *features,
        name_column("trial", lambda row: row.trial),
    ]
    fields = _FIELDS | {column.name: column.rank for column in features if show_features}
    # The gem's header stays as it is for a bench that the gem could run.
    if has_variants:
        fields["variant"] = lambda row: row.variant
    if has_older:
        fields["version"] = lambda row: version_name(row.older)
    if any(row.unknown_calls for row in rows):
        fields |= {"known_cost_usd": lambda row: row.known_cost_usd, "unknown_calls": lambda row: row.unknown_calls}
    return View(rows, columns, fields)


def _cost(row: Row) -> str:
    return figures.cost_cell(row.known_cost_usd if row.unknown_calls else row.cost_usd, row.unknown_calls)


def _progress(row: Row) -> str:
    return figures.MISSING if row.completed_steps is None else f"{row.completed_steps}/{row.total_steps or '?'}"


def _share_of_steps(row: Row) -> float | None:
    return row.completed_steps / row.total_steps if row.completed_steps is not None and row.total_steps else None


def _features(row: Row) -> str:
    return f"{sum(row.features.values())}/{len(row.features)}" if row.features else figures.MISSING


def _share_of_features(row: Row) -> float | None:
    return sum(row.features.values()) / len(row.features) if row.features else None


def _feature_column(name: str, shown: bool) -> Column[Row]:
    marks = {True: "✓", False: "✗", None: figures.MISSING}

    def passed(row: Row) -> bool | None:
        return row.features.get(name) if row.features else None

    return Column(f"feat:{name}", lambda row: marks[passed(row)], passed, shown)
