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
from pytest_lemans.reports.tally import grouped, mean_of_task_means, task_means, version_name
from pytest_lemans.reports.view import Column, View, figure_column, name_column
from pytest_lemans.results.model import short_model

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


_FIELDS: dict[str, Callable[[Group], CsvValue]] = {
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
        figure_column("invalid", lambda group: group.invalid, figures.number, some_invalid),
        figure_column("credit", lambda group: group.credit, _decimals(2), has_partial_credit(rows)),
        _share_column("features", lambda group: group.features, any(row.features for row in rows)),
        figure_column("time", lambda group: group.duration, figures.duration),
        Column(
            "cost", lambda group: figures.cost_cell(group.known_cost_usd, group.unknown_calls), attrgetter("cost_usd")
        ),
        figure_column("steps", lambda group: group.steps, _decimals(1)),
        figure_column("tokens", lambda group: group.tokens, figures.token_count),
        *(_share_column(name, share, show_features) for name, share in features.items()),
    ]
    fields = {key: _key_field(key) for key in keys} | _FIELDS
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
    return lambda value: figures.number(value, decimals)


def _feature_share(name: str) -> Callable[[Group], Share | None]:
    return lambda group: Share.of(row.features[name] for row in group.rows if row.features and name in row.features)


def _share_column(name: str, share: Callable[[Group], Share | None], shown: bool) -> Column[Group]:
    return Column(name, lambda group: str(share(group) or figures.MISSING), lambda group: _ratio(share(group)), shown)


def _share_field(share: Callable[[Group], Share | None]) -> Callable[[Group], CsvValue]:
    return lambda group: str(known) if (known := share(group)) else None


def _ratio(share: Share | None) -> float | None:
    return share.passed / share.total if share else None
