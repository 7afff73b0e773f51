"""The files that sum up one run, at the top of the runs directory. The next run replaces them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, BaseModel

from pytest_lemans.reports.layout import markdown_block
from pytest_lemans.reports.rows import Row, in_default_order
from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.reports.table import trial_csv, trial_markdown
from pytest_lemans.reports.tally import Tally, tally_by_entrant
from pytest_lemans.reports.untried import Untried, untried_lines
from pytest_lemans.results.encoding import json_text, timestamp
from pytest_lemans.results.files import write_atomically
from pytest_lemans.results.model import FORMAT
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.results.store import read_result_file
from pytest_lemans.results.unfinished import SUMMARY, clear_mark
from pytest_lemans.text import counted


@dataclass(frozen=True, kw_only=True)
class RunFiles:
    run_id: str
    rows: Sequence[Row]
    superseded: Sequence[Row] = ()
    skipped: int = 0
    """Trials that were not run, for another reason than these two:"""
    unsupported: Untried = field(default_factory=dict)
    broken: Untried = field(default_factory=dict)
    budget_cut: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Further keys for summary.json."""

    def write(self, folder: Path) -> None:
        """summary.md, report.csv and, since gates go by it, last of all summary.json."""
        redactor = Redactor.from_environment()
        rows = [_filtered(row, redactor) for row in self.rows]
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "summary.md", self._page(rows))
        write_atomically(folder / "report.csv", trial_csv(rows))
        write_atomically(folder / SUMMARY, json_text(self._summary()))
        clear_mark(folder)

    @property
    def _all_skipped(self) -> int:
        return self.skipped + sum(self.unsupported.values())

    def _summary(self) -> dict[str, Any]:
        tallies = tally_by_entrant(self.rows, self.superseded)
        where_any = {
            "budget_cut": self.budget_cut,
            "unsupported": _listed(self.unsupported),
            "broken": _listed(self.broken),
        }
        return {
            "format": FORMAT,
            "run_id": self.run_id,
            "finished_at": timestamp(datetime.now(UTC)),
            **Tally.of(self.rows, self.superseded).figures(),
            "skipped": self._all_skipped,
            "groups": [entrant.names() | tally.figures() for entrant, tally in tallies.items()],
            "trial_ids": [row.trial for row in in_default_order(self.rows)],
            "superseded_trial_ids": [row.trial for row in in_default_order(self.superseded)],
            **{key: value for key, value in where_any.items() if value},
            **self.facts,
        }

    def _page(self, rows: Sequence[Row]) -> str:
        lines = summary_lines(rows, uncounted=self.superseded)
        if self._all_skipped:
            lines.append(f"{counted(self._all_skipped, 'trial')} skipped")
        lines += untried_lines(self.broken, self.unsupported, most=None)
        if self.budget_cut:
            lines.append(self.budget_cut)
        return f"## Bench results\n\n{markdown_block(lines)}\n\n{trial_markdown(rows)}\n"


def _filtered(row: Row, redactor: Redactor) -> Row:
    return replace(row, detail=row.detail and redactor.text(row.detail), tags=tuple(map(redactor.text, row.tags)))


def _listed(untried: Untried) -> list[dict[str, Any]]:
    return [{"task": task, "reason": reason, "trials": trials} for (task, reason), trials in sorted(untried.items())]


class UntriedTask(BaseModel, defer_build=True):
    task: str
    reason: str
    trials: int


class Summary(BaseModel, defer_build=True):
    """What is read back from summary.json."""

    run_id: str = ""
    finished_at: AwareDatetime | None = None
    trial_ids: list[str]
    superseded_trial_ids: list[str]
    skipped: int
    budget_cut: str | None = None
    unsupported: list[UntriedTask] = []
    broken: list[UntriedTask] = []
    shard_runs: list[str] = []
    """From `lemans gate`: the runs of the shards, if together they were a whole run."""


def read_summary(folder: Path) -> Summary | None:
    try:
        return Summary.model_validate_json(read_result_file(folder / SUMMARY))
    except (OSError, ValueError):
        return None


def untried(tasks: Iterable[UntriedTask]) -> Counter[tuple[str, str]]:
    return Counter({(each.task, each.reason): each.trials for each in tasks})
