"""The per-trial report: one line a trial."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytest_lemans.reports import figures
from pytest_lemans.reports.layout import CsvValue, csv_table, markdown_table, text_table
from pytest_lemans.reports.rows import Row, has_partial_credit, in_default_order, with_total_steps
from pytest_lemans.results.encoding import timestamp
from pytest_lemans.results.model import short_model


@dataclass(frozen=True)
class Column:
    name: str
    show: Callable[[Row], str]
    wanted: Callable[[Sequence[Row]], bool] = lambda rows: True


def _progress(row: Row) -> str:
    return figures.MISSING if row.completed_steps is None else f"{row.completed_steps}/{row.total_steps or '?'}"


def _features(row: Row) -> str:
    return f"{sum(row.features.values())}/{len(row.features)}" if row.features else figures.MISSING


def _has_variants(rows: Sequence[Row]) -> bool:
    return any(row.variant for row in rows)


_COLUMNS = (
    Column("task", lambda row: row.task),
    Column("agent", lambda row: row.agent),
    Column("model", lambda row: short_model(row.model)),
    Column("variant", lambda row: row.variant or figures.MISSING, _has_variants),
    Column("reward", lambda row: figures.number(row.reward)),
    Column("credit", lambda row: figures.number(row.credit), has_partial_credit),
    Column("progress", _progress, lambda rows: any(row.completed_steps is not None for row in rows)),
    Column("features", _features, lambda rows: any(row.features for row in rows)),
    Column("outcome", lambda row: row.outcome),
    Column("cost_usd", lambda row: "?" if row.cost_unknown else figures.dollars(row.cost_usd)),
    Column("steps", lambda row: figures.MISSING if row.steps is None else str(row.steps)),
    Column("tokens", lambda row: figures.token_count(row.tokens)),
    Column("duration", lambda row: figures.duration(row.duration)),
    Column("trial", lambda row: row.trial),
)

_CSV_COLUMNS: dict[str, Callable[[Row], CsvValue]] = {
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
    return text_table(_cells(_arranged(rows)))


def trial_markdown(rows: Iterable[Row]) -> str:
    return markdown_table(_cells(_arranged(rows)))


def trial_csv(rows: Iterable[Row]) -> str:
    """Raw values, where the table rounds and shortens."""
    return csv_table(_values(_arranged(rows)))


def _arranged(rows: Iterable[Row]) -> list[Row]:
    return in_default_order(with_total_steps(rows))


def _cells(rows: Sequence[Row]) -> Iterator[list[str]]:
    columns = [column for column in _COLUMNS if column.wanted(rows)]
    yield [column.name for column in columns]
    for row in rows:
        yield [column.show(row) for column in columns]


def _values(rows: Sequence[Row]) -> Iterator[list[CsvValue]]:
    # The gem's header stays as it is for a bench that the gem could run.
    columns = _CSV_COLUMNS | ({"variant": lambda row: row.variant} if _has_variants(rows) else {})
    yield list(columns)
    for row in rows:
        yield [value(row) for value in columns.values()]
