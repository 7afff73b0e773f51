"""`lemans check` on a bench with one planted fault of each kind, and on a sound one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.cli.main import main
from pytest_lemans.results.store import Store
from tests.support.benches import GREETING, adding, write_bench, write_files

HELLO = adding({"greeting.txt": "hello\n"})
BYE = adding({"greeting.txt": "bye\n"})
STALE = "--- a/gone.txt\n+++ b/gone.txt\n@@ -1 +1 @@\n-old\n+new\n"
TWO_STEPS = "---\nmultistep: true\n---\nGreet.\n---\nOne.\n---\nTwo.\n"

BROKEN_GRADER = r"""
echo '{"checks": {"greets": "fail", "spells": "pass"}}' > "$LOGS/checks.json"
printf 'wanted </failure>]]> \033[2J\nfault: forged: line\n'
exit 1
"""
# The name of the check differs in every sandbox, so it is flaky without any luck.
FLAKY_GRADER = r"""
grep -qsx hello greeting.txt || exit 1
echo "{\"checks\": {\"steady\": \"pass\", \"id-$(cat /proc/sys/kernel/random/uuid)\": \"fail (allowed)\"}}" \
  > "$LOGS/checks.json"
"""
# The sandbox's own proxy refuses these, so no request leaves it.
FETCH = "git ls-remote http://{}.invalid/repository"

PLANTED = {
    "broken": {**GREETING, "tests/test.sh": BROKEN_GRADER},
    "unsolved": {"tests/test.sh": GREETING["tests/test.sh"]},
    "unearned": {**GREETING, "tests/test.sh": "exit 0\n"},
    "flaky": {**GREETING, "tests/test.sh": FLAKY_GRADER},
    "patched": {
        **GREETING,
        "mutants/killed.patch": BYE,
        "mutants/survivor.patch": HELLO,
        "mutants/stale.patch": STALE,
        "mutants/misnamed.diff": BYE,
        "alternatives/windows.patch": "\ufeff" + HELLO.replace("\n", "\r\n"),
        "alternatives/rejected.patch": BYE,
    },
    "sealed": {
        "solution/solve.sh": FETCH.format("agent") + " || true\n",
        "tests/test.sh": FETCH.format("grader") + " >/dev/null 2>&1 || exit 1\n",
    },
    "unbuilt": {**GREETING, "environment.patch": STALE},
}


class Checked:
    def __init__(self, folder, *arguments):
        self.cache = folder / "cache"
        command = [sys.executable, "-c", "from pytest_lemans.cli.main import main; raise SystemExit(main())"]
        done = subprocess.run(
            [*command, "check", "--bench=bench", "--junit-xml=out/check.xml", *arguments],
            cwd=folder,
            env={**os.environ, "XDG_CACHE_HOME": str(self.cache)},
            capture_output=True,
            text=True,
        )
        self.status, self.output, self.errors = done.returncode, done.stdout, done.stderr
        assert (folder / "out/check.xml").exists(), done.stderr
        self.suite = ElementTree.parse(folder / "out/check.xml").find("testsuite")
        table, *self.findings, self.summary = done.stdout.strip().split("\n\n")
        header, *rows = (re.split(r"  +", line) for line in table.splitlines())
        self.rows = {row[0]: dict(zip(header, row, strict=True)) for row in rows}

    def finding(self, heading):
        [found] = [each for each in self.findings if each.startswith(heading + "\n")]
        return found


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    agent = {"name": "claude-code", "model": "anthropic/nobody", "variants": {"terse": {"step_limit": 5}}}
    write_bench(folder / "bench", PLANTED, agent=agent, verifier={"remarks": 5})
    return Checked(folder, "--repeat=2", "-c2")


def test_each_planted_fault_is_found_and_nothing_else(planted):
    assert planted.status == 1
    assert sorted(re.findall(r"^fault: (.*)", planted.output, re.MULTILINE)) == [
        "broken: broken-solution",
        "flaky: flaky",
        "patched: patch-does-not-apply",
        "patched: rejected-alternative",
        "patched: surviving-mutant",
        "sealed: sealed-network",
        "unbuilt: invalid-trial",
        "unbuilt: invalid-trial",
        "unearned: unearned-reward",
        "unsolved: no-solution",
    ]
    shown = {
        name: [row[each] for each in ("oracle", "nop", "mutants", "alternatives")] for name, row in planted.rows.items()
    }
    assert {name: shown[name] for name in PLANTED} == {
        "broken": ["0 (credit 0)", "0", "-", "-"],
        "flaky": ["flaky", "0", "-", "-"],
        "patched": ["1 (credit 1)", "0", "1/3", "1/2"],
        "sealed": ["0 (credit 0)", "0", "-", "-"],
        "unbuilt": ["invalid", "invalid", "-", "-"],
        "unearned": ["1 (credit 1)", "1", "-", "-"],
        "unsolved": ["no solution", "0", "-", "-"],
    }
    assert {planted.rows[name]["verdict"] for name in PLANTED} == {"FAILED"}


def test_a_failure_says_why(planted):
    broken = planted.finding("fault: broken: broken-solution")
    assert "scores 0 in 2 of 2 trials" in broken
    assert "failed checks:\n    - greets\n" in broken
    assert "| wanted </failure>]]> \\x1b[2J" in broken
    flaky = planted.finding("fault: flaky: flaky")
    assert flaky.count("fail (allowed) in 1, not run in 1") == 2
    assert "steady" not in flaky
    assert "mutants/survivor.patch" in planted.finding("fault: patched: surviving-mutant")
    assert "alternatives/rejected.patch" in planted.finding("fault: patched: rejected-alternative")
    assert "gone.txt" in planted.finding("fault: patched: patch-does-not-apply")
    assert "mutants/misnamed.diff" in planted.finding("warning: patched: ignored-patch")
    assert "Add solution.patch" in planted.finding("fault: unsolved: no-solution")
    assert "applying environment.patch" in planted.output


def test_a_sealed_grader_names_its_own_refused_host_and_the_setting(planted):
    sealed = planted.finding("fault: sealed: sealed-network")
    assert "the grader was refused grader.invalid, under" in sealed
    assert "verifier.environment.network: {mode: allowlist, hosts: [grader.invalid]}" in sealed
    trial = Path(re.search(r"trial: (.*)", sealed)[1])
    assert (trial / "refused_hosts.txt").read_text() == "agent.invalid\ngrader.invalid\n"
    assert (trial / "verifier.refused_hosts.txt").read_text() == "grader.invalid\n"


def test_an_unknown_key_is_told_once(planted):
    assert (planted.output + planted.errors).count("remarks") == 1


def test_only_the_trials_behind_findings_stay_and_none_in_the_project(planted):
    named = set(re.findall(r"^  trial: (.*)", planted.output, re.MULTILINE))
    assert len(named) == 10
    assert {str(trial.directory.path) for trial in Store(planted.cache).read().trials} == named
    assert sorted(os.listdir(planted.cache.parent)) == ["bench", "cache", "out"]


def test_junit_holds_each_fault_as_text(planted):
    failed = {
        (case.get("classname"), case.get("name"), child.tag)
        for case in planted.suite
        for child in case
        if child.tag != "system-out"
    }
    assert failed == {
        *((task, "oracle", "failure") for task in ("broken", "flaky", "sealed", "unsolved")),
        *(("patched", column, "failure") for column in ("mutants", "alternatives")),
        *(("unbuilt", column, "error") for column in ("oracle", "nop")),
        ("unearned", "nop", "failure"),
    }
    assert (planted.suite.get("failures"), planted.suite.get("errors")) == ("7", "2")
    assert "</failure>]]> \\x1b[2J" in planted.suite.find("testcase[@classname='broken']/failure").text


def test_a_probe_finds_a_leak(tmp_path):
    setup = "git init -q && git add -A && {0} -m start && echo hello > greeting.txt && git add -A && {0} -m fix"
    commit = "git -c user.name=a -c user.email=a@example.invalid commit -q --allow-empty"
    history = [f"cd /app && {setup.format(commit)} && git branch later && git reset -q --hard HEAD~"]
    write_bench(tmp_path / "bench", setup={"commands": history}, verifier={"isolation": "fresh"})
    checked = Checked(tmp_path, "--probe", "--strict", "-c2")
    row = checked.rows["greeting"]
    closed, tried = map(int, row["probes"].split("/"))
    assert (checked.status, row["oracle"], row["nop"], closed) == (1, "1 (credit 1)", "0", tried - 1), checked.output
    assert "commit" in checked.suite.find("testcase[@name='probes']/failure").text


def test_a_sound_task_passes_in_process_and_its_trials_stay_out_of_reports(tmp_path, capfd):
    unseen = f"! find /app /solution /lemans ~ '{tmp_path}' -name wrong.patch 2>/dev/null | grep .\n"
    task = {
        "instruction.md": TWO_STEPS,
        "verify.1": "#!/bin/sh\ntest -f greeting.txt\n",
        "tests/test.sh": GREETING["tests/test.sh"],
        "solution.1.patch": adding({"greeting.txt": "hi\n"}),
        "solve.2.sh": "echo hello > greeting.txt\n" + unseen,
        "mutants/wrong.patch": BYE,
        "alternatives/at-once.patch": HELLO,
    }
    bench = write_bench(tmp_path / "bench", {"steps": task, "other": PLANTED["unearned"]}, agent={"name": None})
    runs, junit = tmp_path / "runs", tmp_path / "check.xml"
    status = main(["check", f"--bench={bench}", "--task=steps", f"--runs-dir={runs}", f"--junit-xml={junit}", "-c1"])
    output = capfd.readouterr().out
    assert status == 0, output
    assert re.search(r"^steps .* 1 \(credit 1\)  0    1/1      1/1 ", output, re.MULTILINE), output
    assert "other" not in output
    assert not list(Store(runs).scan())
    [kept] = (runs / ".check").iterdir()
    assert f"the trials are in {kept}" in output
    assert sorted(json.loads(file.read_text())["reward"] for file in kept.glob("*/*/result.json")) == [0, 0, 1, 1]
    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("0", "0")


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--strict"], 1)])
def test_a_warning_fails_only_under_strict_and_junit_agrees(tmp_path, capsys, flags, status):
    bench = write_bench(tmp_path / "bench", verifier={"remarks": 5})
    assert main(["check", f"--bench={bench}", "--static", f"--junit-xml={tmp_path}/check.xml", *flags]) == status
    assert "remarks" in capsys.readouterr().out
    assert bool(ElementTree.parse(tmp_path / "check.xml").findall(".//failure")) == bool(status)


@pytest.mark.parametrize(
    ("files", "flags", "said"),
    [
        ({"bench.yml": "agent: ["}, [], "bench.yml"),
        ({}, ["--task=greting"], "Did you mean 'greeting'?"),
        ({}, ["--repeat=0"], "--repeat must be 1 or more"),
        ({}, ["--static", "--probe"], "--static starts no sandbox"),
        ({}, ["--isolation=none"], "--isolation: 'none' is not a choice"),
        ({}, ["--host-path=nowhere"], "--host-path must name a folder"),
    ],
)
def test_what_stops_a_check_is_an_error_in_junit_too(tmp_path, capsys, monkeypatch, files, flags, said):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_files(write_bench(tmp_path / "bench"), files)
    assert main(["check", f"--bench={tmp_path}/bench", f"--junit-xml={tmp_path}/check.xml", *flags]) == 1
    output = capsys.readouterr()
    assert said in output.err
    assert "check passed" not in output.out
    assert said in ElementTree.parse(tmp_path / "check.xml").find(".//error").text


def test_a_mutant_is_part_of_the_task_digest(tmp_path):
    before = load_bench(write_bench(tmp_path)).tasks[0]
    write_files(before.directory, {"mutants/wrong.patch": BYE})
    after = load_bench(tmp_path).tasks[0]
    assert after.task_digest != before.task_digest
    assert after.steps == before.steps
