"""`lemans report`: a line for each trial or group, in each format."""

import json
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports import layout
from pytest_lemans.reports.layout import (
    Column,
    CsvValue,
    View,
    csv_table,
    dollars,
    figure_column,
    markdown_block,
    markdown_table,
    name_column,
    text_table,
)
from pytest_lemans.reports.rows import (
    Filters,
    Row,
    common_features,
    has_partial_credit,
    in_default_order,
    left_out_lines,
    read_rows,
    with_total_steps,
)
from pytest_lemans.reports.summary import (
    Tally,
    figures_by_entrant,
    grouped,
    mean_of_task_means,
    summary_lines,
    task_means,
    version_name,
)
from pytest_lemans.results.files import timestamp
from pytest_lemans.results.ledger import LEDGER
from pytest_lemans.results.model import FORMAT, short_model
from pytest_lemans.results.store import Unreadable
from pytest_lemans.text import one_line

# The per-trial report: one line a trial.

_TRIAL_FIELDS: dict[str, Callable[[Row], CsvValue]] = {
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
        figure_column("reward", lambda row: row.reward, layout.number),
        figure_column("credit", lambda row: row.credit, layout.number, has_partial_credit(rows)),
        Column("progress", _progress, _share_of_steps, any(row.completed_steps is not None for row in rows)),
        Column("features", _features, _share_of_features, any(row.features for row in rows)),
        name_column("outcome", lambda row: row.outcome),
        Column("cost_usd", _cost, lambda row: row.cost_usd),
        Column("steps", lambda row: layout.MISSING if row.steps is None else str(row.steps), lambda row: row.steps),
        figure_column("tokens", lambda row: row.tokens, layout.token_count),
        figure_column("duration", lambda row: row.duration, layout.duration),
        *features,
        name_column("trial", lambda row: row.trial),
    ]
    fields = _TRIAL_FIELDS | {column.name: column.rank for column in features if show_features}
    # The gem's header stays as it is for a bench that the gem could run.
    if has_variants:
        fields["variant"] = lambda row: row.variant
    if has_older:
        fields["version"] = lambda row: version_name(row.older)
    if any(row.unknown_calls for row in rows):
        fields |= {"known_cost_usd": lambda row: row.known_cost_usd, "unknown_calls": lambda row: row.unknown_calls}
    return View(rows, columns, fields)


def _cost(row: Row) -> str:
    return layout.cost_cell(row.known_cost_usd if row.unknown_calls else row.cost_usd, row.unknown_calls)


def _progress(row: Row) -> str:
    return layout.MISSING if row.completed_steps is None else f"{row.completed_steps}/{row.total_steps or '?'}"


def _share_of_steps(row: Row) -> float | None:
    return row.completed_steps / row.total_steps if row.completed_steps is not None and row.total_steps else None


def _features(row: Row) -> str:
    return f"{sum(row.features.values())}/{len(row.features)}" if row.features else layout.MISSING


def _share_of_features(row: Row) -> float | None:
    return sum(row.features.values()) / len(row.features) if row.features else None


def _feature_column(name: str, shown: bool) -> Column[Row]:
    marks = {True: "✓", False: "✗", None: layout.MISSING}

    def passed(row: Row) -> bool | None:
        return row.features.get(name) if row.features else None

    return Column(f"feat:{name}", lambda row: marks[passed(row)], passed, shown)


# The aggregated report: one line a group of trials.

_KEYS = ("task", "agent", "model", "variant")


class Share(NamedTuple):
    passed: int
    total: int

    @classmethod
    def of(cls, verdicts: Iterable[bool]) -> "Share | None":
        known = list(verdicts)
        return cls(sum(known), len(known)) if known else None

    def __str__(self) -> str:
        return f"{self.passed}/{self.total}"


