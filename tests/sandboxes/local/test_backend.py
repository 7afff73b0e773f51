import itertools
import os
import sys
from pathlib import Path

import pytest

from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.sandboxes.local.bubblewrap import server_command
from pytest_lemans.sandboxes.local.mounts import plan_layout, python_paths
from tests.support.sandboxes import local_spec, output_of


@pytest.mark.parametrize(
    "workdir", ["/usr/src/app", "/usr/local/a/b", "/tmp/a/b", "/tmp", "/home/sandbox/a", "/home", "/etc/app", "/a b/€/"]
)
def test_the_workdir_may_be_almost_anywhere(start_local, workdir):
    if any(path.is_relative_to(workdir) for path in python_paths()):
        pytest.skip(f"this Python is installed below {workdir}, which therefore cannot be the workdir")
    LocalBackend().check(local_spec(workdir))
    sandbox = start_local(workdir, writable=("/logs/verifier", "/usr/results"))
    command = "touch a /logs/verifier/a /usr/results/a && git --version >/dev/null && pwd"
    assert output_of(sandbox, command) == workdir.rstrip("/") + "\n"
    assert not os.path.exists("/usr/results")


@pytest.mark.parametrize(
    "workdir", ["/", "app", "/usr", "/usr/bin", "/etc", "/proc/a", "/tests/a", "/var", "/usr/bin/env/a", sys.prefix]
)
def test_an_impossible_workdir_is_refused(workdir):
    with pytest.raises(ConfigError, match=r"environment\.workdir .* Choose another in bench\.yml"):
        LocalBackend().check(local_spec(workdir))


def test_an_impossible_host_path_is_refused(tmp_path):
    for path in (tmp_path / "missing", tmp_path, Path.home(), Path("/"), Path("/tmp"), Path("/proc")):
        with pytest.raises(ConfigError, match=f"--lemans-host-path {path} "):
            LocalBackend().check(local_spec(host_paths=(path,), hidden_paths=(tmp_path,)))


def test_an_unreadable_host_path_is_refused(tmp_path):
    (tmp_path / "locked").mkdir(mode=0o100)
    with pytest.raises(ConfigError, match=r"(?s)locked.*chmod"):
        LocalBackend().check(local_spec(host_paths=(tmp_path / "locked",)))


def test_a_missing_bubblewrap_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"not installed\. Install it with: sudo .* bubblewrap"):
        LocalBackend().check(local_spec())


def test_another_system_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(ConfigError, match=r"needs Linux.*darwin"):
        LocalBackend().check(local_spec())


@pytest.mark.parametrize(
    ("complaint", "fix"),
    [
        ("setting up uid map: Permission denied", "apparmor_restrict_unprivileged_userns=0"),
        ("loopback: Failed RTM_NEWADDR: Operation not permitted", "apparmor_restrict_unprivileged_userns=0"),
        ("No permissions to create new namespace", "user.max_user_namespaces"),
        ("Unknown option --perms", "0.6 or newer"),
    ],
)
def test_a_bubblewrap_that_cannot_work_is_explained(tmp_path, monkeypatch, complaint, fix):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {complaint}' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(ConfigError, match=f"(?s){complaint}.*{fix}"):
        LocalBackend().check(local_spec())
    assert os.listdir(tmp_path) == ["bwrap"]


def test_a_strict_umask_does_not_reach_the_sandbox(start_local):
    previous = os.umask(0o077)
    try:
        sandbox = start_local("/opt/a/b")
    finally:
        os.umask(previous)
    assert output_of(sandbox, "umask; whoami; touch a") == "0022\nsandbox\n"


def test_commands_still_run_when_the_workdir_is_locked(sandbox):
    output_of(sandbox, "chmod 000 /app")
    assert output_of(sandbox, "pwd") == "/\n"
    assert output_of(sandbox, "pwd", cwd="/app") == "/app\n"


def test_a_start_does_not_depend_on_the_hosts_other_mounts(tmp_path):
    """bubblewrap fails if a mount below a bound folder goes away meanwhile, as a container's does."""
    with server_command(plan_layout(local_spec()), tmp_path, control=0) as (command, _):
        bound = {source for flag, source in itertools.pairwise(command) if "bind" in flag and flag.startswith("--")}
    assert "/usr" in bound
    assert not bound & {"/", "/var", "/run"}
