"""What a task takes from its image: the user, the workdir, the entry point and the health check."""

import hashlib
import subprocess
from contextlib import contextmanager

import pytest

from pytest_lemans.agents.installed import renew_directories
from pytest_lemans.bench.task import FROM_IMAGE, EnvironmentSettings, Image, Network, Resources
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes import startup
from pytest_lemans.sandboxes.daytona.sandbox import Accounts
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.docker.engine import connect
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.sandboxes.terminal import TerminalSpec
from tests.support.docker import test_image

UNLIMITED = Resources(None, None, None)
SERVICE = r"""
ENTRYPOINT ["/bin/bash", "-c", "sleep 0.5; echo $(id -un) $PWD $GREETING >started; exec \"$@\"", "-"]
HEALTHCHECK --interval=0.1s --retries=500 CMD echo $GREETING >>probes; [ $(wc -l <probes) = 3 ]
"""


def image_with(lines):
    text = f"FROM {test_image('nonroot')}\n{lines}\n"
    name = f"lemans-test-changed:{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    subprocess.run(["docker", "build", "--tag", name, "-"], input=text.encode(), check=True, capture_output=True)
    return name


@contextmanager
def started(image, workdir=FROM_IMAGE, resources=UNLIMITED, runs_entrypoint=True):
    environment = EnvironmentSettings(
        "docker", Image(image, image), workdir, resources, network=Network("none"), runs_entrypoint=runs_entrypoint
    )
    sandbox = DockerBackend().start(SandboxSpec(environment, users=(FROM_IMAGE,), variables={"GREETING": "hello"}))
    try:
        yield sandbox
    finally:
        sandbox.stop()


@pytest.fixture(scope="module")
def sandbox():
    with started(image_with(SERVICE)) as sandbox:
        assert sandbox.exec("echo crew:x:1234:tester >>/etc/group").exit_code == 0
        yield sandbox


def limits_of(sandbox):
    config = connect().inspect_container(sandbox._name)["HostConfig"]
    return config["Memory"], config["NanoCpus"]


def test_the_start_waits_for_the_entry_point_and_the_health_check(sandbox):
    assert sandbox.exec("cat started probes").output == "tester /home/tester/project hello\n" + "hello\n" * 3


@pytest.mark.parametrize("user", [FROM_IMAGE, "tester", "1000"])
def test_a_user_has_its_home_groups_and_streams(sandbox, user):
    ran = sandbox.exec("echo $HOME $PWD >/dev/stdout; id -Gn >/dev/stderr", user=user)
    assert (ran.exit_code, ran.output) == (0, "/home/tester /home/tester/project\ntester crew\n")


def test_without_a_user_it_is_root_and_any_number_will_do(sandbox):
    assert [sandbox.exec("id -u", user=user).output for user in (None, "4321")] == ["0\n", "4321\n"]


def test_an_unknown_user_is_no_failed_command(sandbox):
    with pytest.raises(SandboxError, match="has no user ghost"):
        sandbox.exec("true", user="ghost")


def test_a_timeout_kills_a_child_that_became_root_and_spares_older_processes(sandbox):
    assert sandbox.exec("install -m 4755 /usr/bin/setpriv /usr/local/bin/rise").exit_code == 0
    older = sandbox.exec("sleep 600 & echo $!", user="tester").output.strip()
    command = "rise --reuid=0 setsid bash -c 'echo $UID $$; exec sleep 600' & wait"
    # A busy machine may need longer to start the child.
    runs = (sandbox.exec(command, user="tester", timeout=limit) for limit in (1, 10, 60))
    ran = next(run for run in runs if run.output)
    uid, child = ran.output.split()
    assert (ran.timed_out, uid) == (True, "0")
    assert sandbox.exec(f"grep -l '^State:.[RS]' /proc/{{{older},{child}}}/status 2>/dev/null").output.split() == [
        f"/proc/{older}/status"
    ]


