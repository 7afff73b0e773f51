"""A folder of task.toml tasks with no bench.yml, run on Docker as a user would run it."""

import os
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from tests.support import toml_tasks
from tests.support.benches import stored_results
from tests.support.docker import test_image

SECRET = "a value that no filter would take for a key"
RUNNABLE = ("allowed", "multistep", "plain", "separate", "server")


def check_tasks(folder):
    plain = test_image("plain")
    tasks = {
        "plain": toml_tasks.plain(test_image("no-git")),
        "multistep": toml_tasks.multistep(plain),
        "separate": toml_tasks.separate(plain),
        "server": toml_tasks.server(test_image("full")),
        "allowed": toml_tasks.reading("PASSPHRASE", len(SECRET), plain),
        "withheld": toml_tasks.reading("PATH", 0, plain),
        "gpu": toml_tasks.needing_a_gpu(),
    }
    toml_tasks.write_tasks(folder / "bench", tasks)
    main = "from pytest_lemans.cli.main import main; raise SystemExit(main())"
    flags = ["--bench=bench", "--env=PASSPHRASE", "--runs-dir=runs", "--junit-xml=junit.xml", "-c2"]
    ran = subprocess.run(
        [sys.executable, "-c", main, "check", *flags],
        cwd=folder,
        env=os.environ | {"PASSPHRASE": SECRET},
        capture_output=True,
        text=True,
    )
    text = ran.stdout + ran.stderr
    assert ran.returncode == 0, text
    (folder / "printed.txt").write_text(text)


@pytest.fixture(scope="module")
def run(made_once):
    folder = made_once("harbor", check_tasks)
    [trials] = {file.parent.parent.parent for file in (folder / "runs").rglob("result.json")}
    results = {(result["task"], result["agent"]): result for result in stored_results(trials)}
    return SimpleNamespace(folder=folder, text=(folder / "printed.txt").read_text(), results=results)


def test_the_oracle_scores_1_and_nop_0(run):
    assert {key: (result["outcome"]["name"], result["reward"]) for key, result in run.results.items()} == {
        (task, agent): ("completed", reward) for task in RUNNABLE for agent, reward in (("oracle", 1), ("nop", 0))
    }


def test_what_cannot_be_given_is_skipped_with_its_reason(run):
    verdicts = {line.split()[0]: line.split()[-1] for line in run.text.split("\n\n")[0].splitlines()}
    cases = ElementTree.parse(run.folder / "junit.xml").iter("testcase")
    skips = {case.get("classname"): skip.get("message") for case in cases for skip in case.iter("skipped")}

    assert (verdicts["gpu"], verdicts["withheld"]) == ("SKIPPED", "SKIPPED")
    assert skips.keys() == {"gpu", "withheld"}
    assert "GPU" in skips["gpu"]
    assert "--env PATH" in skips["withheld"]
    assert "check passed: 7 tasks (2 skipped)" in run.text


def test_an_allowed_variable_is_stored_nowhere(run):
    files = [file for file in run.folder.rglob("*") if file.is_file()]

    assert {"key", "oracle.log", "verifier.log"} <= {file.name for file in files}
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []
    assert SECRET not in run.text


def test_the_result_and_the_check_say_what_the_grader_kept(run):
    verifier = run.results["server", "oracle"]["settings"]["verifier"]

    assert (verifier["keep_processes"], verifier["network"]["mode"]) == (True, "public")
    assert "open-grader-network" in run.text
    assert run.results["server", "oracle"]["isolation"] == "sealed"
    assert "kept-processes" not in run.text


def test_an_image_that_is_meant_to_hold_the_tests_is_no_leak(run):
    assert "leak-in" not in run.text


def test_a_step_below_its_minimum_ends_the_trial(run):
    def phases(agent):
        return [phase["name"] for phase in run.results["multistep", agent]["phases"]]

    assert "agent.2" in phases("oracle")
    assert "agent.2" not in phases("nop")
