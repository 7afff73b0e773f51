"""Puts what the shards of a run stored together again."""

from pathlib import Path

from pydantic import ValidationError

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.run_files import Summary, read_summary, untried
from pytest_lemans.results.store import Store, StoredTrial
from pytest_lemans.results.unfinished import SHARDS, SUMMARY, marked_since
from pytest_lemans.session.budget import BudgetReport
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.shards import Shard
from pytest_lemans.session.status import word_of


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
    stored = {found.result.trial: found.result for found in Store(runs).scan() if isinstance(found, StoredTrial)}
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
    return outcome


def _read(file: Path) -> ShardSummary:
    try:
        return ShardSummary.model_validate_json(file.read_bytes())
    except (OSError, ValidationError) as error:
        raise ConfigError(f"{file} is not a shard's summary; run that shard again, or remove its folder") from error
