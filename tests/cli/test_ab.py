"""`lemans ab`, with a scripted model that does what AGENTS.md tells it."""

import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_lemans.cli.main import main
from tests.support.benches import GREETING, stored_results, write_bench, write_files
from tests.support.provider import COST_PER_REPLY, PRICES, bash, borrow_shared_gateway, failure, shared_provider

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
TASKS = dict.fromkeys(("one", "two"), GREETING)
QUICK = ["--no-proof", "--isolation=shared", "--margin=0.5", "--max-trials=60", "-c1"]
IN_PYTEST = [flag.replace("--", "--lemans-") for flag in QUICK[:-1]]


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t", *arguments], check=True, capture_output=True)


def obey(request):
    told = json.dumps(request)
    if "Break down" in told:
        return failure(400, "No such parameter.")
    return bash(f"echo {'goodbye' if 'Say goodbye' in told else 'hello'} >greeting.txt; {SUBMIT}")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    borrow_shared_gateway(monkeypatch)
    return shared_provider().script(obey)


def bench_of(script, **agent):
    settings = {"name": "miniswen", "model": script.model, "prices": {script.model: PRICES}, "cost_limit": 1}
    write_bench("bench", TASKS, agent=settings | agent)


def with_variants(script, **notes):
    write_files("bench", {f"{name}.md": text for name, text in notes.items()})
    bench_of(script, variants={name: {"files": [[f"{name}.md", "AGENTS.md"]]} for name in notes})


def found():
    return json.loads(Path("runs/summary.json").read_text())["ab"]


def test_a_spoiling_branch_goes_red_early_and_a_harmless_one_green_on_mains_stored_trials(script, capfd):
    bench_of(script, files=[["../AGENTS.md", "AGENTS.md"]])
    write_files(".", {"AGENTS.md": "Main's advice.\n", ".gitignore": "runs\n"})
    git("init", "-qb", "main")
    git("add", "-A")
    git("commit", "-qm", "Start")
    ab = ["ab", "--bench=bench", "--base=main", *QUICK]

    def calls_for_main():
        return sum("Main's advice." in json.dumps(request) for request in script.requests)

    assert (main(ab), script.requests, found()["verdict"]) == (0, [], "no_different")
    assert main(["run", "--bench=bench", "--resume", *QUICK[:2], "-c1"]) == 0

    write_files(".", {"AGENTS.md": "Other advice.\n"})
    assert main(ab) == 0
    pairs = found()["pairs"]
    assert (found()["verdict"], calls_for_main(), len(script.requests)) == ("no_different", pairs, 2 * pairs)
    assert found()["per_solved"]["cost_usd"]["b"] == pytest.approx(COST_PER_REPLY)

    write_files(".", {"AGENTS.md": "Say goodbye.\n"})
    capfd.readouterr()
    assert main([*ab, "--dry-run", "--max-cost=2"]) == 0
    assert re.search(r"(?s)at \$2 \(--max-cost\).*to show a change of 20 points: about", capfd.readouterr().out)
    assert main([*ab, "--junit-xml=out.xml"]) == 1

    assert (found()["verdict"], calls_for_main()) == ("worse", pairs)
    assert len(script.requests) - 2 * pairs == found()["pairs"] < 10
    assert {each["task"] for each in found()["flipped"]} == set(TASKS)
    verdict = ElementTree.parse("out.xml").find(".//testcase[@name='verdict']/failure").text
    for place in (capfd.readouterr().out, Path("runs/summary.md").read_text(), verdict):
        assert "WORSE: the work tree solves less than main" in place
    tallies = re.findall(r"^(.*?) +\d+ trials:", Path("runs/summary.md").read_text(), re.MULTILINE)
    assert tallies == ["main", "the work tree"]
    summary = json.loads(Path("runs/summary.json").read_text())
    assert {group["variant"]: group["solve_rate"] for group in summary["groups"]} == {"base": 1, None: 0}


def test_the_budget_leaves_it_undecided_and_pytest_goes_on(script, pytester, monkeypatch, tmp_path, capfd):
    monkeypatch.chdir(tmp_path)
    with_variants(script, bad="Say goodbye.", good="Be kind.", third="Unused.")

    assert main(["ab", "bad", "good", "--bench=bench", f"--max-cost={5.5 * COST_PER_REPLY}", *QUICK]) == 3
    assert (found()["pairs"], len(script.requests)) == (2, 5)
    assert "deciding takes about" in capfd.readouterr().out

    result = pytester.runpytest_inprocess("--lemans-bench=bench", "--lemans-ab=bad,good", *IN_PYTEST)

    assert (result.ret, len(script.requests)) == (0, 2 * found()["pairs"])
    result.stdout.fnmatch_lines(["BETTER: good solves more than bad"])


def test_an_invalid_trial_is_tried_again_and_then_helps_nobody(script, capfd):
    with_variants(script, good="Be kind.", broken="Break down.")

    assert main(["ab", "good", "broken", "--bench=bench", "--retries=1", *QUICK]) == 3

    assert sorted((each["variant"], each["outcome"]["scored"]) for each in stored_results("runs")) == [
        *[("broken", False)] * 2,
        ("good", True),
    ]
    assert "stayed invalid" in capfd.readouterr().out


def test_in_pytest_the_real_agent_runs_and_a_skipped_trial_ends_it(script, pytester, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with_variants(script, bad="Say goodbye.", good="Be kind.")
    skip = "def pytest_collection_modifyitems(items):\n    [i.add_marker('skip') for i in items if 'B-2]' in i.name]"
    write_files(".", {"pytest.ini": "[pytest]\nlemans_bench = bench\n", "conftest.py": skip})

    result = pytester.runpytest_inprocess("--lemans-ab=bad,good", *IN_PYTEST)

    assert (result.ret, found()["pairs"], len(script.requests)) == (3, 2, 5)
    result.stdout.fnmatch_lines(["*B-2[]] was skipped"])


def test_with_several_workers_it_stops_soon_after_the_verdict(script):
    with_variants(script, bad="Say goodbye.", good="Be kind.")

    assert main(["ab", "good", "bad", "--bench=bench", *QUICK, "-c3", "--max-cost=20"]) == 1

    assert len(script.requests) == len(stored_results("runs")) < 40


def test_a_broken_task_costs_nothing_and_is_never_green(script, capfd):
    with_variants(script, one="One.", other="Other.")
    write_files("bench/tasks/two", {"instruction.md": "---\ntags: {\n---\nGreet.\n"})

    assert (main(["ab", "one", "other", "--bench=bench", *QUICK]), script.requests) == (3, [])
    assert "these tasks cannot run: two" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["one"], "name two sides"),
        (["one", "one"], "the same side"),
        (["one", "othre"], "'othre' is no variant"),
        (["one", "openai/gpt-4o"], "could be any of"),
        (["one", "other", "--margin=10"], "between 0 and 1"),
        (["--base=main", "--variant=one"], "--base main: "),
        (["one", "other", "--variant=no"], "has no variant 'no'"),
    ],
)
def test_a_mistake_exits_2(script, capfd, words, said):
    with_variants(script, one="One.", other="Other.")

    assert main(["ab", "--bench=bench", *words]) == 2
    assert said in capfd.readouterr().err


def test_a_run_takes_only_the_named_variant(script, capfd):
    with_variants(script, one="One.", other="Other.")

    assert main(["run", "--bench=bench", "--variant=other", "--dry-run"]) == 0
    assert "2 trials would run" in capfd.readouterr().out
