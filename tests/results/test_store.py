import json
import os
import re

import pytest

from pytest_lemans.results.files import write_atomically
from pytest_lemans.results.ledger import LEDGER, Spend, append_spend
from pytest_lemans.results.model import Outcome, Result
from pytest_lemans.results.regrades import revise
from pytest_lemans.results.store import Store, TrialDirectory


def save(path, outcome="completed"):
    directory = TrialDirectory(path)
    directory.save(Result(trial=directory.id, task="t", agent="a", outcome=Outcome(name=outcome)))
    return directory


def ids(root):
    return [trial.result.trial for trial in Store(root).read().trials]


@pytest.mark.parametrize(
    ("task", "model", "expected"),
    [
        ("fix-cart", "openrouter/z-ai/glm-5.2#max", "glm-5.2-max/fix-cart"),
        ("x_", None, "oracle/x_"),
        ("My Task", "a/b:c", "b-c/My-Task"),
        ("..", "a/..", "unnamed/unnamed"),
        ("../../up", "a/", "a/up"),
        (".hidden", "_trash", "trash/hidden"),
        ("-rf\0\udcff", "result.json", "result.json/rf--"),
        ("課" * 400, "m" * 400, "m" * 100 + "/" + "課" * 33),
    ],
    ids=range(8),
)
def test_any_name_gets_a_directory_of_its_own_that_is_read_back(tmp_path, task, model, expected):
    directories = [Store(tmp_path).create(task, "oracle", model) for _ in range(2)]
    for directory in directories:
        assert re.fullmatch(re.escape(expected) + "__[A-Za-z0-9]{7}", str(directory.path.relative_to(tmp_path)))
        save(directory.path)
    assert ids(tmp_path) == sorted({directory.id for directory in directories})
    assert len(ids(tmp_path)) == 2
    assert not Store(tmp_path).read().unreadable


def test_a_failed_write_leaves_no_temporary_file(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path / "taken", "text")
    assert os.listdir(tmp_path) == ["taken"]


def test_a_write_replaces_the_file_and_leaves_a_reader_the_old_one(tmp_path):
    path = tmp_path / ("n" * 255)
    path.write_text("old")
    usual_mode = path.stat().st_mode
    with path.open() as reader:
        write_atomically(path, "new")
        assert (reader.read(), path.read_text(), path.stat().st_mode) == ("old", "new", usual_mode)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", ""])
def test_a_write_stays_inside_the_trial(tmp_path, name):
    with pytest.raises(ValueError, match="not a path inside"):
        TrialDirectory(tmp_path / "trial").write(name, "text")
    assert not os.listdir(tmp_path)


def test_appended_records_are_one_line_each(tmp_path):
    records = [{"text": "a\nb"}, {"text": "c"}]
    for record in records:
        TrialDirectory(tmp_path).append_json("turns.jsonl", record)
    assert [json.loads(line) for line in (tmp_path / "turns.jsonl").read_text().splitlines()] == records


def test_results_are_found_at_any_depth_but_not_in_the_trash_a_trial_or_behind_a_link(tmp_path):
    runs = tmp_path / "runs"
    for path in ("flat", "run__nightly/m/deep__abcdefg", "_trash/m/gone", "m/_trash/gone", "flat/planted", "../other"):
        save(runs / path)
    (runs / "link").symlink_to(tmp_path / "other")
    (runs / "loop").symlink_to(runs)
    assert ids(runs) == ["flat", "deep__abcdefg"]
    assert ids(runs / "flat") == ["flat"]


def test_a_missing_store_is_empty(tmp_path):
    listing = Store(tmp_path / "absent").read()
    assert (listing.trials, listing.unreadable) == ([], [])


@pytest.mark.usefixtures("deep_stack")
def test_unreadable_results_are_named_with_the_reason(tmp_path):
    names = '"trial": "t", "task": "t", "agent": "a"'
    cases = {
        "half": ('{"trial": "t", "ta', "EOF"),
        "empty": ("", "EOF"),
        "list": ("[]", "not a JSON object"),
        "foreign": ('{"ok": true}', "trial: Field required"),
        "outcome": ("{" + names + ', "outcome": {"name": "won"}}', "outcome.name"),
        "nan": ("{" + names + ', "reward": NaN}', "reward"),
        "two": ("{" + names + ', "reward": 2}', "reward"),
        "phases": ("{" + names + ', "phases": {"agent": 3}}', "phases"),
        "deep": ("[" * 100_000, "recursion"),
        "large": (" " * 17_000_000, "too large"),
    }
    for name, (text, _) in cases.items():
        TrialDirectory(tmp_path / f"{name}__abcdefg").write("result.json", text)
    save(tmp_path / "half__abcdefg" / "planted")
    TrialDirectory(tmp_path / "spent__abcdefg").write(LEDGER, "")
    (tmp_path / "pipe__abcdefg").mkdir()
    os.mkfifo(tmp_path / "pipe__abcdefg" / "result.json")
    expected = {name: reason for name, (_, reason) in cases.items()} | {"spent": "missing", "pipe": "not a regular"}

    listing = Store(tmp_path).read()
    assert listing.trials == []
    reasons = {entry.path: entry.reason for entry in listing.unreadable}
    assert len(reasons) == len(expected)
    for name, reason in expected.items():
        assert reason in reasons[tmp_path / f"{name}__abcdefg" / "result.json"]


def test_a_stray_file_hides_no_trial(tmp_path):
    save(tmp_path / "m" / "t__abcdefg")
    (tmp_path / "result.json").write_text("{}")
    assert ids(tmp_path) == ["t__abcdefg"]
    assert [entry.path for entry in Store(tmp_path).read().unreadable] == [tmp_path / "result.json"]


@pytest.mark.parametrize("outcome", ["pending", "cancelled", "harness_crash"])
def test_a_trial_that_was_cut_short_has_the_spend_of_its_ledger(tmp_path, outcome):
    directory = save(tmp_path / "t__abcdefg", outcome)
    for _ in range(2):
        append_spend(directory.path / LEDGER, Spend(step=1, input_tokens=7, cost_usd=0.25))
    (trial,) = Store(tmp_path).scan()
    assert (trial.result.usage.cost_usd, trial.result.usage.input_tokens) == (0.5, 14)


def test_the_gems_store_is_read(gem_runs):
    listing = Store(gem_runs).read()
    assert (len(listing.trials), listing.unreadable) == (15, [])


def test_a_secret_that_is_an_outcomes_name_leaves_a_regraded_result_readable(tmp_path, monkeypatch):
    directory = save(tmp_path / "t__abcdefg", "completed")
    monkeypatch.setenv("CACHE_KEY", "completed")
    revise(directory, directory.load(), reason="test")
    assert directory.load().previous_grades[0].outcome.name == "completed"
