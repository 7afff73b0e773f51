"""What the docker backend does beyond the conformance suite."""

import io
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from pytest_lemans.bench.task import EnvironmentSettings, Image, Network, Resources
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.docker.container import PROCESS_LIMIT
from pytest_lemans.sandboxes.docker.engine import connect
from pytest_lemans.sandboxes.protocol import SandboxSpec
from tests.support.benches import GREETING, adding
from tests.support.docker import test_image
from tests.support.sandboxes import downloaded, output_of, tar_of, wait_until
from tests.support.trials import run_task, running

USERS_FOLDER = "/home/tester/project"
SHELL = "echo $PPID"
COMMAND_LINES = r"for file in /proc/[0-9]*/cmdline; do tr '\0' ' ' <$file; echo; done 2>/dev/null"


@pytest.fixture
def labels():
    return {"lemans.run": secrets.token_hex(8), "lemans.task": "a task"}


@pytest.fixture
def start(labels):
    started = []

    def start(image=None, mode="none", **settings):
        image = Image("test", reference=image or test_image("plain"))
        environment = EnvironmentSettings("docker", image, network=Network(mode), **settings)
        started.append(sandbox := DockerBackend().start(SandboxSpec(environment, labels)))
        return sandbox

    yield start
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda sandbox: sandbox.stop(), started))


@pytest.fixture
def derived_image():
    name = f"lemans-test-derived:{secrets.token_hex(6)}"

    def build(instructions):
        dockerfile = io.BytesIO(f"FROM {test_image('plain')}\n{instructions}\n".encode())
        assert not [step for step in connect().build(fileobj=dockerfile, tag=name, rm=True) if b'"error"' in step]
        return name

    yield build
    connect().remove_image(name, force=True)


def leftovers(labels):
    return [found for found in DockerBackend().leftovers() if found.labels.get("lemans.run") == labels["lemans.run"]]


def test_listing_the_backends_does_not_import_the_sdk():
    code = "from pytest_lemans.sandboxes import *; builtin_backends()['docker'](); import sys"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'docker' not in sys.modules"], check=True)


def test_the_check_names_a_missing_image_or_engine(monkeypatch, tmp_path):
    with pytest.raises(ConfigError, match="needs an image"):
        DockerBackend().check(SandboxSpec(EnvironmentSettings("docker")))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(ConfigError, match="cannot be reached"):
        DockerBackend().check(SandboxSpec(EnvironmentSettings("docker", Image("test", reference="any"))))


def test_the_container_is_limited_and_the_images_own_processes_do_not_run(start, labels, derived_image):
    image = derived_image('ENTRYPOINT ["false"]\nCMD ["x"]\nHEALTHCHECK CMD false\nVOLUME /data\nWORKDIR /srv')
    sandbox = start(image, workdir="/new/place", resources=Resources(cpus=4096, memory=64))
    (found,) = leftovers(labels)
    container = connect().inspect_container(found.name)
    host = container["HostConfig"]
    assert found.labels == labels
    assert sandbox.image_id == container["Image"]
    assert host["NanoCpus"] == connect().info()["NCPU"] * 10**9
    assert (host["Memory"], host["PidsLimit"]) == (64 * 2**20, PROCESS_LIMIT)
    assert not any(host[key] for key in ("Binds", "CapAdd", "Privileged", "SecurityOpt"))
    assert "Health" not in container["State"]
    assert output_of(sandbox, "pwd; ls /new") == "/srv\nplace\n"

    assert sandbox.exec("tail /dev/zero").exit_code == 137
    assert output_of(sandbox, "echo alive") == "alive\n"

    volumes = {mount["Destination"]: mount["Name"] for mount in container["Mounts"]}
    assert set(volumes) == {"/data", "/var/lib/lemans"}
    sandbox.stop()
    assert leftovers(labels) == []
    assert not connect().volumes(filters={"name": list(volumes.values())})["Volumes"]


def test_commands_need_no_program_but_bash(start, derived_image):
    sandbox = start(derived_image("RUN mkdir /app /only && ln -s /bin/bash /bin/git /only\nENV PATH=/only"))
    assert sandbox.exec("type cat").exit_code == 1
    assert sandbox.exec("echo waiting; kill -STOP $$", timeout=1).output == "waiting\n"
    sandbox.upload(tar_of(("a", b"1", {"uid": 7})), "/app")
    assert output_of(sandbox, "[[ -O /app/a ]] && echo root", env={"PATH": "/nowhere"}) == "root\n"
    assert downloaded(sandbox, "/app")["a"][1] == b"1"


