"""However a run ends, no sandbox is left, or `lemans cleanup` finds it."""

import os
import signal

import pytest

from pytest_lemans.cli.main import main
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.sandboxes.leftovers import RUN, TRIAL, is_abandoned
from tests.session.project import BENCH
from tests.support.sandboxes import wait_until

# `lemans cleanup` takes every abandoned sandbox of this machine, so these tests must not overlap.
pytestmark = pytest.mark.usefixtures("alone_with_abandoned_sandboxes")


@pytest.fixture
def left(project, on_backend):
    backend = builtin_backends()[on_backend["backend"]]()

    def left():
        runs = {result["run_id"] for result in project.results()}
        return [leftover for leftover in backend.leftovers() if leftover.labels.get(RUN) in runs]

    yield left
    for leftover in left():
        leftover.remove()


@pytest.fixture
def hanging_run(project, on_backend, left):
    started = []

    def start(workers):
        project.scripted_bench({"a": "touch:a+hang"}, environment=on_backend)
        started.append(project.start(BENCH, workers))
        wait_until((project.path / "a").exists)
        assert left()
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.mark.parametrize(
    ("on_backend", "workers", "number"),
    [("local", "-n0", signal.SIGINT), ("docker", "-n1", signal.SIGTERM)],
    indirect=["on_backend"],
)
def test_an_interrupted_run_leaves_nothing(project, hanging_run, left, workers, number):
    process = hanging_run(workers)
    os.killpg(process.pid, number)
    process.wait(120)
    assert project.outcomes() == [("a", "cancelled")]
    assert left() == []


def test_a_second_ctrl_c_that_cuts_the_clean_up_short_leaves_nothing(project, on_backend, left):
    project.scripted_bench({"a": "ctrl_c"}, environment={**on_backend, "backend": f"slow-{on_backend['backend']}"})
    with project.start(BENCH) as process:
        output, _ = process.communicate(timeout=120)
    assert (process.returncode, project.count("stops")) == (2, 1), output
    assert project.outcomes() == [("a", "cancelled")]
    assert left() == []


def test_cleanup_spares_a_live_run_and_takes_what_a_kill_left(project, hanging_run, left, on_backend, capsys):
    process = hanging_run("-n0")
    cleanup = ["cleanup", "--backend", on_backend["backend"]]
    assert main(cleanup) == 0
    [running] = left()
    assert not is_abandoned(running.labels)

    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    capsys.readouterr()
    assert main([*cleanup, "--dry-run"]) == 0
    assert f"would remove {running.name}, of trial {running.labels[TRIAL]}" in capsys.readouterr().out
    assert left()
    assert main(cleanup) == 0
    assert f"removed {running.name}" in capsys.readouterr().out
    assert left() == []


def test_a_crashed_workers_sandbox_is_removed_and_its_trial_is_invalid(project, on_backend, left):
    project.scripted_bench({"a": "crash", "b": "solve"}, environment=on_backend)
    project.run(BENCH, "-n1").assert_outcomes(passed=1, errors=1)
    assert project.outcomes() == [("a", "harness_crash"), ("b", "completed")]
    assert left() == []
