"""List the orchestrators, newest first."""

from __future__ import annotations

import argparse
import sys
import time
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import fleet, layout, vault

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.daytona.service import Service

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


class _Row(NamedTuple):
    run: str
    status: str
    started: datetime | None
    sandbox: str
    id: str


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{__doc__}\n\nA run is `stale` if its sandbox stopped, or went, before the run ended."
    parser.add_argument("--history", action="store_true", help="add the runs that only the vault still knows")
    parser.add_argument("--running", action="store_true", help="only runs that are going")
    parser.add_argument("--complete", action="store_true", help="only runs that are not going, stale ones included")
    parser.add_argument(
        "-W", "--watch", nargs="?", const="5s", metavar="INTERVAL", help="refresh until nothing is running (5s)"
    )


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.sandboxes.daytona.service import Service

    interval = _interval(options)
    service = Service.connect()
    while True:
        rows = _rows(service, options)
        if interval and sys.stdout.isatty():
            print(_CLEAR_SCREEN, end="")
        print(_table(rows, options), flush=True)
        if not interval or all(row.status != layout.RUNNING for row in rows):
            return 0
        time.sleep(interval)
        print()


def _interval(options: argparse.Namespace) -> float | None:
    from pytest_lemans.bench.values import parse_duration

    if options.watch is None:
        return None
    if options.history:
        raise ConfigError("--watch cannot be combined with --history, which starts a sandbox each time it looks")
    try:
        interval = parse_duration(options.watch)
    except ValueError as error:
        raise ConfigError(f"--watch: {error}") from error
    if interval <= 0:
        raise ConfigError("--watch needs an interval above 0, such as 5s")
    return interval


def _rows(service: Service, options: argparse.Namespace) -> list[_Row]:
    archived: list[vault.ArchivedRun] = []
    # The vault comes first: a run that is launched between the two looks must not show as stale.
    if options.history:
        with vault.opened(service, options) as opened:
            archived = list(opened.runs.values())
    rows = [
        _Row(each.run_id, each.status, each.started_at, each.machine.state, each.machine.id)
        for each in fleet.orchestrators(service)
    ]
    present = {row.run for row in rows}
    rows += [_gone(each) for each in archived if each.id not in present]
    return sorted(rows, key=lambda row: fleet.age_order(row.started), reverse=True)


def _gone(run: vault.ArchivedRun) -> _Row:
    status = fleet.STALE if run.status == layout.RUNNING else run.status
    return _Row(run.id, status, fleet.parsed_time(run.text("started_at")), "gone", "pulled" if run.pulled else "-")


def _table(rows: list[_Row], options: argparse.Namespace) -> str:
    from pytest_lemans.reports.layout import text_table

    lines = [
        (row.run, row.status, fleet.shown_time(row.started), row.sandbox, row.id)
        for row in rows
        if options.running == options.complete or (row.status == layout.RUNNING) == options.running
    ]
    return text_table([_Row._fields, *lines]) if lines else "no remote runs"
