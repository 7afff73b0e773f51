import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import EnvironmentSettings, Image, Network, Resources
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.daytona import machine
from pytest_lemans.sandboxes.daytona.account import Service
from pytest_lemans.sandboxes.daytona.backend import DaytonaBackend
from pytest_lemans.sandboxes.protocol import SandboxSpec, fingerprint
from pytest_lemans.testing.conformance import output_of, sleepers
from pytest_lemans.trial.procedure import run_trial
from tests.support.benches import stored_results, write_files
from tests.support.daytona.real import real_service_wanted
from tests.support.trials import request_for, run_task, running

pytestmark = pytest.mark.skipif(real_service_wanted(), reason="these tests steer the stand-in")

EXAMPLE = Path(__file__).resolve().parents[3] / "example_bench"
ENVIRONMENT = EnvironmentSettings("daytona", Image("plain", "python:3.12-slim"), network=Network("none"))
ON_DAYTONA = {"backend": "daytona", "image": "python:3.12-slim"}
COUNTING = {"tests/test.sh": "echo graded >>count; [[ $(echo $(<count)) == 'setup agent graded' ]] || exit 1\n"}


def spec_with(**settings):
    return SandboxSpec(replace(ENVIRONMENT, **settings), {"lemans.task": "sample"})


def counted_trial(root, isolation):
    """It scores 1 only if the setup, the agent's command and the grader each ran exactly once."""
    run_task(
        root,
        COUNTING,
        running("echo agent >>count; sleep 999 &"),
        environment={**ON_DAYTONA, "setup": ["echo setup >>count"]},
        verifier={"isolation": isolation, "environment": {"network": {"mode": "allowlist", "hosts": ["a.invalid"]}}},
    )
    [result] = stored_results(root / "runs")
    return result


@pytest.mark.parametrize(
    ("hosts", "reason"),
    [
        (("example.com", "192.0.2.1"), "cannot mix"),
        (tuple(f"192.0.2.{number}" for number in range(11)), "at most 10"),
        (tuple(f"host{number}.invalid" for number in range(11)), "at most 10 domains"),
        (("mirror",), "full domain names"),
    ],
)
def test_an_allowlist_of_any_phase_that_daytona_cannot_hold_is_refused_early(daytona, hosts, reason):
    with pytest.raises(ConfigError, match=reason):
        DaytonaBackend().check(SandboxSpec(ENVIRONMENT, policies=(Network("allowlist", hosts),)))


