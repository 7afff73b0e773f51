"""The three places in which the command runs what the model asks for."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from miniswen.cli.jail import Jail
from miniswen.cli.shell import ContainerShell, LocalShell, environment_without_keys
from miniswen.protocols import Failure, Output
from tests.support.docker import test_image
from tests.support.provider import wait_until


@pytest.fixture(params=["local", "jail", "docker"])
def shell(request, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-commands")
    if request.param == "local":
        yield LocalShell(str(tmp_path), environment_without_keys())
    elif request.param == "jail":
        with closing(Jail(str(tmp_path), [])) as jail:
            yield jail
    else:
        start = ["docker", "run", "-d", "--rm", "--init", "--network=none", test_image("plain"), "sleep", "600"]
        container = subprocess.check_output(start, text=True).strip()
        try:
            shell = ContainerShell(container, "/tmp")
            yield shell
        finally:
            subprocess.run(["docker", "rm", "-f", container], capture_output=True)
        with pytest.raises(Failure, match="no longer running"):
            shell.run("true", 60, {})


def test_what_every_shell_does(shell):
    def run(command, timeout=60):
        return shell.run(command, timeout, {"PAGER": "cat"})

    assert run("cat; echo $PAGER$OPENAI_API_KEY; echo é >&2; exit 3") == Output(3, "cat\né\n")
    assert run("kill -TERM $$").exit_code == 143
    assert run(f"echo {'x' * 300_000} | wc -c").text == "300001\n"
    assert "bytes omitted" in run("seq 200000").text
    assert run("while :; do echo tick; echo >> ticks; sleep 0.05; done & echo $! > ticker").exit_code == 0
    assert run("rm ticks; until test -e ticks; do sleep 0.05; done; kill $(<ticker)").exit_code == 0
    assert run("sleep 999 & echo $! > sleeper; echo begun; wait", 2) == Output(124, "begun\n", timed_out=True)
    assert run("while grep -qs '^State:.[^Z]' /proc/$(<sleeper)/status; do sleep 0.05; done").exit_code == 0


def test_the_jail_confines_and_lets_only_named_hosts_through(tmp_path):
    workdir = tmp_path / "work"
    workdir.mkdir()
    (tmp_path / "outside").touch()
    with socket.create_server(("127.0.0.1", 0)) as server, closing(Jail(str(workdir), ["localhost"])) as jail:
        port = server.getsockname()[1]

        def greet():
            with server.accept()[0] as connection:
                connection.sendall(b"greetings")

        def run(command):
            return jail.run(command, 60, {})

        def through_proxy(host):
            request = rf"CONNECT {host}:{port} HTTP/1.1\r\n\r\n"
            return run(f"exec 3<>/dev/tcp/127.0.0.1/${{https_proxy##*:}}; printf '{request}' >&3; cat <&3").text

        threading.Thread(target=greet, daemon=True).start()
        assert "refused" in run(f"LC_ALL=C; : </dev/tcp/127.0.0.1/{port}").text
        assert "403" in through_proxy("127.0.0.1")
        assert through_proxy("localhost").endswith("\r\n\r\ngreetings")
        assert run("touch made /tmp/private ~/private").exit_code == 0
        for check in (
            "-w /usr",
            "-w /proc/sys/kernel/core_pattern",
            "-s /etc/shadow -a -r /etc/shadow",
            "-e ../outside",
        ):
            assert run(f"test {check}").exit_code == 1, check
        status = run("grep -E 'CapEff|NoNewPrivs' /proc/self/status").text
        assert status.split() == ["CapEff:", "0" * 16, "NoNewPrivs:", "1"]
    assert (workdir / "made").exists()


def test_the_jail_dies_with_its_owner(tmp_path):
    os.mkfifo(tmp_path / "held")
    program = "import sys; from miniswen.cli.jail import Jail; Jail(sys.argv[1], []).run('sleep 999 > held', 999, {})"
    owner = subprocess.Popen([sys.executable, "-c", program, str(tmp_path)])
    with open(tmp_path / "held", "rb", buffering=0) as held:
        os.set_blocking(held.fileno(), False)
        assert held.read(1) is None
        owner.kill()
        owner.wait()
        wait_until(lambda: held.read(1) == b"")
