"""What a sandbox is granted, what it runs on, and what becomes of it when a command removes its workdir."""

import os
import shlex
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from types import SimpleNamespace

import pytest

from pytest_lemans.bench.task import EnvironmentSettings, Image, Network, Resources
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.sandboxes.common import CoreLease
from pytest_lemans.sandboxes.daytona.sandbox import RemoteShell
from pytest_lemans.sandboxes.docker import container
from pytest_lemans.sandboxes.local import backend
from pytest_lemans.sandboxes.protocol import (
    Backend,
    Sandbox,
    SandboxSpec,
    cpu_seconds,
    fingerprint,
    granted,
    memory_kills,
)
from tests.support.benches import stored_results, write_files
from tests.support.docker import test_image
from tests.support.sandboxes import local_spec, output_of, wait_until
from tests.support.trials import run_task, running

ON_THIS_MACHINE = pytest.mark.parametrize("name", ["local", "docker"])
CORES = len(os.sched_getaffinity(0))
HOG = "head -c 300M /dev/zero | tail"


def spec_for(name, resources, workdir="/app"):
    image = Image("test", reference=test_image("plain") if name == "docker" else "any")
    return SandboxSpec(EnvironmentSettings(name, image, workdir, resources, network=Network("none")))


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    started = []

    def start(name, cpus=None, memory=None, **settings):
        started.append(builtin_backends()[name]().start(spec_for(name, Resources(cpus, memory, None), **settings)))
        return started[-1]

    yield start
    for sandbox in started:
        sandbox.stop()


@pytest.mark.parametrize("bases", [(), (Backend, Sandbox)])
def test_a_backend_or_sandbox_without_the_optional_methods_gets_the_defaults(bases):
    plain = type("Plain", bases, {})()
    assert (fingerprint(plain, local_spec()), granted(plain, local_spec()), memory_kills(plain)) == ("", {}, 0)


@ON_THIS_MACHINE
def test_no_more_is_granted_than_the_machine_has_and_only_what_was_asked_for(name):
    backend = builtin_backends()[name]()
    vast = granted(backend, spec_for(name, Resources(4096, 2**30, 10)))
    assert 0 < vast["cpus"] <= os.cpu_count()
    assert 64 < vast["memory"] <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20
    assert vast["storage"] == 10
    small = granted(backend, spec_for(name, Resources(0.5, 64, None)))
    assert small == {"cpus": {"local": 1, "docker": 0.5}[name], "memory": 64}
    assert granted(backend, spec_for(name, Resources(None, None, None))) == {}


def test_daytona_grants_whole_units():
    asked = spec_for("daytona", Resources(1.5, 128, 5121))
    assert granted(builtin_backends()["daytona"](), asked) == {"cpus": 2, "memory": 1024, "storage": 6144}


