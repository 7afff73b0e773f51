"""The parts of `lemans check` that need no sandbox."""

import json

import pytest

from pytest_lemans.authoring.check import KEPT_CHECKS, trial_folder
from pytest_lemans.authoring.inquiries import nop_inquiry, oracle_inquiry, patch_inquiry
from pytest_lemans.bench.load import load_bench
from pytest_lemans.results.model import Outcome, Phase, Result
from pytest_lemans.results.store import Store, StoredTrial
from tests.support.benches import adding, write_bench, write_files


@pytest.fixture
def task(tmp_path):
    return load_bench(write_bench(tmp_path / "bench")).tasks[0]


@pytest.fixture
def stored(tmp_path):
    def store(reward, files=None, phases=("verifier",), outcome="completed", detail=None):
        directory = Store(tmp_path / "runs").create("greeting", "oracle", None)
        write_files(directory.path, files or {})
        result = Result(
            trial=directory.id,
            task="greeting",
            agent="oracle",
            reward=reward,
            outcome=Outcome(name=outcome, detail=detail),
            phases=[Phase(name=name) for name in phases],
        )
        return StoredTrial(directory, result)

    return store


def test_an_optional_check_that_varies_is_named_with_its_step(task, stored):
    statuses = ["pass", "pass", "fail (allowed)"]
    trials = [
        stored(1, {"checks.1.json": json.dumps({"checks": {"fast": each, "right": "pass"}})}) for each in statuses
    ]
    [finding] = oracle_inquiry(task, 3).answer(trials).findings
    assert finding.message.splitlines()[1:] == [
        "  - fast (step 1): fail (allowed) in 1, pass in 2",
        *(f"trial: {trials[index].directory.path}" for index in (0, 2)),
    ]


def test_without_checks_a_reward_that_varies_is_flaky(task, stored):
    flaky, unearned = nop_inquiry(task, 3).answer([stored(0), stored(1), stored(0)]).findings
    assert "reward 0 in 2, reward 1 in 1" in flaky.message
    assert "doing nothing scores 1 in 1 of 3 trials" in unearned.message


def test_one_invalid_trial_among_good_ones_is_a_fault(task, stored):
    answer = nop_inquiry(task, 2).answer([stored(0), stored(None, outcome="verifier_error", detail="it hung")])
    assert (answer.shown, [each.severity for each in answer.findings]) == ("invalid", ["fault"])
    assert "it hung" in answer.findings[0].message


def test_a_step_that_needs_no_work_is_a_warning(task, stored):
    [finding] = nop_inquiry(task, 1).answer([stored(0, phases=["verifier.1", "verifier"])]).findings
    assert (finding.severity, finding.message.splitlines()[0]) == ("warning", "doing nothing passes step 1")


@pytest.mark.parametrize(
    ("reward", "outcome", "rule"), [(0.5, "completed", "surviving-mutant"), (None, "verifier_error", "invalid-trial")]
)
def test_only_a_score_of_zero_kills_a_mutant(task, stored, reward, outcome, rule):
    write_files(task.directory, {"mutants/a.patch": adding({"a": "a"}), "mutants/folder.patch/file": ""})
    answer = patch_inquiry(task, "mutants").answer([stored(reward, outcome=outcome)])
    assert (answer.shown, [each.rule for each in answer.findings]) == ("0/2", ["unreadable-patch", rule])


@pytest.mark.parametrize(
    ("log", "named"),
    [
        ("curl: (6) Could not resolve host: data.invalid", "data.invalid,"),
        ("Error: getaddrinfo EAI_AGAIN data.invalid\n    at lookup", "data.invalid,"),
        ("HTTPSConnectionPool(host='data.invalid', port=443): Max retries exceeded", "data.invalid,"),
        ("Failed to open TCP connection to data.invalid:443 (getaddrinfo)", "data.invalid,"),
        ("<urlopen error [Errno -3] Temporary failure in name resolution>", "a host that it does not name"),
        ("HTTPConnectionPool(host='localhost', port=8000): Max retries exceeded", None),
        ("expected https://data.invalid/ in the page", None),
    ],
)
def test_where_no_proxy_was_asked_the_log_names_the_host(task, stored, log, named):
    trial = stored(0, {"verifier.log": log, "refused_hosts.txt": "agent.invalid\n"})
    [finding] = oracle_inquiry(task, 1).answer([trial]).findings
    assert finding.rule == ("sealed-network" if named else "broken-solution")
    assert not named or f"could not reach {named}" in finding.message


def test_a_setup_that_was_refused_a_host_gets_the_setups_setting(task, stored):
    trial = stored(None, {"refused_hosts.txt": "data.invalid\n"}, ["environment_setup"], "environment_error")
    [finding] = oracle_inquiry(task, 1).answer([trial]).findings
    assert "`environment.network: {mode: allowlist, hosts: [data.invalid]}`" in finding.fix


def test_old_evidence_goes_but_not_that_of_a_running_check(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with trial_folder(None, ()) as running:
        later = [running.with_name(f"3000-{number:02}") for number in range(KEPT_CHECKS + 2)]
        for folder in later:
            folder.mkdir()
        with trial_folder(None, ()):
            pass
        assert sorted(running.parent.iterdir()) == [running, *later[2:]]
    assert not running.exists()
