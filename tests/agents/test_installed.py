"""What installed agents share, in a real local sandbox."""

import socket
from pathlib import Path

import pytest

from pytest_lemans.agents.installed import GatewayPort, provide_program
from pytest_lemans.bench.task import EnvironmentSettings, Network
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.sandboxes.protocol import SandboxSpec


@pytest.fixture(scope="module")
def sandbox():
    sandbox = LocalBackend().start(SandboxSpec(EnvironmentSettings("local", network=Network("none"))))
    yield sandbox
    sandbox.stop()


def test_the_program_on_the_path_beats_the_hosts(sandbox):
    assert Path(provide_program(sandbox, "bash", {"bin/bash": Path("/nowhere/other")}, extra="x").path).name == "bash"


def test_a_program_that_the_sandbox_cannot_see_is_uploaded_and_must_run(sandbox, tmp_path):
    binary = tmp_path / "binary"
    binary.write_text("#!/bin/sh\necho helper 1.2.3 '(Helper)'\n")
    assert provide_program(sandbox, "helper", {"bin/helper": binary}, extra="x").version == "1.2.3"

    binary.write_text("#!/lib/another-libc.so\n")
    with pytest.raises(SandboxError, match=r"does not run in the sandbox.*install helper in the image"):
        provide_program(sandbox, "helper", {"bin/helper": binary}, extra="x")
    with pytest.raises(SandboxError, match=r"pip install 'pytest-lemans\[x\]'"):
        provide_program(sandbox, "helper", {}, extra="x")


def test_nothing_passes_a_closed_port(sandbox, tmp_path, monkeypatch):
    # A socket's path must be short.
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as gateway:
        gateway.bind("gateway")
        gateway.listen()
        gateway.settimeout(60)
        port = GatewayPort(sandbox, "gateway")
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{port.number}"
        sandbox.exec(f"{connect}; echo hello >&3; cat <&3 >/dev/null &")
        with gateway.accept()[0] as connection:
            assert connection.recv(100) == b"hello\n"
            port.close()
            assert connection.recv(100) == b""
        assert sandbox.exec(f"{connect}; cat <&3").exit_code == 0
        gateway.setblocking(False)
        with pytest.raises(BlockingIOError):
            gateway.accept()
