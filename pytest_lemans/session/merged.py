"""Puts what the shards of a run stored together again."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from pytest_lemans.errors import ConfigError
from pytest_lemans.reports.rows import Row
from pytest_lemans.results.store import Store, StoredTrial
from pytest_lemans.session.budget import BudgetReport
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.shards import FOLDER, Shard
from pytest_lemans.session.status import word_of


class _Unsupported(BaseModel, defer_build=True):
    task: str
    reason: str
    trials: int


class _Summary(BaseModel, defer_build=True):
    shard: Shard
    trial_ids: list[str]
    superseded_trial_ids: list[str]
    skipped: int
    budget_cut: str | None = None
    unsupported: list[_Unsupported] = []


def merge_shards(runs: Path) -> tuple[RunOutcome, str]:
    """What all the shards came to, and their grid's digest. Raises `ConfigError` unless each is there, whole."""
    summaries = [_read(file) for file in sorted((runs / FOLDER).glob("*/summary.json"))]
    if not summaries:
        raise ConfigError(f"{runs} holds no shard; copy the runs directory of each --lemans-shard run into it")
    first = summaries[0].shard
    if {(summary.shard.count, summary.shard.grid) for summary in summaries} != {(first.count, first.grid)}:
        raise ConfigError(
            f"the shards in {runs / FOLDER} are not of one run: their bench, flags or number differ. "
            "Remove those of earlier runs, and give every shard the same flags."
        )
    if missing := sorted(set(range(1, first.count + 1)) - {summary.shard.number for summary in summaries}):
        names = ", ".join(f"{number}/{first.count}" for number in missing)
        raise ConfigError(f"missing from {runs}: shard {names}. Run it, and copy its runs directory here.")

    stored = {found.result.trial: found.result for found in Store(runs).scan() if isinstance(found, StoredTrial)}
    outcome = RunOutcome()
    for summary in summaries:
        if lost := [trial for trial in summary.trial_ids if trial not in stored]:
            raise ConfigError(f"{runs} lacks a readable {lost[0]} of shard {summary.shard.number}; copy all its files")
        outcome.trials += [(word_of(stored[trial]), Row.from_result(stored[trial])) for trial in summary.trial_ids]
        outcome.superseded += [Row.from_result(stored[each]) for each in summary.superseded_trial_ids if each in stored]
        outcome.missing += summary.skipped - sum(each.trials for each in summary.unsupported)
        for each in summary.unsupported:
            outcome.unsupported[each.task, each.reason] += each.trials
        if summary.budget_cut:
            outcome.budget = BudgetReport(summary.budget_cut, cut_the_grid=True)
    return outcome, first.grid


def _read(file: Path) -> _Summary:
    try:
        return _Summary.model_validate_json(file.read_bytes())
    except (OSError, ValidationError) as error:
        raise ConfigError(f"{file} is not a shard's summary; run that shard again, or remove its folder") from error
