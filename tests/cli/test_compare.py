import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_lemans.cli.main import main
from pytest_lemans.reports.rows import read_rows
from pytest_lemans.reports.run_files import Note, RunFiles
from tests.reports.statistics.stores import store, sweep

GATE = "--fail-on-regression"
TEN = "1111111111 "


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
        ("11111 " * 5, "00000 " * 5, [GATE], 1, "a regression (one-sided p < 0.0001 on these 5 tasks)"),
        ("11111 " * 5, "00000 " * 5, [], 0, "too few tasks to tell"),
        ("1 " * 6, "0 " * 5 + "1", [GATE], 1, "p = 0.0312"),
        (TEN * 30, "0000000000 " * 5 + TEN * 25, [GATE], 1, "a regression"),
        (TEN * 30, "0--------- " * 5 + "1--------- " * 25, [GATE], 3, "270 of B's 300 trials invalid or unreadable"),
        ("11 " * 6, "1- " + "11 " * 5, [GATE], 3, "1 of B's 12 trials invalid"),
        ("1- " + "11 " * 5, "11 " * 6, [GATE], 3, "1 of A's 12 trials invalid"),
        ("11 " * 6, "1- " + "11 " * 5, [GATE, "--max-invalid=0.1"], 0, "gate passed"),
        ("11 " * 6, "0- " + "00 " * 5, [GATE], 1, "a regression"),
        ("1 " * 4, "0 " * 4, [GATE], 3, "to show even a total collapse"),
        ("1 " * 4, "1 " * 4, [GATE], 3, "to show even a total collapse"),
        ("1 " * 3 + "0 " * 27, "0 " * 30, [GATE], 3, "to show even a total collapse"),
        ("1", "1", [GATE, "--no-such-flag"], 2, "unrecognized arguments"),
        ("1", "1", [GATE, "--margin=x"], 2, "invalid float value"),
        ("1 " * 6, "0 " + "1 " * 5, [GATE], 0, "no clear difference: 1 of 6 common tasks flipped"),
        ("1 1", "1 -", [GATE], 3, "B has only invalid trials of 1 task: t1"),
        ("1", "1 1", [GATE], 3, "A did not face 1 task of 2: t1"),
        ("1 1", "1", [], 0, "B did not face"),
        ("1 " * 7, "0 " * 6, [GATE], 1, "a regression"),
        ("1", "", [GATE], 3, "B has no scored trial of 1 task"),
        ("1", "", [], 2, "no matching results in b"),
        ("1", "1", [GATE, "--margin", "5"], 2, "write 0.05"),
        ("1", "1", ["--margin", "0.1"], 2, "add --fail-on-regression"),
    ],
)
def test_verdicts_and_exit_codes(tmp_path, compare, before, after, flags, status, words):
    for name, tasks in (("a", before), ("b", after)):
        (tmp_path / name).mkdir()
        sweep(tmp_path / name, tasks)
    found, output = compare("a", "b", *flags)
    assert words in output
    assert found == status


def test_tasks_that_were_edited_between_the_sides_are_no_evidence(tmp_path, compare):
    sweep(tmp_path / "a", "1 " * 6, task_digest="before")
    sweep(tmp_path / "b", "1 " * 6, task_digest="after")
    status, output = compare("a", "b", GATE)
    assert (status, "6 tasks changed between A and B (the task's files)" in output) == (3, True)


def test_a_changed_grading_is_no_evidence_and_a_changed_agent_is_the_point(tmp_path, compare):
    for name, isolation, limit in (("a", "fresh", 9), ("b", "shared", 9), ("c", "fresh", 5)):
        sweep(
            tmp_path / name, "1 " * 6, settings={"verifier": {"isolation": isolation}, "agent": {"step_limit": limit}}
        )
    assert [compare("a", other, GATE)[0] for other in "bca"] == [3, 0, 3]


def test_an_unreadable_trial_is_missing_evidence_and_a_replaced_one_is_not(tmp_path, compare):
    def at(second):
        return {"index": 1, "phases": [{"name": "agent", "started_at": f"2026-01-01T00:00:0{second}Z"}]}

    for name in "ab":
        sweep(tmp_path / name, "1 " * 6, **at(2))
    replaced = store(tmp_path / "b", "t0", None, **at(1))
    assert compare("a", "b", GATE)[0] == 0
    (replaced.path / "result.json").write_text("{")
    assert compare("a", "b", GATE)[0] == 3


def test_what_the_latest_run_did_not_try_is_missing_evidence(tmp_path, compare):
    for name in "ab":
        sweep(tmp_path / name, "1 " * 6)
    RunFiles(run_id="r", rows=read_rows([tmp_path / "b"]).rows, skipped=2).write(tmp_path / "b")
    status, output = compare("a", "b", GATE)
    assert (status, "B: the latest run in b" in output) == (3, True)


@pytest.mark.parametrize("kind", ["broken", "unsupported"])
def test_a_task_that_neither_side_could_try_is_missing_evidence(tmp_path, compare, kind):
    for name in "ab":
        sweep(tmp_path / name, "1 " * 6)
    _, agent, model, variant = read_rows([tmp_path / "b"]).rows[0].place
    note = {"task": "t9", "agent": agent, "variant": variant, "kind": kind, "reason": "GPU", "trials": 1}
    Note(**note, model="another/model", found_at="2026-01-01T00:00:00Z").store(tmp_path / "b")
    assert compare("a", "b", GATE)[0] == 0
    Note(**note, model=model, found_at="2026-01-01T00:00:00Z").store(tmp_path / "b")
    status, output = compare("a", "b", GATE)
    assert (status, "B: its runs found broken or unsupported: t9" in output) == (3, True)


def test_an_earlier_run_does_not_pass_for_one_that_died(tmp_path, compare):
    for name in "ab":
        sweep(tmp_path / name, "1 " * 6)
    RunFiles(run_id="r", rows=read_rows([tmp_path / "b"]).rows).write(tmp_path / "b")
    assert compare("a", "b", GATE)[0] == 0
    assert main(["run", "--runs-dir=b", "--atempts=3"]) == 1
    status, output = compare("a", "b", GATE)
    assert (status, "did not finish" in output) == (3, True)


def test_a_reader_that_has_gone_does_not_turn_the_gate_green(tmp_path):
    sweep(tmp_path / "a", "1 " * 6)
    sweep(tmp_path / "b", "0 " * 6)
    reader, writer = os.pipe()
    os.close(reader)
    command = [Path(sys.executable).with_name("lemans"), "compare", "a", "b", GATE]
    assert subprocess.run(command, cwd=tmp_path, stdout=writer).returncode == 1
    os.close(writer)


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
        assert status == 2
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
