import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_lemans.cli.main import main
from pytest_lemans.session.options import DECLARED, flag
from tests.support.benches import GREETING, stored_results, write_bench, write_files

SCRIPTED = Path(__file__).parents[1] / "session/scripted.py"
NOTE_CONCURRENCY = """
def pytest_sessionstart(session):
    open("at-once", "w").write(f"{session.config.option.lemans_concurrency} {session.config.option.numprocesses}")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NONINTERACTIVE", "1")
    monkeypatch.delenv("FORCE_INTERACTIVE", raising=False)


@pytest.fixture
def lemans(capfd):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capfd.readouterr()

    return run


def scripted_bench(root=".", **scripts):
    tasks = {name: {**GREETING, "instruction.md": script} for name, script in scripts.items()}
    write_bench(root, tasks, agent={"name": "scripted"}, remarks={})


def test_a_run_takes_the_users_extensions_and_none_of_their_pytest_settings(lemans, monkeypatch):
    scripted_bench("benches/one", good="solve", bad="idle")
    settings = "[pytest]\naddopts = -k good\nlemans_attempts = 3\n"
    files = {"pytest.ini": settings, "benches/one/pytest.ini": settings, "tests/conftest.py": "raise SystemExit(9)"}
    write_files(".", {**files, "conftest.py": SCRIPTED.read_text(), "at_once.py": NOTE_CONCURRENCY})
    monkeypatch.setenv("PYTEST_ADDOPTS", "--collect-only")

    status, out, err = lemans(
        "-r", "at_once.py", "run", "--bench", "benches/one", "--no-proof", "--junit-xml", "out.xml"
    )

    assert status == 0, err
    assert [(result["task"], result["reward"]) for result in stored_results("runs")] == [("bad", 0), ("good", 1)]
    assert out.startswith(f"bench {Path.cwd()}/benches/one (2 tasks, 1 attempt)\n")
    assert out.splitlines()[-1] == "2 trials: 2 scored, 0 invalid, 1 solved (50%) · $0.0000"
    assert out.count("\n   completed  good  reward=1.0") == 1
    assert "remarks" in err
    assert "test session" not in out + err
    assert Path("at-once").read_text() == "4 None"
    assert len(list(ElementTree.parse("out.xml").iter("testcase"))) == 2
    assert not list(Path().rglob(".pytest_cache"))
    assert os.environ["PYTEST_ADDOPTS"] == "--collect-only"


def test_only_this_invocations_invalid_trials_fail_it_and_the_report_shows_all(lemans):
    scripted_bench(good="solve", flaky="fail")
    status, _, err = lemans("run", "-c", 1, "--no-proof", "--require", SCRIPTED)
    assert status == 1, err

    status, out, err = lemans("run", "-r", SCRIPTED, "-c", 1, "--no-proof", "--task", "good", "--resume")
    assert status == 0, err
    assert "2 trials: 1 scored, 1 invalid, 1 solved" in out
    assert "This run alone:\n  1 trial: 1 scored, 0 invalid, 1 solved" in err


@pytest.mark.parametrize(("script", "rate", "expected"), [("idle", 0.5, 1), ("fail solve", 1, 0)])
def test_fail_under_decides_when_given(lemans, script, rate, expected):
    scripted_bench(only=script)
    status, _, err = lemans("run", "-r", SCRIPTED, "--fail-under", rate, "--retries", 1, "-c", 1, "--no-proof")
    assert status == expected
    assert f"--fail-under {rate} is {'not met' if expected else 'met'}" in err


def test_the_grid_runs_in_a_random_order(lemans):
    """A sorted order would come up once in 10! runs."""
    write_bench(".")
    assert lemans("run", "-k", 10, "-c", 1)[0] == 0
    by_start = sorted(stored_results("runs"), key=lambda result: result["phases"][0]["started_at"])
    order = [result["index"] for result in by_start]
    assert sorted(order) == list(range(1, 11)) != order


def test_a_dry_run_runs_nothing(lemans):
    write_bench(".")
    status, out, _ = lemans("run", "--dry-run", "-k", 8)
    assert status == 0
    assert "8 trials would run" in out
    assert "4 at a time" in out
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "greting"], "Did you mean 'greeting'?"),
        (["--tag", "ruby"], "has no tag 'ruby'"),
        (["--bench", "nowhere"], "nowhere"),
        (["--bench", ""], "--bench is empty"),
        (["-k", 0], "--attempts must be 1 or more"),
        (["-c", 0], "--concurrency must be 1 or more"),
        (["-r", "missing.py"], "no such extension"),
        (["--agent", "orcale"], "unknown agent 'orcale'. Give --agent"),
        (["--bench", "broken"], "conftest.py failed to load: ZeroDivisionError"),
    ],
)
def test_a_config_error_is_one_message_and_exit_1(lemans, arguments, message):
    write_bench(".")
    write_files(write_bench("broken"), {"conftest.py": "1 / 0"})
    status, _, err = lemans("run", *arguments)
    assert status == 1
    assert err.startswith("lemans: ")
    assert err.count(message) == 1
    assert "Traceback" not in err
    assert not Path("runs").exists()


def test_a_fault_outside_the_trials_is_not_hidden_with_pytests_output(lemans):
    write_bench(".")
    Path("faulty.py").write_text("def pytest_collection_modifyitems():\n    raise RuntimeError('out of order')\n")
    status, _, err = lemans("run", "-r", "faulty.py")
    assert status == 1
    assert "out of order" in err


def test_every_option_of_the_plugin_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    assert {flag(name, "--") for name, *_ in DECLARED} <= set(words)


def test_ctrl_c_cancels_the_running_trial_and_exits_130():
    scripted_bench(slow="touch:begun+hang")
    command = [Path(sys.executable).with_name("lemans"), "run", "-r", SCRIPTED, "-k2", "-c1", "--no-proof"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        deadline = time.monotonic() + 120
        while not Path("begun").exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=120)
    assert process.returncode == 130, err
    assert [result["outcome"]["name"] for result in stored_results("runs")] == ["cancelled"]
    assert "1 trial not run; --resume runs what is left" in err
