"""The list of trials. Its rows travel as JSON, a column at a time, and the browser draws a page of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from pytest_lemans.reports.figures import MISSING
from pytest_lemans.reports.rows import Row, with_total_steps
from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.reports.table import trial_view
from pytest_lemans.reports.view import Column
from pytest_lemans.text import printable
from pytest_lemans.viewer.catalogue import Listing
from pytest_lemans.viewer.flags import Flagger
from pytest_lemans.viewer.rendering import Site, render

_SORT_KEYS = {"reward": "score", "cost_usd": "cost"}
_STARTED = Column[Row](
    "time",
    lambda row: "" if row.started_at else MISSING,  # the browser shows the rank, in its own time zone
    lambda row: row.started_at.timestamp() if row.started_at else None,
)


def trials_page(listing: Listing, site: Site) -> str:
    rows = with_total_steps(entry.row for entry in listing.entries)
    columns = [column for column in trial_view(rows).columns if not column.name.startswith("feat:")]
    columns.insert(-1, _STARTED)
    table = {
        "keys": [entry.key for entry in listing.entries],
        "models": _names(row.model for row in rows),
        "grades": [row.grade for row in rows],
        "columns": [_column(column, rows) for column in columns],
        # A server works them out only when the page asks, and scores alone have none.
        "flags": None if site.live or site.scores_only else Flagger().flags(listing),
    }
    # What differs is named by its setting.
    left_out = [replace(row, differs=("not shown here",)) if site.scores_only else row for row in listing.left_out]
    return render(
        "trials.html",
        site,
        page="trials",
        table=table,
        summary=summary_lines(rows, len(listing.unreadable), left_out) if rows else [],
        unreadable=listing.unreadable,
    )


def list_link(**filters: str | None) -> str:
    """The list, narrowed to these exact names. None selects the trials that have no such name."""
    return "trials.html?" + urlencode(dict(zip(filters, _names(filters.values()), strict=True)))


def _column(column: Column[Row], rows: Sequence[Row]) -> dict[str, Any]:
    figures = column.high_first
    return {
        "key": _SORT_KEYS.get(column.name, column.name),
        "shown": column.shown,
        "cells": list(map(column.show, rows)) if figures else _names(map(column.show, rows)),
        "ranks": list(map(column.rank, rows)) if figures else None,
    }


def _names(names: Iterable[str | None]) -> list[str]:
    return [MISSING if not name else name if name.isprintable() else printable(name) for name in names]