@pytest.mark.parametrize(
    ("before", "user", "expected"),
    [
        ("", "tester", "/home/tester 1000 1000 1234"),
        ("setpriv() { false; }\n", "1000", "/home/tester 1000 1000 1234"),
        ("", "4321:crew", "/ 4321 1234"),
    ],
    ids=["setpriv", "chroot", "group"],
)
def test_daytonas_switch_of_user_on_a_real_root(sandbox, before, user, expected):
    """Daytona's stand-in has only one user."""
    accounts = Accounts(lambda command: sandbox.exec(before + command))
    command = f"#{'x' * 200_000}\ncat; echo $HOME $UID $(id -G) $PWD $A >/dev/stderr; exit 3"
    ran = sandbox.exec(accounts.command_as(user, command, {"A": "'b'"}, "cd /tmp"))
    assert (ran.exit_code, ran.output) == (3, f"{expected} /tmp 'b'\n")


def test_an_agents_folder_is_renewed_though_another_user_filled_it(sandbox):
    assert sandbox.exec("mkdir -m 777 /state; mkdir -p /state/output/deep; touch /state/output/deep/old").exit_code == 0
    ran = sandbox.exec(renew_directories("/state/output") + "cd /state/output; touch new; ls -A", user="tester")
    assert (ran.exit_code, ran.output) == (0, "new\n")


def test_a_terminal_takes_the_user(sandbox):
    terminal = DockerBackend().open_terminal(sandbox, TerminalSpec("echo $UID $A", "/", {"A": "b"}, None, FROM_IMAGE))
    assert b"".join(iter(terminal.read, b"")) == b"1000 b\n"
    terminal.close()


def test_unset_resources_set_no_limit(sandbox):
    assert limits_of(sandbox) == (0, 0)


def test_a_made_workdir_is_the_users_too_and_an_entry_point_runs_only_if_asked():
    with started(image_with(SERVICE), "/srv/work", Resources(0.5, 256, None), runs_entrypoint=False) as sandbox:
        ran = sandbox.exec("git init -q && git status -s && ls ~/project", cwd="/srv/work", user=FROM_IMAGE)
        assert (ran.exit_code, ran.output) == (0, "")
        assert limits_of(sandbox) == (256 * 2**20, 5 * 10**8 if connect().info()["CpuCfsQuota"] else 0)


def test_an_entry_point_that_never_hands_over_is_left_running(monkeypatch):
    monkeypatch.setattr(startup, "HANDOVER_PATIENCE", 1)
    with started(image_with('WORKDIR /\nENTRYPOINT ["bash", "-c", "exec sleep 601", "-"]')) as sandbox:
        assert sandbox.exec("pwd; until grep -qa 'sleep.60[1]' /proc/*/cmdline; do :; done").output.startswith("/\n")


@pytest.mark.parametrize(
    ("lines", "made"),
    [
        ('ENTRYPOINT ["/bin/bash"]', ""),
        ('ENTRYPOINT ["git"]', ""),
        ('ENTRYPOINT ["tail", "-f", "/dev/null"]', ""),
        ('ENTRYPOINT ["/bin/sh"]\nCMD ["-c", "touch served"]', "served\n"),
    ],
)
def test_an_entry_point_that_takes_no_command_gets_the_images_own(lines, made):
    with started(image_with(lines)) as sandbox:
        assert sandbox.exec("ls").output == made


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('ENTRYPOINT ["bash", "-c", "echo no database; exit 3", "-"]', "ENTRYPOINT failed: no database"),
        ('ENTRYPOINT ["/bin/sh"]\nCMD ["/serve"]', "ENTRYPOINT failed: .*/serve"),
        ('HEALTHCHECK --interval=0.1s --retries=2 CMD ["ls", "/nowhere"]', "HEALTHCHECK still fails.*/nowhere"),
    ],
)
def test_a_failed_start_says_why(line, message):
    with pytest.raises(SandboxError, match=message), started(image_with(line)):
        pass
