"""The files that sum up one run, at the top of the runs directory. The next run replaces them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_lemans.reports.figures import counted
from pytest_lemans.reports.layout import markdown_block
from pytest_lemans.reports.rows import Row, in_default_order
from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.reports.table import trial_csv, trial_markdown
from pytest_lemans.reports.tally import Tally, tally_by_entrant
from pytest_lemans.reports.unsupported import Unsupported, unsupported_lines
from pytest_lemans.results.encoding import json_text
from pytest_lemans.results.files import write_atomically
from pytest_lemans.results.model import FORMAT
from pytest_lemans.results.redaction import Redactor


def write_run_files(
    runs_directory: Path,
    run_id: str,
    rows: Sequence[Row],
    superseded: Sequence[Row] = (),
    skipped: int = 0,
    budget_cut: str | None = None,
    facts: Mapping[str, Any] | None = None,
    unsupported: Unsupported | None = None,
) -> None:
    """Write summary.json, summary.md and report.csv. `skipped` counts the trials that were not run.

    Those in `unsupported` are added to it. `facts` are further keys for summary.json.
    """
    redactor = Redactor.from_environment()
    rows = [_filtered(row, redactor) for row in rows]
    unsupported = unsupported or {}
    skipped += sum(unsupported.values())
    runs_directory.mkdir(parents=True, exist_ok=True)
    summary = _summary(run_id, rows, superseded, skipped) | ({"budget_cut": budget_cut} if budget_cut else {})
    if unsupported:
        summary["unsupported"] = [
            {"task": task, "reason": reason, "trials": trials} for (task, reason), trials in sorted(unsupported.items())
        ]
    write_atomically(runs_directory / "summary.json", json_text(summary | dict(facts or {})))
    write_atomically(runs_directory / "summary.md", _page(rows, superseded, skipped, budget_cut, unsupported))
    write_atomically(runs_directory / "report.csv", trial_csv(rows))


def _filtered(row: Row, redactor: Redactor) -> Row:
    return replace(row, detail=row.detail and redactor.text(row.detail), tags=tuple(map(redactor.text, row.tags)))


def _summary(run_id: str, rows: Sequence[Row], superseded: Sequence[Row], skipped: int) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "run_id": run_id,
        **Tally.of(rows, superseded).figures(),
        "skipped": skipped,
        "groups": [
            {**entrant._asdict(), **tally.figures()} for entrant, tally in tally_by_entrant(rows, superseded).items()
        ],
        "trial_ids": [row.trial for row in in_default_order(rows)],
        "superseded_trial_ids": [row.trial for row in in_default_order(superseded)],
    }


def _page(
    rows: Sequence[Row], superseded: Sequence[Row], skipped: int, budget_cut: str | None, unsupported: Unsupported
) -> str:
    lines = summary_lines(rows, superseded=superseded)
    if skipped:
        lines.append(f"{counted(skipped, 'trial')} skipped")
    lines += unsupported_lines(unsupported, most=None)
    if budget_cut:
        lines.append(budget_cut)
    return f"## Bench results\n\n{markdown_block(lines)}\n\n{trial_markdown(rows)}\n"
