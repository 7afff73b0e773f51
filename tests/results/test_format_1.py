"""Trials as format 1 stores them. The files are never edited: every later version must read them whole."""

import json
from pathlib import Path

import pytest

from pytest_lemans.reports.rows import read_rows
from pytest_lemans.reports.summary import Tally
from pytest_lemans.results.ledger import LEDGER, read_spend, usage_of
from pytest_lemans.results.store import Store

STORE = Path(__file__).with_name("format-1")


def test_every_key_survives_reading_and_writing():
    listing = Store(STORE).read()
    assert (len(listing.trials), listing.unreadable) == (6, [])
    for trial in listing.trials:
        stored = json.loads((trial.directory.path / "result.json").read_text())
        assert json.loads(trial.result.to_json()) == stored
        assert usage_of(read_spend(trial.directory.path / LEDGER)).cost_usd == stored["usage"]["cost_usd"]


def test_the_figures_stay_the_same():
    """One of these trials is of an older version of its task."""
    tally = Tally.of(read_rows([STORE], all_versions=True).rows)
    assert (tally.scored, tally.invalid, tally.solved, tally.cost_usd) == (4, 2, 3, pytest.approx(6.006))