def test_killing_every_process_leaves_the_sandbox_working(start):
    sandbox = start()
    assert output_of(sandbox, "trap '' TERM; kill 0; kill -TERM -1; kill 1; kill -9 1; echo on") == "on\n"
    result = sandbox.exec("echo before; kill -9 -1")
    assert (result.exit_code, result.output, result.timed_out) == (137, "before\n", False)
    assert sandbox.exec("kill -STOP -1; sleep 999", timeout=1).timed_out
    assert "sleep" not in output_of(sandbox, COMMAND_LINES)

    orphan = output_of(sandbox, "sleep 0.2 & echo $!").strip()
    wait_until(lambda: sandbox.exec(f"test -e /proc/{orphan}").exit_code == 1)


def test_a_timeout_works_when_no_process_can_be_made(start, labels):
    sandbox = start()
    api, (found,) = connect(), leftovers(labels)
    api.post(f"{api.base_url}/containers/{found.name}/update", json={"PidsLimit": 40}).raise_for_status()
    result = sandbox.exec("while :; do sleep 999 & done", timeout=3)
    assert result.timed_out
    assert "fork" in result.output
    assert "sleep" not in output_of(sandbox, COMMAND_LINES)


def test_a_background_process_may_write_after_the_engine_has_stopped_reading(start):
    sandbox = start()
    output_of(sandbox, "(sleep 3; seq 500000 && seq 500000 >&2 && touch /wrote) &")
    wait_until(lambda: sandbox.exec("test -e /wrote").exit_code == 0)
    wait_until(lambda: output_of(sandbox, COMMAND_LINES).count("REPLY") == 2)


def test_one_shell_starts_the_commands_until_something_is_left_running_or_the_agent_comes(start):
    sandbox = start()
    wait_until(lambda: output_of(sandbox, SHELL) == output_of(sandbox, SHELL))
    output_of(sandbox, "(until [ -e /go ]; do sleep 0.02; done; echo late; touch /said) &")
    assert output_of(sandbox, "touch /go; until [ -e /said ]; do sleep 0.02; done") == ""
    wait_until(lambda: output_of(sandbox, SHELL) == output_of(sandbox, SHELL))
    sandbox.limit_storage()
    assert output_of(sandbox, SHELL) != output_of(sandbox, SHELL)


def test_a_command_cannot_speak_for_the_next_through_the_shell_that_stays(start):
    sandbox = start()
    output_of(sandbox, r"printf 'x\nx 14\ntouch /forged\nx 14\ntouch /forged\n' >/proc/$PPID/fd/0")
    assert output_of(sandbox, "echo once >>/count; cat /count; test ! -e /forged") == "once\n"
    output_of(sandbox, "rm /usr/bin/bash")
    with pytest.raises(SandboxError, match="could not start bash"):
        sandbox.exec("true")


def test_a_download_holds_each_hard_link_as_a_file_and_comes_from_any_depth(start):
    sandbox = start()
    output_of(sandbox, "mkdir -p /app/app; cd /app; echo 1 >app/a; ln app/a b")
    found = downloaded(sandbox, "/app")
    assert {name: content for name, (_, content) in found.items()} == {"app": None, "app/a": b"1\n", "b": b"1\n"}


def test_the_container_ends_itself_at_its_time_to_live(start):
    with pytest.raises(SandboxError, match="sandbox_ttl"):
        start(sandbox_ttl=3).exec("kill -STOP -1; sleep 999", timeout=120)


def test_time_in_a_queue_is_added_to_the_lifetime_and_no_more(start):
    sandbox = start(sandbox_ttl=4)
    sandbox.prolong(3)
    assert output_of(sandbox, "sleep 5; echo alive") == "alive\n"
    with pytest.raises(SandboxError, match="sandbox_ttl"):
        sandbox.exec("sleep 999", timeout=120)
    sandbox.prolong(3)


def test_the_machine_is_the_engines_and_ended_processes_count_as_used(start):
    assert DockerBackend().machine().cores == connect().info()["NCPU"]
    sandbox = start()
    before = sandbox.cpu_seconds()
    sandbox.exec("ulimit -t 1; while :; do :; done")
    assert sandbox.cpu_seconds() > before + 0.5
    sandbox.stop()
    assert sandbox.cpu_seconds() is None


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_two_busy_sandboxes_do_not_stay_on_one_core(start, monkeypatch):
    first_core = SimpleNamespace(cores=[0], release=lambda: None)
    monkeypatch.setattr("pytest_lemans.sandboxes.docker.container.CoreLease", lambda *_: first_core)
    sandboxes = [start(resources=Resources(cpus=1)) for _ in range(2)]
    for sandbox in sandboxes:
        output_of(sandbox, "while :; do :; done &")
    wait_until(lambda: len({output_of(each, "grep Cpus_allowed_list /proc/self/status") for each in sandboxes}) == 2)
    assert [output_of(each, "nproc") for each in sandboxes] == ["1\n", "1\n"]


