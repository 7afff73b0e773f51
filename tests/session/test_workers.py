import os
import signal

import pytest

from tests.session.project import BENCH
from tests.support.provider import wait_until


def test_no_trial_waits_behind_a_slow_one_even_after_a_crash(project):
    """The first trial ends only after the last, so the other worker and its replacement must run all between."""
    scripts = {"a": "wait:last+solve", "b": "solve", "c": "crash solve", "d": "solve", "e": "touch:last+solve"}
    project.scripted_bench(scripts)

    project.run(BENCH, "-n2", "--lemans-retries=1").assert_outcomes(passed=5)

    assert project.verdicts() == {f"{task}[scripted-1]": "pass" for task in scripts}
    assert ("c", "harness_crash") in project.outcomes()
    assert len(project.summary()["superseded_trial_ids"]) == 1


def test_more_crashes_than_xdist_restarts_by_default_lose_no_trial(project):
    project.scripted_bench({"a": "crash fail crash", "b": "solve"})

    result = project.run(BENCH, "-n1", "--lemans-retries=5")

    assert project.verdicts() == {"a[scripted-1]": "error", "b[scripted-1]": "pass"}
    assert [outcome for _, outcome in project.outcomes()].count("harness_crash") == 5
    assert len(project.results()) == 7
    assert "harness_crash: the worker that ran this trial" in result.text


def test_trials_lost_to_the_users_own_restart_cap_are_named(project):
    project.scripted_bench({"a": "solve", "b": "crash", "c": "solve"})
    gate = ("--lemans-fail-under=0", "--lemans-max-invalid=1")

    result = project.run(BENCH, "-n1", "--max-worker-restart=0", "--lemans-retries=1", *gate)

    assert result.ret == 1
    assert "1 trial not run" in result.text
    assert project.verdicts() == {"a[scripted-1]": "pass", "b[scripted-1]": "error", "c[scripted-1]": "skipped"}


def test_a_worker_that_dies_before_its_trial_stores_anything(project):
    project.bench()
    project.write({"conftest.py": "import os\n\ndef pytest_runtest_setup():\n    os._exit(1)\n"})

    project.run(BENCH, "-n1", "--lemans-retries=1").assert_outcomes(errors=1)

    assert project.outcomes() == [("greeting", "harness_crash")] * 2


def test_a_replacement_agrees_on_ids_once_the_runs_directory_exists(project):
    (project.path / "pytest.ini").unlink()
    project.scripted_bench({"a": "crash solve"})
    (project.path / "conftest.py").rename(project.path / "bench/conftest.py")
    project.write({"bench/pytest.ini": "[pytest]\n", "test_here.py": "def test_here(): pass", "tox.ini": "[pytest]\n"})

    result = project.run("--lemans-bench", "bench", "--lemans-runs-dir", "runs", "-n1", "--lemans-retries=1")

    result.assert_outcomes(passed=1)


def test_ordinary_tests_keep_their_session_fixtures_and_survive_a_crash(project):
    project.bench()
    project.write(
        {
            "conftest.py": """
import pytest

@pytest.fixture(scope="session", autouse=True)
def once():
    open("setups.count", "a").write(".")
    yield
    open("teardowns.count", "a").write(".")
""",
            "test_a.py": "import os\n\ndef test_dies(): os._exit(1)\n\ndef test_after(): pass\n",
            "test_b.py": "def test_one(): pass\n\ndef test_two(): pass\n",
        }
    )

    project.run("-o", "lemans_bench=bench", "-n1").assert_outcomes(passed=4, failed=1)

    assert (project.count("setups"), project.count("teardowns")) == (2, 1)


@pytest.mark.parametrize(
    ("workers", "number", "send"),
    [
        ("-n0", signal.SIGINT, os.killpg),
        ("-n0", signal.SIGTERM, os.kill),
        ("-n2", signal.SIGINT, os.killpg),
        ("-n2", signal.SIGTERM, os.killpg),
        ("-n2", signal.SIGTERM, os.kill),
    ],
)
def test_an_interrupt_cancels_running_trials_and_still_reports(project, workers, number, send):
    project.scripted_bench({"a": "solve", "b": "spend:2+touch:b+hang", "c": "touch:c+hang", "d": "solve"})
    running = ["b"] if workers == "-n0" else ["b", "c"]

    with project.start(BENCH, workers, "--lemans-retries=1") as process:
        try:
            wait_until(lambda: all((project.path / name).exists() for name in running))
            send(process.pid, number)
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()

    assert process.returncode == 2, output
    assert "Traceback" not in output
    assert project.outcomes() == [("a", "completed"), *((name, "cancelled") for name in running)]
    assert f"1 scored, {len(running)} invalid" in output
    assert project.verdicts() == {"a[scripted-1]": "pass", **{f"{name}[scripted-1]": "error" for name in running}}
    summary = project.summary()
    assert (summary["cost_usd"], summary["skipped"]) == (2, 3 - len(running))


def test_a_worker_loads_nothing_that_no_trial_uses(project, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS")
    project.bench()
    project.write(
        {
            "conftest.py": (
                "import pathlib, sys\n"
                "def pytest_runtest_teardown(): pathlib.Path('modules').write_text(' '.join(sys.modules))\n"
            )
        }
    )

    project.pytester.runpytest_subprocess(BENCH, "-n1").assert_outcomes(passed=1)

    loaded = set((project.path / "modules").read_text().split())
    assert "pytest_lemans.trial.procedure" in loaded
    assert not loaded & {"anyio", "yaml", "litellm", "docker", "pytest_lemans.session.controller"}
