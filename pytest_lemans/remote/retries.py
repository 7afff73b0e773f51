"""Which stored trials `--retry-runs` tries again. They stay where they are, so that their spend still counts."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.remote.vault import warn
from pytest_lemans.reports.rows import Row, in_default_order
from pytest_lemans.reports.selection import Filters, select
from pytest_lemans.reports.versions import unreplaced, versioned
from pytest_lemans.results.claims import is_claimed
from pytest_lemans.results.store import safe_name

_LAUNCHED = ".retried"


def due(runs: Path, tasks: Collection[str]) -> list[Row]:
    """The invalid trials that no later try or newer version has replaced, or is about to."""
    if not runs.is_dir():
        raise ConfigError(f"--retry-runs {runs} is not a folder; name a runs directory")
    stored, _ = select([runs], Filters(tasks=tasks), lambda each: (Row.from_result(each.result), each.directory.path))
    paths = {row.trial: path for row, path in stored}
    by_entrant = defaultdict(list)
    for row in versioned([row for row, _ in stored], all_versions=False):
        if not row.left_out:
            by_entrant[row.agent, row.model, row.variant].append(row)
    found = []
    for row in in_default_order(row for rows in by_entrant.values() for row in unreplaced(rows)):
        if (note := _note(runs, row.trial)).exists():
            warn(f"a retry of {row.trial} was launched before: pull it, or delete {note} to pay for another")
        elif not is_claimed(paths[row.trial]):
            found.append(row)
    return found


def note_launch(runs: Path, trial: str, run_id: str) -> None:
    """Until the retry is pulled, nothing else in the runs directory shows it."""
    note = _note(runs, trial)
    try:
        note.parent.mkdir(exist_ok=True)
        note.write_text(f"{run_id}\n")
    except OSError as error:
        warn(f"cannot write {note}: {error.strerror}. Pull {run_id} before the next --retry-runs")


def _note(runs: Path, trial: str) -> Path:
    return runs / _LAUNCHED / f"{safe_name(trial[:-7])}{safe_name(trial[-7:])}"
