"""What a run came to, in one piece or in shards."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from pytest_lemans.bench.task import Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.audit.findings import Flagged
from pytest_lemans.reports.audit.report import flagged_among
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.run_files import RunFiles, Summary, read_summary, untried
from pytest_lemans.reports.summary import Entrant
from pytest_lemans.results.store import Store, StoredTrial, Unreadable
from pytest_lemans.results.unfinished import SHARDS, SUMMARY, marked_since
from pytest_lemans.session.budget import BudgetReport
from pytest_lemans.session.experiment import Finding
from pytest_lemans.session.options import unprefixed
from pytest_lemans.session.plan import Shard
from pytest_lemans.session.runner import PASSING, Word, word_of
from pytest_lemans.text import counted, listed


@dataclass
class RunOutcome:
    trials: list[tuple[Word, Row]] = field(default_factory=list)
    """One for each selected cell that has a result."""
    superseded: list[Row] = field(default_factory=list)
    skipped: int = 0
    """Cells that a marker or the budget kept from running."""
    unsupported: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many cells of each task cannot run here, for each reason. They are in no rate."""
    broken: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Likewise for the tasks that failed their proof."""
    missing: int = 0
    """Cells that should have a result and have none."""
    unreadable: list[Unreadable] = field(default_factory=list)
    agent_notes: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """How many trials have each agent, subject and note."""
    refusals: list[tuple[Task, list[str]]] = field(default_factory=list)
    """The hosts that each trial's agent was refused, if any."""
    budget: BudgetReport | None = None
    flagged: Flagged = field(default_factory=Flagged)
    finding: Finding | None = None

    @property
    def rows(self) -> list[Row]:
        return [row for _, row in self.trials]

    @property
    def sides(self) -> Mapping[Entrant, str]:
        return self.finding.sides if self.finding else {}

    @property
    def budget_cut(self) -> str | None:
        """How the budget cut the grid, if it did."""
        return self.budget.line if self.budget and self.budget.cut_the_grid else None

    @property
    def invalid(self) -> int:
        return sum(word == "INVALID" for word, _ in self.trials)

    def gap(self) -> str | None:
        """Why the trials are not those of the whole grid, if they are not."""
        if self.budget_cut:
            return "the budget cut the grid"
        for tasks, fault in ((self.broken, "broken"), (self.unsupported, "skipped as unsupported")):
            if names := {task for task, _ in tasks}:
                return f"{counted(len(names), 'task')} {fault}: {listed(names)}"
        if self.missing:
            return f"no result for {counted(self.missing, 'trial')}"
        return f"{counted(self.skipped, 'trial')} skipped" if self.skipped else None

    def gate(self, fail_under: float, max_invalid: float) -> tuple[bool, str]:
        """Whether the run passes `--lemans-fail-under`, and why."""
        invalid = self.invalid
        passed = sum(word in PASSING for word, _ in self.trials)
        scored = len(self.trials) - invalid
        if gap := self.gap():
            return False, gap
        if not scored:
            return False, "no trial was scored"
        if invalid / len(self.trials) > max_invalid:
            return False, f"{invalid} of {len(self.trials)} trials invalid, above --lemans-max-invalid {max_invalid:g}"
        return passed / scored >= fail_under, f"{passed} of {counted(scored, 'scored trial')} passed"

    def files(self, run_id: str, **facts: object) -> RunFiles:
        lines = [unprefixed(line) for line in self.finding.lines] if self.finding else []
        return RunFiles(
            run_id=run_id,
            rows=self.rows,
            superseded=self.superseded,
            unreadable=self.unreadable,
            skipped=self.skipped + self.missing,
            unsupported=self.unsupported,
            broken=self.broken,
            budget_cut=self.budget_cut,
            flagged=self.flagged,
            verdict=lines,
            sides=self.sides,
            facts=facts | ({"ab": self.finding.figures | {"lines": lines}} if self.finding else {}),
        )


# Puts what the shards of a run stored together again.


class ShardSummary(Summary, defer_build=True):
    shard: Shard


def read_shards(runs: Path) -> list[ShardSummary]:
    """Raises `ConfigError` unless each shard of one run is there, and none is left over from an earlier one."""
    summaries = [_read(file) for file in sorted((runs / SHARDS).glob(f"*/{SUMMARY}"))]
    if not summaries:
        raise ConfigError(f"{runs} holds no shard; copy the runs directory of each --lemans-shard run into it")
    first = summaries[0].shard
    if {(summary.shard.count, summary.shard.grid) for summary in summaries} != {(first.count, first.grid)}:
        raise ConfigError(
            f"the shards in {runs / SHARDS} are not of one run: their bench, flags or number differ. "
            "Remove those of earlier runs, and give every shard the same flags."
        )
    if missing := sorted(set(range(1, first.count + 1)) - {summary.shard.number for summary in summaries}):
        names = ", ".join(f"{number}/{first.count}" for number in missing)
        raise ConfigError(f"missing from {runs}: shard {names}. Run it, and copy its runs directory here.")
    if stale := _stale(summaries, runs):
        names = ", ".join(f"{summary.shard.number}/{first.count}" for summary in stale)
        raise ConfigError(
            f"left over from an earlier run in {runs}: shard {names}. The latest run did not finish it. "
            "Run it again, and copy its runs directory here."
        )
    return summaries


def _stale(summaries: list[ShardSummary], runs: Path) -> list[ShardSummary]:
    """A shard that began has left a mark. One that never began shows beside others that have run again."""
    marked = [
        summary
        for summary in summaries
        if any(marked_since(folder, summary.finished_at) for folder in (runs, summary.shard.folder(runs)))
    ]
    gated = read_summary(runs)
    if marked or not gated or all(set(summary.trial_ids) <= set(gated.trial_ids) for summary in summaries):
        return marked
    return [summary for summary in summaries if summary.trial_ids and summary.run_id in gated.shard_runs]


def merge_shards(runs: Path, summaries: list[ShardSummary]) -> RunOutcome:
    """Raises `ConfigError` if a trial has been lost."""
    trials = {found.result.trial: found for found in Store(runs).scan() if isinstance(found, StoredTrial)}
    stored = {name: trial.result for name, trial in trials.items()}
    outcome = RunOutcome()
    for summary in summaries:
        if lost := [trial for trial in (*summary.trial_ids, *summary.superseded_trial_ids) if trial not in stored]:
            raise ConfigError(f"{runs} lacks a readable {lost[0]} of shard {summary.shard.number}; copy all its files")
        outcome.trials += [(word_of(stored[trial]), Row.from_result(stored[trial])) for trial in summary.trial_ids]
        outcome.superseded += [Row.from_result(stored[trial]) for trial in summary.superseded_trial_ids]
        outcome.missing += summary.skipped - untried(summary.unsupported).total()
        outcome.unsupported += untried(summary.unsupported)
        outcome.broken += untried(summary.broken)
        if summary.budget_cut:
            outcome.budget = BudgetReport(summary.budget_cut, cut_the_grid=True)
    outcome.flagged = flagged_among(trials[row.trial] for row in outcome.rows)
    return outcome


def _read(file: Path) -> ShardSummary:
    try:
        return ShardSummary.model_validate_json(file.read_bytes())
    except (OSError, ValidationError) as error:
        raise ConfigError(f"{file} is not a shard's summary; run that shard again, or remove its folder") from error