def test_an_engine_without_control_groups_enforces_only_storage(monkeypatch):
    monkeypatch.setattr(container, "connect", lambda: None)
    monkeypatch.setattr(container, "engine_facts", lambda api: {"NCPU": 8, "MemTotal": 2**34})
    assert container.grant(Resources()) == {"cpus": "not enforced", "memory": "not enforced", "storage": 5120}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000", "memory.max": str(2**28)}),
        (
            "4:memory:/a\n2:cpu,cpuacct:/elsewhere\n0::/\n",
            {"memory/a/memory.limit_in_bytes": str(2**28), "cpu/cpu.cfs_quota_us": "5", "cpu/cpu.cfs_period_us": "10"},
        ),
    ],
)
def test_a_harness_in_a_container_grants_no_more_than_that_has(tmp_path, monkeypatch, membership, files):
    write_files(tmp_path, {"membership": membership, **files})
    monkeypatch.setattr(backend, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(backend, "_MEMBERSHIP", tmp_path / "membership")
    assert backend.grant(Resources(2, 2048, None)) == {"cpus": 0.5, "memory": 256}


def test_a_result_holds_what_was_granted(tmp_path):
    resources = {"cpus": 4096, "memory": "256MB", "storage": "10MB"}
    run_task(tmp_path, {"tests/test.sh": "true\n"}, running("true"), environment={"resources": resources})
    [result] = stored_results(tmp_path / "runs")
    assert result["granted"]["cpus"] <= CORES
    assert (result["granted"]["memory"], result["granted"]["storage"]) == (256, 10)


@ON_THIS_MACHINE
@pytest.mark.skipif(CORES < 2, reason="needs two cores")
def test_sandboxes_of_one_cpu_each_see_one_and_not_the_same(start, name):
    with ThreadPoolExecutor(2) as pool:
        sandboxes = list(pool.map(lambda cpus: start(name, cpus), (1, 0.5)))
    seen = [output_of(each, "nproc; grep Cpus_allowed_list /proc/self/status").split() for each in sandboxes]
    assert [words[0] for words in seen] == ["1", "1"]
    assert seen[0] != seen[1]


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
def test_a_local_sandbox_leaves_a_core_on_which_another_is_busy(start):
    cores = "grep -h Cpus_allowed_list /proc/self/status"
    sandboxes = [start("local", 1) for _ in range(CORES + 1)]
    busy, other = next(
        pair for pair in combinations(sandboxes, 2) if output_of(pair[0], cores) == output_of(pair[1], cores)
    )
    service = output_of(other, "sleep 999 >/dev/null & echo $!").strip()
    with ThreadPoolExecutor() as pool:
        taken = pool.submit(output_of, busy, f"{cores}; touch began; until [[ -e over ]]; do sleep 0.01; done")
        wait_until(lambda: busy.exec("test -e began").exit_code == 0)
        seen = set(output_of(other, f"{cores} /proc/{service}/status").splitlines())
        output_of(busy, "touch over")
    assert len(seen) == 1
    assert taken.result().strip() not in seen


def test_a_local_sandbox_counts_the_cpu_time_of_ended_and_running_processes(start):
    sandbox = start("local")
    burn = "until read -ra stat </proc/$BASHPID/stat; ((stat[13] + stat[14] >= 10)); do :; done"
    assert cpu_seconds(sandbox) < 0.1
    output_of(sandbox, f"({burn})")
    assert cpu_seconds(sandbox) >= 0.1
    output_of(sandbox, f"({burn}; sleep 999) &")
    wait_until(lambda: cpu_seconds(sandbox) >= 0.2)
    sandbox.stop()
    assert cpu_seconds(sandbox) >= 0.2


def test_cores_that_the_engine_lacks_do_not_fail_the_start(start, monkeypatch):
    absent = SimpleNamespace(cores=[os.cpu_count() + 1], release=lambda: None)
    monkeypatch.setattr(container, "CoreLease", lambda *_: absent)
    assert output_of(start("docker", cpus=1), "echo runs") == "runs\n"


def test_cores_are_shared_evenly_and_given_back(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    leases = [CoreLease(range(8, 16), 2) for _ in range(12)]
    assert Counter(core for lease in leases for core in lease.cores) == dict.fromkeys(range(8, 16), 3)
    leases[0].release()
    leases.append(CoreLease(range(8, 16), 2))
    assert leases[-1].cores == leases[0].cores
    for lease in leases:
        lease.release()
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert (len(CoreLease(range(8), 3).cores), CoreLease(range(8), 8).cores) == (3, [])


@ON_THIS_MACHINE
def test_a_kill_for_memory_is_counted_however_the_command_ends(start, name):
    sandbox = start(name, memory=128)
    assert (sandbox.exec("kill -9 $$").exit_code, memory_kills(sandbox)) == (137, 0)
    assert (sandbox.exec(f"{HOG} >/dev/null; exit 1").exit_code, memory_kills(sandbox)) == (1, 1)
    output_of(sandbox, f"({HOG} >/dev/null; touch /tmp/over) &")
    wait_until(lambda: sandbox.exec("test -e /tmp/over").exit_code == 0)
    sandbox.stop()
    assert memory_kills(sandbox) == 2


def test_daytonas_shell_counts_kills_in_a_real_container(start):
    box = start("docker", memory=128)
    shell = RemoteShell(
        SimpleNamespace(run_safely=lambda command, timeout: (0, box.exec(command).output)), lambda: None
    )
    assert (shell.run(f"{HOG} >/dev/null", 60, {}).exit_code, shell.memory_kills) == (137, 1)


@pytest.mark.parametrize(
    "program",
    [
        "m = mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE); m[0] = 1; time.sleep(0.2)",
        "b = b'x' * (70 << 20); os.fork(); os.fork(); time.sleep(0.3)",
        "b = b'x' * (90 << 20); [subprocess.run('true') for _ in range(100)]",
        "f = open('big', 'w+b'); f.truncate(200 << 20); m = mmap.mmap(f.fileno(), 0); m[::4096]; time.sleep(0.2)",
    ],
    ids=["reserves", "forks", "spawns", "maps a file"],
)
def test_memory_that_is_not_really_held_kills_nothing_on_local(start, program):
    sandbox = start("local", memory=128)
    output_of(sandbox, f"python -c {shlex.quote(f'import mmap, os, subprocess, time; {program}')}")
    assert memory_kills(sandbox) == 0


def test_the_limit_on_local_is_for_all_processes_together(start):
    sandbox = start("local", memory=128)
    hold = """python -c 'b = b"x" * (80 << 20); import time; time.sleep(999)'"""
    assert (sandbox.exec(f"{hold} & {hold} & wait -n").exit_code, memory_kills(sandbox)) == (137, 1)


@pytest.mark.parametrize("name", ["local", "docker", "daytona"])
def test_commands_still_run_after_one_has_wrecked_the_workdir(start, request, name):
    if name == "daytona":
        request.getfixturevalue("daytona")
    # The stand-in cannot remove /app itself.
    workdir = "/app/my {work}" if name == "daytona" else "/app"
    sandbox = start(name, workdir=workdir)
    for wreck in (
        "rm -rf {0}",
        "mv {0} /tmp/moved",
        "rm -rf {0}; touch {0}",
        "rm -rf {0}; ln -sT /no {0}",
        "chmod 0 .",
    ):
        sandbox.exec(wreck.format(shlex.quote(workdir)), cwd=workdir)
        assert output_of(sandbox, "echo elsewhere") == "elsewhere\n"
        assert output_of(sandbox, "touch made && pwd", cwd=workdir) == f"{workdir}\n"


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write_files(root, {"bin/another": ""}),
        lambda root: write_files(root, {"bin/tool": "a later version"}),
        lambda root: (root / "bin/tool").chmod(0o755),
        lambda root: (root / "lib/ruby/gems/3.3.0/gems/rake").rename(root.parent / "removed"),
    ],
    ids=["installed", "overwritten", "made runnable", "removed deep down"],
)
def test_the_local_fingerprint_follows_the_host_paths_and_not_the_runs(tmp_path, change):
    root = tmp_path / "toolchain"
    write_files(root, {"bin/tool": "", "lib/ruby/gems/3.3.0/gems/rake/rake.rb": "", "runs/old": ""})
    for path in root.rglob("*"):
        os.utime(path, (0, 0))
    spec, local = local_spec(host_paths=(root,), hidden_paths=(root / "runs",)), builtin_backends()["local"]
    before = fingerprint(backend := local(), spec)
    write_files(root, {"runs/new": ""})
    assert fingerprint(local(), spec) == before != fingerprint(backend, local_spec())
    change(root)
    assert before not in (fingerprint(backend, spec), fingerprint(local(), spec))


@pytest.mark.parametrize(("last", "reward"), [("touch done", 1), ("rm -rf /app", 0)])
def test_an_agent_that_removes_the_images_workdir_works_on_and_is_graded(tmp_path, last, reward):
    write_files(tmp_path, {"image/Dockerfile": f"FROM {test_image('plain')}\nWORKDIR /app\n"})
    agent = running("rm -rf /app", "mkdir -p /app", last)
    environment = {"backend": "docker", "dockerfile": str(tmp_path / "image/Dockerfile"), "network": {"mode": "none"}}
    run_task(tmp_path, {"tests/test.sh": "test -e done\n"}, agent, environment=environment)
    [result] = stored_results(tmp_path / "runs")
    assert ([each.exit_code for each in agent.results], result.get("reward")) == ([0, 0, 0], reward), result["outcome"]
