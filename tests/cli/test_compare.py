import json
import shlex

import pytest

from pytest_lemans.cli.main import main
from tests.reports.statistics.stores import store, sweep

GATE = "--fail-on-regression"


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(["compare", *arguments])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


@pytest.mark.parametrize(
    ("before", "after", "flags", "status", "words"),
    [
        ("1 " * 6, "0 " * 6, [], 0, "B (b) is worse than A (a) over 6 common tasks"),
        ("1 " * 6, "0 " * 6, [GATE], 1, "gate failed: a regression"),
        ("0 " * 6, "1 " * 6, [GATE], 0, "is better than"),
        ("1 " * 10, "0 " * 7 + "1 " * 3, [GATE, "--margin", "0.7"], 0, "the fall is within 0.7"),
        ("1 " * 10, "0 " * 7 + "1 " * 3, [GATE, "--margin", "0.69"], 1, "beyond the margin"),
        ("11111 " * 5, "00000 " * 5, [GATE], 0, "too few tasks to tell"),
        ("1 " * 6, "0 " + "1 " * 5, [GATE], 0, "no clear difference: 1 of 6 common tasks flipped"),
        ("1 1", "1 -", [GATE], 3, "B has only invalid trials of 1 task: t1"),
        ("1", "1 1", [GATE], 3, "A did not face 1 task of 2: t1"),
        ("1 1", "1", [], 0, "B did not face"),
        ("1 " * 7, "0 " * 6, [GATE], 1, "a regression"),
        ("1", "", [GATE], 3, "coverage is missing"),
        ("1", "", [], 1, "no matching results in b"),
        ("1", "1", [GATE, "--margin", "5"], 1, "write 0.05"),
        ("1", "1", ["--margin", "0.1"], 1, "add --fail-on-regression"),
    ],
)
def test_verdicts_and_exit_codes(tmp_path, compare, before, after, flags, status, words):
    for name, tasks in (("a", before), ("b", after)):
        (tmp_path / name).mkdir()
        sweep(tmp_path / name, tasks)
    found, output = compare("a", "b", *flags)
    assert words in output
    assert found == status


def test_only_common_tasks_are_compared(tmp_path, compare):
    sweep(tmp_path / "runs", "110 0 11 1", model="host/old", cost=1)
    sweep(tmp_path / "runs", "1 1- 1", model="host/new", cost=3)
    found = json.loads(compare("old", "host/new", "--format", "json")[1])
    assert (found["common_tasks"], found["b"]["missing_tasks"], found["credit"]) == (3, ["t3"], None)
    assert found["solve_rate"]["value"] == pytest.approx((1 / 3 + 1) / 3)
    assert found["solve_rate"]["p_value"] == 0.5
    assert [flip["task"] for flip in found["flipped"]] == ["t0", "t1"]
    assert found["cost_change_usd"] == pytest.approx((3 + 6 + 3) / 3 - 1)
    assert "| t0 | 2/3 | 1/1 | better |" in compare("old", "new", "--format", "markdown")[1]


def test_credit_is_compared_where_it_differs_and_unknown_cost_is_not(tmp_path, compare):
    store(tmp_path / "runs", "t", 1, variant="plain", credit=0.6)
    store(tmp_path / "runs", "t", 1, variant="notes", credit=0.9, cost=None)
    found = json.loads(compare("plain", "notes", "--format", "json")[1])
    assert (found["credit"]["value"], found["cost_change_usd"]) == (pytest.approx(0.3), None)


def test_an_ambiguous_side_lists_choices_that_each_work(tmp_path, compare):
    entrants = [
        ("codex", "x/m:8b", None),
        ("miniswen", "x/m:8b", None),
        ("miniswen", "x/m:8b", "notes"),
        ("miniswen", "y/m:8b", None),
    ]
    for agent, model, variant in entrants:
        store(tmp_path / "runs", "t", 1, agent=agent, model=model, variant=variant)
    for side in ("runs", "m:8b"):
        status, output = compare(side, "notes")
        assert status == 1
        assert f"{side} is ambiguous" in output
        sides = [json.loads(compare(name, "notes", "--format=json")[1])["a"] for name in choices(output)]
        assert [(each["agent"], each["model"], each["variant"]) for each in sides] == entrants
    assert len(choices(compare("typo", "notes")[1])) == 4


def choices(output):
    return shlex.split(output.partition("name one of:")[2])


def test_the_oracle_does_not_make_a_directory_ambiguous(tmp_path, compare):
    store(tmp_path / "runs", "t", 0)
    store(tmp_path / "runs", "t", 1, agent="oracle")
    found = json.loads(compare("runs", "oracle", "--format", "json")[1])
    assert (found["a"]["agent"], found["b"]["agent"]) == ("miniswen", "oracle")
    assert "A and B share 1 trial" in compare("runs", "m")[1]