def test_a_removed_container_raises(start, labels):
    sandbox = start()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(sandbox.exec, "touch /began; sleep 999", timeout=999)
        wait_until(lambda: sandbox.exec("test -e /began").exit_code == 0)
        (found,) = leftovers(labels)
        found.remove()
        with pytest.raises(SandboxError, match="container"):
            call.result(60)
    found.remove()
    with pytest.raises(SandboxError, match="was removed"):
        sandbox.exec("true")


class EngineLink:
    """A socket that forwards to the engine until it is cut."""

    def __init__(self, path, engine):
        self.listener = socket.create_server(path, family=socket.AF_UNIX)
        self.sockets = [self.listener]
        threading.Thread(target=self.accept, args=(engine,), daemon=True).start()

    def accept(self, engine):
        with suppress(OSError):
            while True:
                ends = (self.listener.accept()[0], socket.socket(socket.AF_UNIX))
                ends[1].connect(engine)
                self.sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.forward, args=pair, daemon=True).start()

    def forward(self, source, target):
        with suppress(OSError):
            while chunk := source.recv(65536):
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)

    def cut(self):
        for end in self.sockets:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def test_a_lost_engine_raises_and_fails_the_next_check(start, labels, monkeypatch):
    image = test_image("plain")
    engine = getattr(connect().get_adapter(connect().base_url), "socket_path", None)
    if not engine:
        pytest.skip("the Docker engine is not behind a Unix socket")
    try:
        with tempfile.TemporaryDirectory() as folder, monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
            link = EngineLink(os.path.join(folder, "engine"), engine)
            patch.setenv("DOCKER_HOST", f"unix://{folder}/engine")
            sandbox = start(image)
            call = pool.submit(sandbox.exec, "touch /began; sleep 999", timeout=120)
            wait_until(lambda: sandbox.exec("test -e /began").exit_code == 0)
            link.cut()
            with pytest.raises(SandboxError, match="connection to the engine was lost"):
                call.result(60)
            with pytest.raises(ConfigError, match="Start Docker"):
                DockerBackend().check(SandboxSpec(EnvironmentSettings("docker", Image("test", reference=image))))
            sandbox.stop()
    finally:
        for found in leftovers(labels):
            found.remove()


@pytest.mark.parametrize("program", ["bash", "git"])
def test_an_image_without_a_needed_program_makes_an_invalid_trial(tmp_path, program):
    environment = {"backend": "docker", "image": test_image(f"no-{program}")}
    result = run_task(tmp_path, GREETING, "nop", environment=environment).result
    assert (result.outcome.name, result.reward) == ("environment_error", None)
    assert f"no {program} on its PATH" in result.outcome.detail
    assert not [found for found in DockerBackend().leftovers() if found.labels.get("lemans.trial") == result.trial]


@pytest.mark.parametrize(("setup", "reward"), [("true", None), ("ln -s /usr/lib/git-core/git /usr/bin/git", 1)])
def test_setup_commands_get_the_chance_to_install_git(tmp_path, setup, reward):
    environment = {"backend": "docker", "image": test_image("no-git")}
    assert run_task(tmp_path, GREETING, environment=environment, setup=[setup]).result.reward == reward


def test_a_whole_trial_in_an_image_whose_user_owns_the_workdir(tmp_path):
    files = {
        "environment.patch": adding({"kept.txt": "original", "greeting.txt": "bye"}),
        "tests/test.sh": "grep -qx hello greeting.txt && grep -qx original kept.txt && ! test -e /proc/$(</tmp/pid)\n",
    }
    agent = running(
        "id -u; git status --short; git log --format=%s",
        "echo hello >greeting.txt; echo changed >kept.txt; setsid sleep 999 & echo $! >/tmp/pid",
    )
    environment = {"backend": "docker", "image": test_image("nonroot"), "workdir": USERS_FOLDER}
    verifier = {"isolation": "shared", "restore": ["kept.txt"]}
    trial = run_task(tmp_path, files, agent, environment=environment, verifier=verifier)
    assert agent.results[0].output == "0\nInitial commit\n"
    assert trial.result.reward == 1, trial.result.outcome
    assert "-bye\n+hello\n" in next(tmp_path.glob("runs/*/*/agent.patch")).read_text()


def test_forty_sandboxes_at_once_under_public_and_none(start):
    test_image("plain")
    with ThreadPoolExecutor(40) as pool:
        sandboxes = list(pool.map(lambda _: start(mode="public"), range(40)))

        def interfaces(sandbox):
            return output_of(sandbox, "cut -d: -sf1 /proc/net/dev").split()

        assert all("eth0" in names for names in pool.map(interfaces, sandboxes))
        list(pool.map(lambda sandbox: sandbox.switch_network(Network("none")), sandboxes))
        assert not any("eth0" in names for names in pool.map(interfaces, sandboxes))
