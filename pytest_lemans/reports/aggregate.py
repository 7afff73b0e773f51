"""The aggregated report: one line a group of trials."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Self

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports import figures
from pytest_lemans.reports.layout import CsvValue
from pytest_lemans.reports.rows import Row, common_features, has_partial_credit
from pytest_lemans.reports.tally import grouped, mean_of_task_means, task_means
from pytest_lemans.reports.view import Column, View, figure_column, name_column
from pytest_lemans.results.model import short_model
from pytest_lemans.text import one_line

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
    credit: float | None
    features: Share | None
    duration: float | None
    cost_usd: float | None
    steps: float | None
    tokens: float | None

    @classmethod
    def of(cls, keys: Sequence[str], rows: Sequence[Row]) -> Self:
        durations = task_means(rows, attrgetter("duration"))
        return cls(
            key={key: getattr(rows[0], key) for key in keys},
            rows=rows,
            score=Share(sum(row.solved for row in rows), len(rows)),
            credit=mean_of_task_means(rows, attrgetter("credit")),
            features=Share.of(passed for row in rows if row.features for passed in row.features.values()),
            duration=statistics.median(durations) if durations else None,
            cost_usd=mean_of_task_means(rows, attrgetter("cost_usd")),
            steps=mean_of_task_means(rows, attrgetter("steps")),
            tokens=mean_of_task_means(rows, attrgetter("tokens")),
        )


_FIELDS: dict[str, Callable[[Group], CsvValue]] = {
    "solved": lambda group: group.score.passed,
    "attempts": lambda group: group.score.total,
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
    groups = [Group.of(keys, members) for members in grouped(rows, attrgetter(*keys)).values()]
    groups.sort(key=lambda group: [value or "" for value in group.key.values()])
    features = {f"feat:{name}": _feature_share(name) for name in common_features(rows)}
    columns: list[Column[Group]] = [
        *map(_key_column, keys),
        Column("score", lambda group: str(group.score), lambda group: (_ratio(group.score), group.score.total)),
        figure_column("credit", lambda group: group.credit, _decimals(2), has_partial_credit(rows)),
        _share_column("features", lambda group: group.features, any(row.features for row in rows)),
        figure_column("time", lambda group: group.duration, figures.duration),
        Column("cost", _cost, lambda group: group.cost_usd),
        figure_column("steps", lambda group: group.steps, _decimals(1)),
        figure_column("tokens", lambda group: group.tokens, figures.token_count),
        *(_share_column(name, share, show_features) for name, share in features.items()),
    ]
    fields = {key: _key_field(key) for key in keys} | _FIELDS
    fields |= {name: _share_field(share) for name, share in features.items() if show_features}
    return View(groups, columns, fields)


def pooling_warnings(groups: Sequence[Group]) -> list[str]:
    """A line that averages two agents, or two variants, describes neither."""
    warnings = []
    for key in ("agent", "variant"):
        mixed = [names for group in groups if len(names := set(map(attrgetter(key), group.rows))) > 1]
        if mixed:
            listed = one_line(", ".join(sorted(name or "(none)" for name in set().union(*mixed))))
            spec = "-".join([*groups[0].key, key])
            lines = figures.counted(len(mixed), "line pools", "lines pool")
            warnings.append(f"warning: {lines} different {key}s ({listed}); -A {spec} keeps them apart")
    return warnings


def _key_field(key: str) -> Callable[[Group], CsvValue]:
    return lambda group: group.key[key]


def _key_column(key: str) -> Column[Group]:
    return name_column(key, lambda group: short_model(group.key[key]) if key == "model" else group.key[key])


def _decimals(decimals: int) -> Callable[[float | None], str]:
    return lambda value: figures.number(value, decimals)


def _cost(group: Group) -> str:
    unknown = group.cost_usd is None and any(row.cost_unknown for row in group.rows)
    return "?" if unknown else figures.dollars(group.cost_usd)


def _feature_share(name: str) -> Callable[[Group], Share | None]:
    return lambda group: Share.of(row.features[name] for row in group.rows if row.features and name in row.features)


def _share_column(name: str, share: Callable[[Group], Share | None], shown: bool) -> Column[Group]:
    return Column(name, lambda group: str(share(group) or figures.MISSING), lambda group: _ratio(share(group)), shown)


def _share_field(share: Callable[[Group], Share | None]) -> Callable[[Group], CsvValue]:
    return lambda group: str(known) if (known := share(group)) else None


def _ratio(share: Share | None) -> float | None:
    return share.passed / share.total if share else None
