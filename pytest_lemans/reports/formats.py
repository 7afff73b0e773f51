"""A whole report in each of its formats."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_lemans.reports.layout import csv_table, markdown_block, markdown_table, text_table
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.selection import Filters, read_rows
from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.reports.table import trial_table
from pytest_lemans.reports.tally import Tally, tally_by_entrant
from pytest_lemans.reports.versions import left_out_lines
from pytest_lemans.reports.view import View
from pytest_lemans.results.model import FORMAT
from pytest_lemans.results.store import Unreadable
from pytest_lemans.text import one_line


@dataclass(frozen=True)
class Report:
    view: View[Any]
    rows: Sequence[Row]
    unreadable: Sequence[Unreadable]
    left_out: Sequence[Row]
    warnings: Sequence[str] = ()

    def table(self, colour: bool) -> str:
        lines = summary_lines(self.rows, len(self.unreadable), self.left_out)
        if colour and not all(row.scored for row in self.rows):
            lines = [f"\x1b[31m{line}\x1b[0m" for line in lines]
        return "\n".join([text_table(self.view.cells()), "", *lines, *self.notes(), ""])

    def markdown(self) -> str:
        lines = [*summary_lines(self.rows, len(self.unreadable), self.left_out), *self.notes()]
        return f"{markdown_table(self.view.cells())}\n\n{markdown_block(lines)}\n"

    def csv(self) -> str:
        return csv_table(self.view.values())

    def json(self) -> str:
        fields = self.view.fields.items()
        tallies = tally_by_entrant(self.rows, self.left_out)
        groups = [entrant.names() | tally.figures() for entrant, tally in tallies.items()]
        document = {
            "format": FORMAT,
            "summary": Tally.total(self.rows, self.left_out).figures() | {"groups": groups},
            "warnings": [*left_out_lines(self.left_out), *self.warnings],
            "unreadable": [{"path": str(found.path), "reason": found.reason} for found in self.unreadable],
            "rows": [{name: value(line) for name, value in fields} for line in self.view.lines],
        }
        # In ASCII, so that nothing in it can act on a terminal.
        return json.dumps(document) + "\n"

    def notes(self) -> list[str]:
        return [*self.warnings, *unreadable_lines(self.unreadable)]


def unreadable_lines(unreadable: Sequence[Unreadable]) -> list[str]:
    return [f"unreadable: {one_line(str(found.path), 1000)}: {found.reason}" for found in unreadable]


def print_report(runs: Path, tasks: Collection[str] = ()) -> None:
    """What a command that has changed a runs directory ends with."""
    rows, unreadable, left_out = read_rows([runs] if runs.is_dir() else [], Filters(tasks=tasks))
    if rows:
        print("", trial_table(rows), "", *summary_lines(rows, len(unreadable), left_out), sep="\n", flush=True)
