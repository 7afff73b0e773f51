"""The public API, as a script, a notebook and an extension use it."""

import importlib
import subprocess
import sys

import pytest

import pytest_lemans
from pytest_lemans.api import RunOptions
from pytest_lemans.session.options import DECLARED
from tests.docs.manual import blocks
from tests.session.project import BENCH, Project
from tests.support.benches import GREETING, write_bench
from tests.support.stored import store

# As in a notebook: an event loop is running, and the output is no file.
AS_A_CELL = """
import asyncio, contextlib, io, runpy

async def cell():
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        runpy.run_path("script.py")
        runpy.run_path("script.py")
        runpy.run_path("frame.py")
    print(output.getvalue())

asyncio.run(cell())
"""
IDLE = """
from pytest_lemans import Agent, AgentResponse

class Idle(Agent):
    def run(self, context):
        return AgentResponse()

def pytest_lemans_agents():
    return {"idle": Idle}
"""


@pytest.fixture
def project(pytester):
    return Project(pytester)


def test_the_manuals_examples_run_twice_in_one_process(project):
    write_bench(project.path / "my-bench")
    project.write({block.file: block.text for block in blocks("script")})
    done = subprocess.run([sys.executable, "-c", AS_A_CELL], capture_output=True, text=True)
    assert done.stdout.count("2 of 2 solved") == 2, done.stdout + done.stderr
    assert "greeting    1.0" in done.stdout
    assert len(project.results()) == 2


def test_a_run_with_a_gap_raises_and_keeps_its_results(project):
    project.bench({"good": GREETING, "lenient": {**GREETING, "tests/test.sh": "true"}})
    project.write({"idle.py": IDLE})
    with pytest.raises(pytest_lemans.IncompleteRun, match="1 task broken: lenient") as raised:
        pytest_lemans.run("bench", agent="idle", require="idle.py", concurrency=1)
    assert [(result.task, result.reward) for result in raised.value.results] == [("good", 0)]
    with pytest.raises(pytest_lemans.IncompleteRun, match="fail_under=1 is not met"):
        pytest_lemans.run("bench", agent="idle", require="idle.py", task="good", resume=True, fail_under=1)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"modle": "x"}, TypeError, "takes no modle"),
        ({"task": []}, pytest_lemans.ConfigError, "task cannot be"),
        ({"attempts": 0}, pytest_lemans.ConfigError, "--attempts must be 1 or more"),
    ],
)
def test_a_bad_option_is_named(project, options, error, words):
    with pytest.raises(error, match=words):
        pytest_lemans.run(project.bench(), **options)


def test_read_results_gives_what_a_report_counts_and_hides_no_loss(tmp_path):
    for trial, reward, digest, hour in (("a__1", 1, "old", 1), ("a__2", 0, "new", 2), ("a__3", None, "new", 3)):
        store(tmp_path, trial, reward, task_digest=digest, phases=[{"name": "agent", "started_at": hour * 3600}])
    assert [result.as_row()["solved"] for result in pytest_lemans.read_results(tmp_path)] == [0, None]
    assert len(pytest_lemans.read_results(tmp_path, all_versions=True)) == 3
    (tmp_path / "m/a__1/result.json").write_text("{")
    with pytest.raises(pytest_lemans.ConfigError, match=r"a__1/result\.json is not a readable result"):
        pytest_lemans.read_results(tmp_path)


def test_every_public_name_exists_and_run_takes_every_flag():
    assert [getattr(pytest_lemans, name).__name__ for name in pytest_lemans.__all__] == pytest_lemans.__all__
    assert set(RunOptions.__annotations__) ^ {name for name, *_ in DECLARED} == {"bench"}
    for module, name in (("agents.protocol", "Agent"), ("errors", "ConfigError"), ("sandboxes.protocol", "Sandbox")):
        assert getattr(importlib.import_module(f"pytest_lemans.{module}"), name) is getattr(pytest_lemans, name)


@pytest.mark.parametrize("flag", ["-q", "--no-summary"])
def test_the_runs_files_are_written_however_quiet_pytest_is(project, flag):
    project.bench()
    assert project.run(BENCH, flag).ret == 0
    assert project.summary()["solved"] == 1