def test_a_missing_key_or_image_and_a_foreign_platform_are_refused_early(daytona, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAYTONA_API_KEY")
    for settings, fix in (({}, "DAYTONA_API_KEY"), ({"image": None}, "image"), ({"platform": "linux/arm64"}, "amd64")):
        with pytest.raises(ConfigError, match=fix):
            DaytonaBackend().check(spec_with(**settings))


def test_resources_labels_and_lifetime_reach_the_service_and_an_expiry_names_its_setting(daytona):
    sandbox = DaytonaBackend().start(spec_with(resources=Resources(3, 1500, 4096), sandbox_ttl=0.001))
    [build], [made] = daytona.builds, daytona.created
    assert (build.cpu, build.memory, build.disk, sandbox.image_id) == (3, 2, 4, build.name)
    assert (made.labels["lemans.task"], made.request.ttl_minutes) == ("sample", 1)
    daytona.kill(made.id)
    with pytest.raises(SandboxError, match=r"environment\.sandbox_ttl"):
        sandbox.exec("true")


@pytest.mark.parametrize("mode", ["public", "none"])
def test_a_tier_that_cannot_close_the_network_refuses_the_trial_before_the_agent_runs(daytona, tmp_path, mode):
    daytona.enforces_network = False
    agent = running("true")
    network = {"network": {"mode": mode}}
    run_task(tmp_path, COUNTING, agent, environment={**ON_DAYTONA, **network}, agent={"environment": network})
    [result] = stored_results(tmp_path / "runs")
    assert (result.get("reward"), agent.results, daytona.sandboxes) == (None, [], {})
    assert "tier" in str(result["outcome"])


def test_a_policy_that_the_record_does_not_show_is_refused(daytona):
    sandbox = DaytonaBackend().start(spec_with())
    daytona.created[0].network["network_block_all"] = False
    with pytest.raises(SandboxError, match=r"has not applied.*tier"):
        sandbox.switch_network(Network("none"))


def test_a_command_that_kills_the_processes_around_it_is_a_result_and_runs_once(daytona):
    sandbox = DaytonaBackend().start(spec_with())
    assert sandbox.exec("echo ran >>count; kill -9 $PPID; sleep 999").exit_code == 137
    assert sleepers(sandbox) == []
    assert sandbox.exec("echo ran >>count; kill 0").exit_code == 143
    assert output_of(sandbox, "rm -rf /tmp/* /dev/shm/* 2>/dev/null; cat count") == "ran\nran\n"


@pytest.mark.parametrize(
    ("kind", "after", "isolation"),
    [(408, True, "shared"), (429, False, "shared"), (503, True, "fresh"), ("drop", True, "shared")],
)
def test_a_trial_whose_every_call_fails_once_scores_the_same(daytona, tmp_path, monkeypatch, kind, after, isolation):
    monkeypatch.setattr(machine, "RETRY_PAUSES", (0.001,) * 6)
    fault = daytona.inject(kind, first_try=True, after=after)
    result = counted_trial(tmp_path, isolation)
    assert (result.get("reward"), daytona.sandboxes) == (1, {}), result["outcome"]
    assert fault.hits > 20


def test_conflicts_cost_no_grade_and_leak_no_sandbox(daytona, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "RETRY_PAUSES", (0.001,) * 6)
    fault = daytona.inject(409, "^(POST|DELETE) /sandbox|/toolbox/", first_try=True)
    result = counted_trial(tmp_path / "changes", "shared")
    assert (result.get("reward"), daytona.sandboxes) == (1, {}), result["outcome"]
    assert fault.hits > 20

    daytona.faults.clear()
    daytona.inject(409, first_try=True)
    assert counted_trial(tmp_path / "reads too", "shared").get("reward") in (1, None)
    assert daytona.sandboxes == {}


@pytest.mark.parametrize(
    ("name", "isolation", "reward"), [("fix-invoice-total", "shared", 1), ("merge-contacts", "fresh", 5 / 6)]
)
def test_the_example_gives_the_same_rewards_as_on_local(daytona, tmp_path, name, isolation, reward):
    bench = shutil.copytree(EXAMPLE, tmp_path / "bench")
    settings = (bench / "bench.yml").read_text().replace("verifier:\n", f"verifier:\n  isolation: {isolation}\n")
    contacts = bench / "tasks/merge-contacts/solution"
    (contacts / "solve").rename(contacts / "reference")
    write_files(contacts, {"solve.sh": "python3 /solution/reference && echo x@example.com,X, >> /app/contacts.csv"})
    for backend in ("local", "daytona"):
        write_files(bench, {"bench.yml": settings.replace("backend: local", f"backend: {backend}")})
        [task] = [task for task in load_bench(bench).tasks if task.name == name]
        run_trial(replace(request_for(bench, tmp_path / backend, "oracle"), task=task))
        [result] = stored_results(tmp_path / backend)
        assert result.get("reward") == reward, (backend, result["outcome"])
    assert (len(daytona.created), daytona.sandboxes) == ({"shared": 1, "fresh": 2}[isolation], {})


def test_each_switch_leaves_nothing_of_the_list_before(daytona):
    domains, ranges = Network("allowlist", ("a.invalid",)), Network("allowlist", ("192.0.2.0/24",))
    sandbox = DaytonaBackend().start(spec_with(network=domains))
    for policy in (Network("public"), domains, ranges, domains, Network("none"), Network("public")):
        sandbox.switch_network(policy)
        settings = daytona.created[0].network
        assert settings["domain_allow_list"] + settings["network_allow_list"] == ",".join(policy.hosts)


@pytest.mark.parametrize(
    ("entrypoint", "wanted", "log"),
    [
        ("echo ran >>/tmp/log", False, ""),
        ("echo ran >>/tmp/log\nFROM another", True, ""),
        ("""["sh", "-c", "sleep 0.1; echo $WORD >>/tmp/log; exec \\"$@\\"", "-"]""", True, "given\n"),
    ],
    ids=["bench.yml", "an earlier stage", "task.toml"],
)
def test_an_entrypoint_runs_only_where_it_does_on_docker(daytona, tmp_path, entrypoint, wanted, log):
    write_files(tmp_path, {"Dockerfile": f"FROM any\nENTRYPOINT {entrypoint}"})
    spec = spec_with(image=Image("digest", dockerfile=tmp_path / "Dockerfile"), runs_entrypoint=wanted)
    DaytonaBackend().check(spec)
    sandbox = DaytonaBackend().start(replace(spec, variables={"WORD": "given"}))
    assert output_of(sandbox, "touch /tmp/log; cat /tmp/log") == log


def test_the_fingerprint_changes_with_the_snapshot_and_starts_nothing(daytona):
    before = fingerprint(DaytonaBackend(), spec_with())
    assert fingerprint(DaytonaBackend(), spec_with()) == before
    daytona.snapshots.clear()
    assert fingerprint(DaytonaBackend(), spec_with()) != before
    assert (daytona.url in before, daytona.created) == (True, [])


def test_a_snapshot_that_goes_just_before_the_start_is_built_again(daytona, monkeypatch):
    create = Service.create

    def late(*arguments, **options):
        if len(daytona.builds) == 1:
            daytona.snapshots.clear()
        return create(*arguments, **options)

    monkeypatch.setattr(Service, "create", late)
    assert output_of(DaytonaBackend().start(spec_with()), "echo runs") == "runs\n"
