"""Carries the tasks that an orchestrator did not try into summary.json, where reports and gates look for them."""

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pytest_lemans.reports.run_files import Summary, read_summary
from pytest_lemans.results.encoding import json_text
from pytest_lemans.results.files import write_atomically
from pytest_lemans.results.model import FORMAT
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.results.store import Store, StoredTrial
from pytest_lemans.results.unfinished import SHARDS, SUMMARY

EARLIER = "earlier"
"""Where an orchestrator keeps the summaries that its next command would replace."""
_KINDS = ("broken", "unsupported")
_NO_RUN: dict[str, Any] = {"format": FORMAT, "trial_ids": [], "superseded_trial_ids": [], "skipped": 0}


def summary_folders(runs: Path) -> list[Path]:
    return [runs, *sorted((runs / SHARDS).glob("*"))]


def record(arrived: Path, runs: Path) -> None:
    """Adds what the summaries in `arrived` name, and drops each pulled entry whose task has been tried since."""
    summaries = [*filter(None, map(read_summary, [*summary_folders(arrived), *sorted((arrived / EARLIER).glob("*"))]))]
    before = json.loads((runs / SUMMARY).read_bytes()) if read_summary(runs) else _NO_RUN
    after = {key: value for key, value in before.items() if key not in _KINDS}
    for kind in _KINDS:
        entries = list(before.get(kind, ()))
        entries += [entry for entry in _entries(summaries, kind) if entry not in entries]
        if entries := _still_untried(entries, runs):
            after[kind] = entries
    if after != before:
        write_atomically(runs / SUMMARY, json_text(after))


def _entries(summaries: Iterable[Summary], kind: str) -> Iterator[dict[str, Any]]:
    for summary in summaries:
        found_at = (summary.finished_at or datetime.now(UTC)).isoformat()
        for task in getattr(summary, kind):
            yield task.model_dump() | {"run_id": summary.run_id, "found_at": found_at}


def _still_untried(entries: list[dict[str, Any]], runs: Path) -> list[dict[str, Any]]:
    if not any("found_at" in entry for entry in entries):
        return entries
    tried: dict[str, datetime] = {}
    for found in Store(runs).scan():
        # The reference agents run without a proof, so their trials say nothing of it.
        if isinstance(found, StoredTrial) and found.result.agent not in REFERENCE_AGENTS:
            task, start = found.result.task, found.result.started_at
            if start:
                tried[task] = max(start, tried.get(task, start))

    def is_over(entry: dict[str, Any]) -> bool:
        start = tried.get(entry["task"])
        return bool(start and "found_at" in entry and start > datetime.fromisoformat(entry["found_at"]))

    return [entry for entry in entries if not is_over(entry)]