@dataclass(frozen=True, slots=True)
class Group:
    key: Mapping[str, str | None]
    rows: Sequence[Row]
    score: Share
    """Of the scored trials."""
    credit: float | None
    features: Share | None
    duration: float | None
    known_cost_usd: float | None
    unknown_calls: int
    steps: float | None
    tokens: float | None

    @classmethod
    def of(cls, keys: Sequence[str], rows: Sequence[Row]) -> Self:
        rows = [row for row in rows if not row.restarted]
        durations = task_means(rows, attrgetter("duration"))
        return cls(
            key={key: _name(rows[0], key) for key in keys},
            rows=rows,
            score=Share(sum(row.solved for row in rows), sum(row.scored for row in rows)),
            credit=mean_of_task_means(rows, attrgetter("credit")),
            features=Share.of(passed for row in rows if row.features for passed in row.features.values()),
            duration=statistics.median(durations) if durations else None,
            known_cost_usd=mean_of_task_means(
                rows, lambda row: row.known_cost_usd if row.unknown_calls else row.cost_usd
            ),
            unknown_calls=sum(row.unknown_calls for row in rows),
            steps=mean_of_task_means(rows, attrgetter("steps")),
            tokens=mean_of_task_means(rows, attrgetter("tokens")),
        )

    @property
    def cost_usd(self) -> float | None:
        return None if self.unknown_calls else self.known_cost_usd

    @property
    def invalid(self) -> int:
        return len(self.rows) - self.score.total


_GROUP_FIELDS: dict[str, Callable[[Group], CsvValue]] = {
    "solved": lambda group: group.score.passed,
    "attempts": lambda group: len(group.rows),
    "credit": lambda group: group.credit,
    "features_passed": lambda group: group.features.passed if group.features else None,
    "features_total": lambda group: group.features.total if group.features else None,
    "duration": lambda group: group.duration,
    "cost_usd": lambda group: group.cost_usd,
    "steps": lambda group: group.steps,
    "tokens": lambda group: group.tokens,
}


def parse_keys(spec: str) -> list[str]:
    keys = spec.split("-")
    if not set(keys) <= set(_KEYS) or len(set(keys)) < len(keys):
        raise ConfigError(
            f"--aggregate: cannot group by {spec!r}; join distinct names of {', '.join(_KEYS)} with -, as in "
            "task-model. A runs directory goes before -A."
        )
    return keys


def aggregate_view(rows: Sequence[Row], keys: Sequence[str], show_features: bool = False) -> View[Group]:
    keys = _kept_apart(rows, keys)
    groups = [Group.of(keys, members) for members in _lines(rows, keys)]
    some_invalid = any(group.invalid for group in groups)
    groups.sort(key=lambda group: [value or "" for value in group.key.values()])
    features = {f"feat:{name}": _feature_share(name) for name in common_features(rows)}
    columns: list[Column[Group]] = [
        *map(_key_column, keys),
        Column("score", lambda group: str(group.score), _score_rank),
        figure_column("invalid", lambda group: group.invalid, layout.number, some_invalid),
        figure_column("credit", lambda group: group.credit, _decimals(2), has_partial_credit(rows)),
        _share_column("features", lambda group: group.features, any(row.features for row in rows)),
        figure_column("time", lambda group: group.duration, layout.duration),
        Column(
            "cost", lambda group: layout.cost_cell(group.known_cost_usd, group.unknown_calls), attrgetter("cost_usd")
        ),
        figure_column("steps", lambda group: group.steps, _decimals(1)),
        figure_column("tokens", lambda group: group.tokens, layout.token_count),
        *(_share_column(name, share, show_features) for name, share in features.items()),
    ]
    fields = {key: _key_field(key) for key in keys} | _GROUP_FIELDS
    fields |= {name: _share_field(share) for name, share in features.items() if show_features}
    if some_invalid:
        fields["invalid"] = attrgetter("invalid")
    if any(group.unknown_calls for group in groups):
        fields |= {name: attrgetter(name) for name in ("known_cost_usd", "unknown_calls")}
    return View(groups, columns, fields)


