"""bin/ and .ci/run, in a copy of the project. The installers are stand-ins, so nothing is installed or fetched."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from pytest_lemans.bench.load import load_bench
from tests.support.benches import stored_results
from tests.support.docker import base_on_test_image

ROOT = Path(__file__).resolve().parents[1]
BASIC_TOOLS = ("dirname", "cat", "sed", "cksum", "git", "bash", "mktemp", "rm")
PACKAGES = """\
# a comment
demo  git       git
local sandboxer sandboxer-package  brew=  dnf=other-name
test  browser   browser-package  apt-get=browser-package,its-bus
images bootstrap bootstrap-package
images /etc/passwd present-package
"""
APT = "apt-get install -y --no-install-recommends --no-upgrade"
DNF = "sudo dnf install -y --setopt=install_weak_deps=False"


class Checkout:
    """Has a .venv that is not up to date, on a Linux machine where the user is not root."""

    def __init__(self, path):
        self.path = path
        for name in ("bin", ".ci"):
            shutil.copytree(ROOT / name, path / name)
        (path / "requirements.lock").write_text("uv==1\n")
        (path / "pyproject.toml").write_text("")
        (path / "bin/system-packages").write_text("")
        self.program(".venv/bin/python", "")
        self.recorder(".venv/bin/uv")
        self.program("machine/uname", "echo Linux")
        self.program("machine/id", "echo 1000")
        for tool in BASIC_TOOLS:
            (path / "machine" / tool).symlink_to(shutil.which(tool))

    def program(self, name, script):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)

    def recorder(self, name, status=0):
        self.program(name, f'echo "{Path(name).name} $*" >> {shlex.quote(str(self.path / "calls"))}; exit {status}')

    def run(self, script, *arguments, then_path=(), variables=None):
        """Sets `calls` to what the stand-ins were asked to do."""
        log = self.path / "calls"
        log.write_text("")
        environment = {"PATH": os.pathsep.join([str(self.path / "machine"), *then_path]), **(variables or {})}
        done = subprocess.run(
            [self.path / script, *arguments], cwd=self.path.parent, env=environment, capture_output=True, text=True
        )
        self.calls = log.read_text().splitlines()
        return done


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "my checkout")


@pytest.fixture
def lacking(checkout):
    (checkout.path / "bin/system-packages").write_text(PACKAGES)
    return checkout


@pytest.fixture
def runnable(checkout):
    shutil.copytree(ROOT / "example_bench", checkout.path / "example_bench")
    lemans = shlex.join([sys.executable, "-c", "from pytest_lemans.cli.main import main; raise SystemExit(main())"])
    checkout.program(".venv/bin/lemans", f'XDG_CACHE_HOME="$PWD/cache" exec {lemans} "$@"')
    checkout.program(".venv/bin/python", f'[ "$1" != -c ] || exec {shlex.quote(sys.executable)} "$@"')
    return checkout


@pytest.fixture
def confined(runnable):
    runnable.program("machine/bwrap", "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    return runnable


def test_setup_installs_once_and_again_when_the_lock_changes(checkout):
    assert checkout.run("bin/setup").returncode == 0
    assert checkout.calls == [
        "uv pip install --quiet --compile-bytecode --python .venv/bin/python -r .venv/requirements.txt -e ."
    ]
    done = checkout.run("bin/setup")
    assert (done.returncode, done.stderr, checkout.calls) == (0, "", [])
    (checkout.path / "requirements.lock").write_text("uv==2\n")
    checkout.run("bin/setup")
    assert len(checkout.calls) == 1


def test_only_the_tests_wait_for_the_agents_programs(checkout):
    lock = "claude-agent-sdk==1\nopenai-codex-cli-bin==1\nuv==1\n"
    (checkout.path / "requirements.lock").write_text(lock)
    for arguments, installed in (([], "uv==1\n"), (["test"], lock), ([], lock)):
        assert checkout.run("bin/setup", *arguments).returncode == 0
        assert (checkout.path / ".venv/requirements.txt").read_text() == installed


def test_a_failed_install_is_tried_again(checkout):
    checkout.recorder(".venv/bin/uv", status=2)
    assert [checkout.run("bin/setup").returncode for _ in range(2)] == [2, 2]


def test_setup_says_when_python_is_too_old(checkout):
    shutil.rmtree(checkout.path / ".venv")
    checkout.program("machine/python3", "exit 1")
    done = checkout.run("bin/setup")
    assert done.returncode == 1
    assert "Python 3.11 or newer is needed" in done.stderr


def test_root_gets_what_is_missing_and_the_demo_does_not_wait_for_the_tests_needs(lacking):
    lacking.program("machine/id", "echo 0")
    lacking.recorder("machine/apt-get")
    assert lacking.run("bin/setup").returncode == 0
    assert lacking.calls[:2] == ["apt-get update -qq", f"{APT} sandboxer-package"]
    lacking.run("bin/setup", "test")
    assert lacking.calls[:2] == ["apt-get update -qq", f"{APT} sandboxer-package browser-package its-bus"]
    lacking.program("machine/docker", "")
    lacking.run("bin/setup")
    assert lacking.calls[-1] == f"{APT} sandboxer-package"
    lacking.run("bin/setup", "test")
    assert lacking.calls[1] == f"{APT} sandboxer-package browser-package its-bus bootstrap-package"


@pytest.mark.parametrize(
    ("system", "manager", "politeness"),
    [
        ("Linux", "apt-get", "--no-install-recommends --no-upgrade"),
        ("Linux", "dnf", "--setopt=install_weak_deps=False"),
        ("Linux", "zypper", "--no-recommends"),
        ("Linux", "pacman", "-S --needed"),
        ("Darwin", "brew", "1 1 install"),
    ],
)
def test_setup_says_what_it_will_install_and_then_asks_for_no_more(lacking, system, manager, politeness):
    lacking.program("machine/id", "echo 0")
    lacking.program("machine/uname", f"echo {system}")
    lacking.program(
        f"machine/{manager}", "echo $HOMEBREW_NO_INSTALL_UPGRADE $HOMEBREW_NO_INSTALLED_DEPENDENTS_CHECK $*"
    )
    announcement, *later = lacking.run("bin/setup", "test").stderr.splitlines()
    assert re.match("setup: about to install .*browser-package", announcement)
    [install] = [line for line in later if "browser-package" in line]
    assert politeness in install


def test_the_quick_tests_install_no_system_package_and_no_agents_program(lacking):
    (lacking.path / "requirements.lock").write_text("claude-agent-sdk==1\nuv==1\n")
    lacking.program("machine/id", "echo 0")
    lacking.recorder("machine/apt-get")
    lacking.recorder(".venv/bin/pytest")
    assert lacking.run("bin/test", "--quick", "-x").returncode == 0
    assert {call.split()[0] for call in lacking.calls} == {"uv", "pytest"}
    assert lacking.calls[-1].endswith(" -m quick -x")
    assert (lacking.path / ".venv/requirements.txt").read_text() == "uv==1\n"


@pytest.mark.parametrize("needs_password", [True, False])
def test_sudo_is_used_only_if_it_needs_no_password(lacking, needs_password):
    command = f"{DNF} other-name"
    lacking.recorder("machine/dnf")
    lacking.recorder("machine/sudo", status=int(needs_password))
    done = lacking.run("bin/setup")
    assert done.returncode == int(needs_password)
    assert (command in done.stderr, command in lacking.calls) == (needs_password, not needs_password)


def test_on_macos_setup_leaves_out_linux_programs_and_the_demo_says_what_to_do(lacking):
    lacking.program("machine/uname", "echo Darwin")
    lacking.recorder("machine/brew")
    assert lacking.run("bin/setup", "test").returncode == 0
    assert lacking.calls[0] == "brew install browser-package"
    done = lacking.run("bin/demo")
    assert done.returncode == 1
    assert "Docker Desktop" in done.stderr
    lacking.program("machine/docker", "")
    lacking.recorder(".venv/bin/lemans")
    assert lacking.run("bin/demo").returncode == 0
    assert lacking.calls == ["lemans check --bench example_bench --backend docker"]


def test_where_docker_works_the_demo_does_not_wait_for_what_only_local_needs(lacking):
    lacking.recorder("machine/dnf")
    lacking.recorder("machine/sudo", status=1)
    lacking.program("machine/docker", "exit 1")
    assert lacking.run("bin/setup").returncode == 1
    lacking.program("machine/docker", "")
    done = lacking.run("bin/setup")
    assert (done.returncode, lacking.calls[-1].split()[0]) == (0, "uv")
    assert f"{DNF} other-name" in done.stderr
    assert lacking.run("bin/setup", "test").returncode == 1
    (lacking.path / "machine/git").unlink()
    assert lacking.run("bin/setup").returncode == 1


def test_without_root_the_tests_start_though_a_program_of_some_is_missing_but_not_in_ci(lacking):
    lacking.recorder("machine/dnf")
    lacking.program("machine/sandboxer", "")
    done = lacking.run("bin/setup", "test")
    assert (done.returncode, lacking.calls[-1].split()[0]) == (0, "uv")
    assert f"{DNF} browser-package" in done.stderr
    assert lacking.run("bin/setup", "test", variables={"CI": "true"}).returncode == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "https://mirror.invalid/simple /etc/roots.pem"),
        ({"PIP_INDEX_URL": "mirror", "PIP_CERT": "roots"}, "mirror roots"),
        ({"PIP_INDEX_URL": "mirror", "UV_DEFAULT_INDEX": "own", "SSL_CERT_FILE": "own.pem"}, "own own.pem"),
    ],
)
def test_uv_takes_pips_index_and_certificates_unless_it_has_its_own(checkout, variables, expected):
    listed = "global.cert='/etc/roots.pem'\nglobal.index-url='https://mirror.invalid/simple'"
    checkout.program(".venv/bin/python", f'[ "$*" != "-m pip config list" ] || echo "{listed}"')
    checkout.program(".venv/bin/uv", 'echo "$UV_DEFAULT_INDEX $SSL_CERT_FILE"')
    assert checkout.run("bin/setup", variables=variables).stdout.strip() == expected


def test_each_line_of_the_quick_list_names_a_test():
    for line in re.findall(r"(?m)^!?([^#\n]+)", (ROOT / "tests/quick.txt").read_text()):
        path, _, name = line.partition("::")
        found = list(ROOT.glob(f"tests/{path}*"))
        assert found, line
        assert not name or f"def {name}" in found[0].read_text(), line


def test_the_demo_proves_every_example_task(runnable):
    done = runnable.run("bin/demo", "-c2", "--runs-dir=kept", then_path=os.get_exec_path())
    assert done.returncode == 0, done.stdout + done.stderr
    results = stored_results(*runnable.path.glob("kept/.check/*"))
    tasks = os.listdir(ROOT / "example_bench" / "tasks")
    assert {(result["task"], result["agent"]) for result in results} == set(product(tasks, ("nop", "oracle")))
    assert re.findall(r"(?m)^(\S+) +ok +1 \(credit 1\) +0 .* ok$", done.stdout) == sorted(tasks)
    assert f"check passed: {len(tasks)} tasks, nothing found" in done.stdout
    last_line = done.stdout.splitlines()[-1].strip()
    assert f"--lemans-model={load_bench(ROOT / 'example_bench').models[0]}" in last_line
    assert last_line in (ROOT / "README.md").read_text()


def test_the_demo_falls_back_to_docker_where_bubblewrap_cannot_start(confined):
    base_on_test_image(confined.path / "example_bench")
    engine = {name: value for name, value in os.environ.items() if name.startswith(("DOCKER_", "LEMANS_", "HOME"))}
    flags = ["--task=merge-contacts", "-c1", "--runs-dir=kept"]
    done = confined.run("bin/demo", *flags, then_path=os.get_exec_path(), variables=engine)
    assert done.returncode == 0, done.stdout + done.stderr
    results = stored_results(*confined.path.glob("kept/.check/*"))
    assert sorted((each["agent"], each["reward"], each["settings"]["environment"]["backend"]) for each in results) == [
        ("nop", 0, "docker"),
        ("oracle", 1, "docker"),
    ]
    assert "--lemans-backend=docker" in done.stdout.splitlines()[-1]


def test_the_demo_prints_both_fixes_where_neither_bubblewrap_nor_docker_can_run(confined, tmp_path):
    stopped = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    done = confined.run("bin/demo", "-c1", then_path=os.get_exec_path(), variables=stopped)
    assert done.returncode == 1
    assert "start Docker" in done.stderr
    assert (done.stdout + done.stderr).count("apparmor_restrict_unprivileged_userns=0") == 1
    assert "real model" not in done.stdout


def test_the_users_arguments_come_last_and_so_win(checkout):
    checkout.recorder(".venv/bin/pytest", status=5)
    checkout.recorder(".venv/bin/lemans", status=5)
    for script in ("bin/test", "bin/demo"):
        assert checkout.run(script, "--flag", "0").returncode == 5
        assert checkout.calls[-1].endswith(" --flag 0")


@pytest.mark.parametrize("failing", [None, "ruff", "mypy", "lint-imports", "mkdocs", "check-install", "pytest"])
def test_ci_runs_every_check_and_fails_if_one_does(checkout, failing):
    tools = {"ruff", "mypy", "lint-imports", "mkdocs", "check-install", "pytest"}
    checkout.program(".venv/bin/python", '[ "$3" != mkdocs ] || exec .venv/bin/mkdocs')
    for tool in tools:
        folder = "bin" if tool == "check-install" else ".venv/bin"
        checkout.recorder(f"{folder}/{tool}", status=int(tool == failing))
    assert checkout.run(".ci/run").returncode == int(failing is not None)
    assert {call.split()[0] for call in checkout.calls} >= tools
