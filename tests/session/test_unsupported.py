"""Tasks that cannot run here, whether their files or a check before the first trial says so."""

from xml.etree import ElementTree

import pytest

from pytest_lemans.cli.main import main
from tests.session.project import BENCH, assert_refused
from tests.support import toml_tasks
from tests.support.benches import GREETING

PICKY = """
from pytest_lemans.agents.reference import OracleAgent
from pytest_lemans.errors import UnsupportedError

class Picky(OracleAgent):
    def check(self, task):
        if task.name == "refused":
            raise UnsupportedError("it wants a <lathe>")

def pytest_lemans_agents():
    return {"picky": Picky}
"""
PICKED = (BENCH, "--lemans-agent=picky")


@pytest.fixture
def mixed(project):
    project.write({"conftest.py": PICKY})
    bench = project.bench({"greeting": GREETING, "refused": GREETING})
    toml_tasks.write_tasks(bench / "tasks", {"gpu": toml_tasks.needing_a_gpu()})
    return project


def test_they_are_skipped_with_the_reason_everywhere(mixed, workers):
    result = mixed.run(*PICKED, workers, "--lemans-max-cost=5", "--lemans-fail-under=1")

    assert result.ret == 1, result.text
    assert "is not met: 2 tasks skipped as unsupported: gpu, refused" in result.text
    result.assert_outcomes(passed=1, skipped=2)
    assert mixed.outcomes() == [("greeting", "completed")]
    summary = mixed.summary()
    assert (summary["trials"], summary["skipped"], "budget_cut" in summary) == (1, 2, False)
    reasons = {entry["task"]: entry["reason"] for entry in summary["unsupported"]}
    assert "GPU" in reasons["gpu"]
    assert reasons["refused"] == "it wants a <lathe>"
    messages = [skip.get("message") for skip in ElementTree.parse(mixed.path / "junit.xml").iter("skipped")]
    assert sorted(messages) == sorted(reasons.values())
    for task, reason in reasons.items():
        assert f"{task}: {reason}" in result.text
        assert f"{task}: {reason}" in (mixed.path / "runs/summary.md").read_text()


def test_a_dry_run_names_them_and_counts_them_in_no_forecast(mixed):
    text = mixed.run(*PICKED, "--lemans-dry-run").text

    assert "1 trial would run, and 0 would be reused" in text
    assert "2 trials of 2 tasks skipped as unsupported" in text
    assert "refused: it wants a <lathe>" in text


def test_a_run_that_skips_everything_is_red_and_so_is_the_gate(mixed, capsys):
    assert [mixed.run(*PICKED, f"--lemans-shard={number}/3").ret for number in (1, 2, 3)] == [1, 0, 1]
    assert main(["run", "--bench=bench", "-c1", "--task=gpu", "--runs-dir=other"]) == 1
    capsys.readouterr()

    assert main(["gate", "runs", "--fail-under=1"]) == 1
    assert "refused: it wants a <lathe>" in capsys.readouterr().out
    assert (mixed.summary()["skipped"], len(mixed.summary()["unsupported"])) == (2, 2)


def test_the_commands_say_so(mixed, capsys):
    assert main(["tasks", "--bench=bench"]) == 0
    assert "gpu will be skipped: " in capsys.readouterr().err
    assert main(["shell", "gpu", "--bench=bench"]) == 1
    assert "GPU" in capsys.readouterr().err
    assert main(["doctor", "--bench=bench", "--backend=local"]) == 0
    assert "task gpu: It will be skipped: " in capsys.readouterr().out


@pytest.mark.parametrize(("given", "message"), [("KEY=hunter2", "without a value"), ("hunter2 x", "one variable's")])
def test_lemans_env_takes_a_name_and_repeats_nothing_else(mixed, given, message):
    result = mixed.run(BENCH, f"--lemans-env={given}")

    assert_refused(result, message)
    assert "hunter2" not in result.text