def _kept_apart(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """With the further keys that it takes: a line that averages two agents, variants or versions describes neither."""
    keys = list(keys)
    for key in ("agent", "variant", "version"):
        if len(_lines(rows, [*keys, key])) > len(_lines(rows, keys)):
            keys.append(key)
    return keys


def _lines(rows: Sequence[Row], keys: Sequence[str]) -> list[list[Row]]:
    return list(grouped(rows, attrgetter(*("older" if key == "version" else key for key in keys))).values())


def _name(row: Row, key: str) -> str | None:
    return version_name(row.older) if key == "version" else getattr(row, key)


def _score_rank(group: Group) -> tuple[float, int] | None:
    return (group.score.passed / group.score.total, group.score.total) if group.score.total else None


def _key_field(key: str) -> Callable[[Group], CsvValue]:
    return lambda group: group.key[key]


def _key_column(key: str) -> Column[Group]:
    return name_column(key, lambda group: short_model(group.key[key]) if key == "model" else group.key[key])


def _decimals(decimals: int) -> Callable[[float | None], str]:
    return lambda value: layout.number(value, decimals)


def _feature_share(name: str) -> Callable[[Group], Share | None]:
    return lambda group: Share.of(row.features[name] for row in group.rows if row.features and name in row.features)


def _share_column(name: str, share: Callable[[Group], Share | None], shown: bool) -> Column[Group]:
    return Column(name, lambda group: str(share(group) or layout.MISSING), lambda group: _ratio(share(group)), shown)


def _share_field(share: Callable[[Group], Share | None]) -> Callable[[Group], CsvValue]:
    return lambda group: str(known) if (known := share(group)) else None


def _ratio(share: Share | None) -> float | None:
    return share.passed / share.total if share else None


# A whole report in each of its formats.


@dataclass(frozen=True)
class Report:
    view: View[Any]
    rows: Sequence[Row]
    unreadable: Sequence[Unreadable]
    left_out: Sequence[Row]
    warnings: Sequence[str] = ()

    def table(self, colour: bool) -> str:
        lines = summary_lines(self.rows, self.unreadable, self.left_out)
        if colour and not all(row.scored for row in self.rows):
            lines = [f"\x1b[31m{line}\x1b[0m" for line in lines]
        return "\n".join([text_table(self.view.cells()), "", *lines, *self.notes(), ""])

    def markdown(self) -> str:
        lines = [*summary_lines(self.rows, self.unreadable, self.left_out), *self.notes()]
        return f"{markdown_table(self.view.cells())}\n\n{markdown_block(lines)}\n"

    def csv(self) -> str:
        return csv_table(self.view.values())

    def json(self) -> str:
        fields = self.view.fields.items()
        groups = figures_by_entrant(self.rows, self.left_out)
        document = {
            "format": FORMAT,
            "summary": Tally.total(self.rows, self.left_out, self.unreadable).figures() | {"groups": groups},
            "warnings": [*left_out_lines(self.left_out), *self.warnings],
            "unreadable": [asdict(found) | {"path": str(found.path)} for found in self.unreadable],
            "rows": [{name: value(line) for name, value in fields} for line in self.view.lines],
        }
        # In ASCII, so that nothing in it can act on a terminal.
        return json.dumps(document) + "\n"

    def notes(self) -> list[str]:
        return [*self.warnings, *unreadable_lines(self.unreadable)]


def unreadable_lines(unreadable: Sequence[Unreadable]) -> list[str]:
    return [
        f"unreadable: {one_line(str(found.path), 1000)}: {found.reason}"
        + (f"; its {LEDGER} holds {dollars(found.known_cost_usd)}" if found.known_cost_usd else "")
        for found in unreadable
    ]


def print_report(runs: Path, tasks: Collection[str] = ()) -> int:
    """What a command that has changed a runs directory ends with. Returns the number of its trials."""
    rows, unreadable, left_out = read_rows([runs] if runs.is_dir() else [], Filters(tasks=tasks))
    if rows:
        print("", trial_table(rows), "", *summary_lines(rows, unreadable, left_out), sep="\n", flush=True)
    return len(rows)
