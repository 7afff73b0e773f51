"""What a run leaves beside its trials."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel

from pytest_lemans.reports.audit.findings import Flagged
from pytest_lemans.reports.layout import markdown_block
from pytest_lemans.reports.rows import Place, Row, in_default_order
from pytest_lemans.reports.summary import Entrant, Tally, figures_by_entrant, summary_lines
from pytest_lemans.reports.tables import trial_csv, trial_markdown
from pytest_lemans.results.files import json_text, timestamp, write_atomically
from pytest_lemans.results.model import FORMAT
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.results.store import Unreadable, read_result_file, safe_name
from pytest_lemans.results.unfinished import SUMMARY, clear_mark
from pytest_lemans.text import counted, one_line

# The tasks that a run did not try: they ask for what cannot be given, or they failed their proof.
#
# Such a task leaves no result, and the next run replaces the summary. So each gets a note in `untried/`, which stands
# until that agent, model and variant has tried it.

FOLDER = "untried"

Untried = Mapping[tuple[str, str], int]
"""The number of trials, by task and reason."""


class Note(BaseModel, defer_build=True, frozen=True):
    task: str
    agent: str
    model: str | None
    variant: str | None
    shard: int | None = None
    kind: Literal["broken", "unsupported"]
    reason: str
    trials: int
    found_at: AwareDatetime

    @property
    def place(self) -> Place:
        return self.task, self.agent, self.model, self.variant

    def store(self, runs: Path) -> None:
        """In place of an older one. Each shard has its own, so that runs directories merge by copying."""
        digest = hashlib.sha256(ascii((self.place, self.shard)).encode()).hexdigest()[:12]
        file = runs / FOLDER / f"{safe_name(self.task)}-{digest}.json"
        if (older := _read(file)) is None or older.found_at <= self.found_at:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, self.model_dump_json(indent=2) + "\n")


def stored_notes(runs: Path) -> dict[Path, Note]:
    return {file: note for file in sorted((runs / FOLDER).glob("*.json")) if (note := _read(file))}


def _read(file: Path) -> Note | None:
    with suppress(OSError, ValueError):
        return Note.model_validate_json(read_result_file(file))
    return None


def standing_notes(directories: Iterable[Path], rows: Iterable[Row], only: Collection[str] = ()) -> list[Note]:
    """Those that no later trial among `rows` has answered. One that was copied in cannot have deleted its note."""
    notes = [note for runs in directories for note in stored_notes(runs).values() if not only or note.task in only]
    latest: dict[Place, float] = {}
    for row in rows if notes else ():
        latest[row.place] = max(row.start, latest.get(row.place, 0))
    return [note for note in dict.fromkeys(notes) if latest.get(note.place, 0) <= note.found_at.timestamp()]


def note_lines(notes: Iterable[Note]) -> list[str]:
    found: dict[str, Counter[tuple[str, str]]] = {"broken": Counter(), "unsupported": Counter()}
    for note in notes:
        found[note.kind][note.task, note.reason] += note.trials
    return untried_lines(found["broken"], found["unsupported"])


def untried_lines(broken: Untried, unsupported: Untried, most: int | None = 20) -> list[str]:
    return [
        *_lines(broken, "not run, because the task is BROKEN", most),
        *_lines(unsupported, "skipped as unsupported", most),
    ]


def _lines(untried: Untried, why: str, most: int | None) -> Iterator[str]:
    if untried:
        tasks = counted(len({task for task, _ in untried}), "task")
        yield f"{counted(sum(untried.values()), 'trial')} of {tasks} {why}:"
        yield from (f"  {one_line(task)}: {one_line(reason, 600)}" for task, reason in sorted(untried)[:most])
        if most is not None and len(untried) > most:
            yield f"  and {len(untried) - most} more"


# The files that sum up one run, at the top of the runs directory. The next run replaces them.


@dataclass(frozen=True, kw_only=True)
class RunFiles:
    run_id: str
    rows: Sequence[Row]
    superseded: Sequence[Row] = ()
    unreadable: Sequence[Unreadable] = ()
    skipped: int = 0
    """Trials that were not run, for another reason than these two:"""
    unsupported: Untried = field(default_factory=dict)
    broken: Untried = field(default_factory=dict)
    budget_cut: str | None = None
    flagged: Flagged = field(default_factory=Flagged)
    verdict: Sequence[str] = ()
    """The lines of an experiment, whose page is short enough for a comment on a pull request."""
    sides: Mapping[Entrant, str] = field(default_factory=dict)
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
        """The figures of `Tally`, and these.

        - `format`, `run_id`, `finished_at`: 2, the run, and its end.
        - `skipped`: trials that were not run. They are not in `trials`.
        - `groups`: the counts, rates and costs for each `agent`, `model` and `variant`.
        - `trial_ids`: the trials in the report.
        - `superseded_trial_ids`: invalid tries that were replaced. They are in the cost, and not in `report.csv`.
        - `budget_cut`: if the budget ended the run, what was spent and why the rest did not run.
        - `broken`: the `task`, `reason` and number of `trials` of each task that failed its proof, if any.
        - `unsupported`: the same for the tasks among `skipped` that cannot run here, if any.
        - `flagged`: the `trial` and `rules` of each solved trial with an audit finding, if any.
        - `unaudited`: the number of solved trials that were not audited, if any.
        - `ab`: after `lemans ab`, its verdict and figures.
        - `shard`: for one shard of a run, what `lemans gate` needs to put them together.
        - `shard_runs`: after `lemans gate`, the runs of the shards, if together they were a whole run.
        """
        where_any = {
            "budget_cut": self.budget_cut,
            "unsupported": _listed(self.unsupported),
            "broken": _listed(self.broken),
            **self.flagged.figures(),
        }
        return {
            "format": FORMAT,
            "run_id": self.run_id,
            "finished_at": timestamp(datetime.now(UTC)),
            **Tally.total(self.rows, self.superseded, self.unreadable).figures(),
            "skipped": self._all_skipped,
            "groups": figures_by_entrant(self.rows, self.superseded),
            "trial_ids": [row.trial for row in in_default_order(self.rows)],
            "superseded_trial_ids": [row.trial for row in in_default_order(self.superseded)],
            **{key: value for key, value in where_any.items() if value},
            **self.facts,
        }

    def _page(self, rows: Sequence[Row]) -> str:
        lines = summary_lines(rows, self.unreadable, self.superseded, self.sides)
        if self._all_skipped:
            lines.append(f"{counted(self._all_skipped, 'trial')} skipped")
        lines += untried_lines(self.broken, self.unsupported, most=None)
        lines += self.flagged.lines(most=None)
        if self.budget_cut:
            lines.append(self.budget_cut)
        if self.verdict:
            word = self.verdict[0].partition(":")[0].capitalize()
            return f"## Bench results: {word}\n\n{markdown_block(self.verdict)}\n\n{markdown_block(lines[:100])}\n"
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
