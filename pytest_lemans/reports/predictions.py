"""The predictions file that SWE-bench's harness and leaderboard take."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.rows import Filters, Row, select
from pytest_lemans.text import listed


def predictions(rows: Sequence[Row], directories: Iterable[Path], filters: Filters) -> tuple[str, list[str]]:
    """JSON lines, and the tasks that have none. Each task's first scored attempt counts, never its best."""
    entrants = {(row.agent, row.model, row.variant) for row in rows}
    names = sorted("+".join(filter(None, entrant)) for entrant in entrants)
    if len(names) > 1:
        raise ConfigError(
            f"a predictions file is of one agent and model, and these trials are of {listed(names)}; "
            "choose with --model, or give each its own runs directory"
        )
    folders = dict(select(directories, filters, lambda found: (found.result.trial, found.directory.path))[0])
    counted = (row for row in rows if row.scored and not row.restarted)
    first: dict[str, Row] = {}
    for row in sorted(counted, key=lambda row: (row.task, row.attempt or 0, str(row.started_at))):
        first.setdefault(row.task, row)
    lines, missing = [], {row.task for row in rows}
    for task, row in first.items():
        if (patch := folders[row.trial] / "agent.patch").is_file():
            text = patch.read_bytes().decode(errors="replace")
            lines.append(json.dumps({"instance_id": task, "model_name_or_path": names[0], "model_patch": text}) + "\n")
            missing.remove(task)
    return "".join(lines), sorted(missing)
