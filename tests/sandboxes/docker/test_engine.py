import socket
import tempfile
import threading

import docker
import pytest

from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.docker.engine import connect, engine_errors
from tests.support.docker import test_image


@pytest.fixture
def endpoint():
    """A bound socket that does not listen yet. The path of tmp_path can be too long for one."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/engine")
        yield server


@pytest.mark.parametrize(("suffix", "cause"), [("", "Connection refused"), ("-absent", "No such file or directory")])
def test_a_stopped_engine_is_named_with_the_cause_and_the_fix(endpoint, monkeypatch, suffix, cause):
    host = f"unix://{endpoint.getsockname()}{suffix}"
    monkeypatch.setenv("DOCKER_HOST", host)
    with pytest.raises(ConfigError) as raised:
        connect()
    assert str(raised.value).startswith(f"The Docker engine at DOCKER_HOST={host} cannot be reached: {cause}. Start")


def test_a_malformed_address_is_a_config_error(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "carrier-pigeon://loft")
    with pytest.raises(ConfigError, match=r"carrier-pigeon.*correct that variable"):
        connect()


def test_the_client_is_shared_and_a_refusal_keeps_the_engines_words():
    test_image("plain")
    assert connect() is connect()
    expected = r"^Docker failed while looking: No such container: lemans-never-made$"
    with pytest.raises(SandboxError, match=expected), engine_errors("looking"):
        connect().inspect_container("lemans-never-made")


def test_an_engine_that_hangs_or_goes_away_is_a_sandbox_error(endpoint):
    address = f"unix://{endpoint.getsockname()}"
    endpoint.listen()
    hang_up = threading.Thread(target=lambda server: server.accept()[0].close(), args=(endpoint,))
    hang_up.start()
    with pytest.raises(SandboxError, match="connection to the engine was lost"), engine_errors("asking"):
        docker.APIClient(address, version="1.41").ping()
    hang_up.join()
    with pytest.raises(SandboxError, match="did not answer in time"), engine_errors("asking"):
        docker.APIClient(address, version="1.41", timeout=0.1).ping()


@pytest.mark.parametrize(("ci", "outcome"), [("", "skipped"), ("true", "failed")])
def test_without_an_engine_docker_tests_skip_except_in_ci(pytester, monkeypatch, request, ci, outcome):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{pytester.path}/none")
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.setenv("CI", ci)
    pytester.makepyfile("from tests.support.docker import test_image\ndef test_it(): test_image('plain')")
    result = pytester.runpytest_subprocess("-rs")
    result.assert_outcomes(**{outcome: 1})
    result.stdout.fnmatch_lines(["*no Docker image to test with: docker *"])
