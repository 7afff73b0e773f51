"""Runs only where DOCKER_HOST is Podman's socket. Sandboxes dial only each other, and a server of this test's."""

import secrets
import shlex
import socket

import pytest

from pytest_lemans.bench.task import EnvironmentSettings, Image, Network
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.docker.engine import connect, is_podman
from pytest_lemans.sandboxes.leftovers import RUN, remove_strays
from pytest_lemans.sandboxes.protocol import SandboxSpec
from tests.support.docker import test_image
from tests.support.sandboxes import output_of, wait_until

PUBLIC, NONE = Network("public"), Network("none")
SERVER = (
    "import socketserver as s, http.server as h; s.TCPServer(('', 8000), h.SimpleHTTPRequestHandler).serve_forever()"
)


def test_public_sandboxes_reach_a_listed_host_but_not_each_other_and_leave_no_network(request):
    image = Image("test", reference=test_image("full"))
    if not is_podman(connect()):
        pytest.skip("the engine is not Podman")
    backend, run = DockerBackend(), secrets.token_hex(8)
    request.addfinalizer(lambda: remove_strays(backend, run))

    def start(*policies):
        spec = SandboxSpec(EnvironmentSettings("docker", image, network=policies[0]), {RUN: run}, policies)
        backend.check(spec)
        return backend.start(spec)

    sandbox = start(NONE, PUBLIC, Network("allowlist", ("elsewhere.test",)))
    assert "eth" not in output_of(sandbox, "cat /proc/net/dev")
    sandbox.switch_network(PUBLIC)
    before = {each["Id"] for each in connect().containers()}
    neighbour = start(PUBLIC)
    [new] = [each for each in connect().containers() if each["Id"] not in before]
    [place] = connect().inspect_container(new)["NetworkSettings"]["Networks"].values()
    url = f"http://{place['IPAddress']}:8000/greeting"
    output_of(neighbour, f"cd /tmp; printf hello >greeting; python3 -c {shlex.quote(SERVER)} &>/dev/null &")
    wait_until(lambda: neighbour.exec(f"curl -s {url}").output == "hello")
    assert sandbox.exec(f"curl -sf -m 1 --noproxy '*' {url}").output == ""
    assert "a sandbox's address" in sandbox.exec(f"curl -s -m 10 {url}").output

    with socket.create_server((place["Gateway"], 0)) as server:
        dial = "exec 3<>/dev/tcp/{}/{}".format(*server.getsockname())
        assert sandbox.exec(dial, timeout=10).exit_code == 1
        sandbox.switch_network(Network("public", (place["Gateway"],)))
        assert sandbox.exec(dial, timeout=10).exit_code == 0
        sandbox.switch_network(NONE)
        assert sandbox.exec(dial, timeout=10).exit_code == 1

    sandbox.stop()
    assert len(connect().networks(filters={"label": f"{RUN}={run}"})) == 1
    remove_strays(backend, run)
    assert connect().networks(filters={"label": f"{RUN}={run}"}) == []
