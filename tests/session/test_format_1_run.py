"""A run as commit 84fa496 stored it, and what that version reported of it. The files are never edited."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_lemans.cli.main import main
from tests.session.project import BENCH
from tests.support.provider import borrow_shared_gateway, shared_provider, submit

STORED = Path(__file__).with_name("format-1-run")


@pytest.fixture
def stored(project):
    shutil.copytree(STORED / "bench", "bench")
    shutil.copytree(STORED / "stored", "runs")


def as_far_as(old, new):
    """`new` without the keys that later versions added."""
    if isinstance(old, dict):
        return {key: as_far_as(value, new[key]) for key, value in old.items()}
    return [as_far_as(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


@pytest.mark.parametrize("command", ["report", "leaderboard"])
def test_it_reports_the_same_figures(stored, capsys, command):
    old = json.loads((STORED / f"{command}.json").read_text())
    del old["format"]
    assert main([command, "--format=json"]) == 0
    assert as_far_as(old, json.loads(capsys.readouterr().out)) == old


def test_it_resumes_without_a_model_call_and_pools_with_further_attempts(project, stored, monkeypatch, capsys):
    script = shared_provider().script(submit(), model="openai/scripted")
    for name, value in shared_provider().environment.items():
        monkeypatch.setenv(name, value)
    borrow_shared_gateway(monkeypatch)
    with open("bench/bench.yml", "a") as file:
        file.write("# A comment changes nothing.\n")
    old = project.summary()
    del old["format"], old["run_id"]

    as_then = (BENCH, "--lemans-resume", "--lemans-isolation=shared")
    project.run(*as_then).assert_outcomes(passed=4, failed=2)
    assert (script.requests, as_far_as(old, project.summary())) == ([], old)

    project.run(*as_then, "--lemans-attempts=2", "--lemans-task=kind")
    assert len(script.requests) == 2
    capsys.readouterr()
    main(["report", "--format=json"])
    summary = json.loads(capsys.readouterr().out)["summary"]
    assert (summary["scored"], summary["older_trials"]) == (8, 0)
