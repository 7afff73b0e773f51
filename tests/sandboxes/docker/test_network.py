"""Real containers. All they ever dial is a stand-in on this machine's address in the shared network, or each other."""

import contextlib
import os
import queue
import shlex
import socket
import socketserver
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from docker.types import IPAMConfig, IPAMPool

from pytest_lemans.bench.task import EnvironmentSettings, Image, Network
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.docker.bridges import MTU, SHARED_NETWORK, routed_servers, shared_network
from pytest_lemans.sandboxes.docker.engine import connect
from pytest_lemans.sandboxes.docker.network import ContainerNetwork
from pytest_lemans.sandboxes.egress import rules
from pytest_lemans.sandboxes.protocol import SandboxSpec
from tests.support.docker import test_image
from tests.support.sandboxes import wait_until

NONE, PUBLIC = Network("none"), Network("public")
ELSEWHERE = Network("allowlist", ("elsewhere.test",))


class Box:
    def __init__(self, api, policy, later, kind):
        self.api = api
        self.image = test_image(kind)
        self.labels = {"lemans.test": uuid.uuid4().hex}
        environment = EnvironmentSettings("docker", image=Image("digest", reference=self.image), network=policy)
        self.network = ContainerNetwork(api, SandboxSpec(environment, policies=later), self.labels)

    def start(self, **overrides):
        config = self.api.create_host_config(**self.network.host_config() | overrides)
        self.id = self.api.create_container(self.image, ["sleep", "600"], labels=self.labels, host_config=config)["Id"]
        self.api.start(self.id)
        self.network.attach(self.id)
        return self

    def run(self, command):
        made = self.api.exec_create(self.id, ["bash", "-c", command], environment=self.network.variables())
        return self.api.exec_start(made).decode()

    def containers(self):
        found = self.api.containers(all=True, filters={"label": f"lemans.test={self.labels['lemans.test']}"})
        return {container["Id"] for container in found}

    def address(self):
        return self.api.inspect_container(self.id)["NetworkSettings"]["Networks"][SHARED_NETWORK]["IPAddress"]


@pytest.fixture(scope="module")
def api():
    test_image("full")
    return connect()


@pytest.fixture
def box(api):
    boxes = []

    def start(policy, *later, kind="full", **overrides):
        boxes.append(Box(api, policy, later, kind))
        return boxes[-1].start(**overrides)

    yield start
    for made in boxes:
        made.network.close()
        for container in made.containers():
            api.remove_container(container, force=True)


@pytest.fixture(scope="module")
def host(api):
    address = api.inspect_network(shared_network(api)["Id"])["IPAM"]["Config"][0]["Gateway"]
    try:
        socket.create_server((address, 0)).close()
    except OSError:
        pytest.skip("the engine's networks are not on this machine, so no stand-in can listen on one")
    return address


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


class Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def url(host):
    with serving(ThreadingHTTPServer((host, 0), Hello)) as server:
        yield f"http://{host}:{server.server_port}/"


def reach(sandbox, url):
    """Whether a program gets through that follows the proxy variables, and one that ignores them."""
    return tuple(sandbox.run(f"curl -sf {option} {url}") == "hello" for option in ("", "--noproxy '*'"))


@pytest.mark.parametrize("first", ["none", "allowlist", "public"])
def test_each_switch_holds_with_and_without_the_proxy(box, host, url, first):
    policies = {"none": NONE, "allowlist": Network("allowlist", (host,)), "public": Network("public", (host,))}
    expected = {"none": (False, False), "allowlist": (True, False), "public": (True, True)}
    sandbox = box(policies[first], *policies.values())
    variables = sandbox.network.variables()
    assert reach(sandbox, url) == expected[first]
    second, third = (mode for mode in policies if mode != first)
    for mode in (second, first, third, first):
        sandbox.network.switch(policies[mode])
        assert reach(sandbox, url) == expected[mode], mode
        assert sandbox.network.variables() == variables


def test_without_an_allowlist_there_is_no_relay_until_one_is_asked_for(box, host, url):
    sandbox = box(PUBLIC, NONE)
    sandbox.network.switch(NONE)
    assert reach(sandbox, url) == (False, False)
    assert (sandbox.containers(), sandbox.network.variables()) == ({sandbox.id}, {})
    sandbox.network.switch(ELSEWHERE)
    assert reach(sandbox, url) == (False, False)
    assert [host in refused for refused in sandbox.network.refused_hosts()] == [True]


@pytest.mark.parametrize("way", ["direct", "proxy"])
def test_a_connection_from_before_a_switch_carries_nothing_after_it(box, host, way):
    sandbox = box(Network("public", (host,)), ELSEWHERE)
    with socket.create_server((host, 0)) as listener:
        listener.settimeout(60)
        port = listener.getsockname()[1]
        opening = {
            "direct": f"exec 3<>/dev/tcp/{host}/{port}",
            "proxy": "p=${http_proxy##*:}; exec 3<>/dev/tcp/127.0.0.1/${p%/}\n"
            f"printf 'CONNECT {host}:{port} HTTP/1.1\\r\\n\\r\\n' >&3; read <&3",
        }[way]
        script = f"{opening}\nprintf before >&3; read </tmp/go; (printf after >&3); echo >/tmp/done"
        sandbox.run(f"mkfifo /tmp/go /tmp/done; bash -c {shlex.quote(script)} &>/dev/null &")
        with listener.accept()[0] as connection:
            assert connection.recv(6, socket.MSG_WAITALL) == b"before"
            sandbox.network.switch(ELSEWHERE)
            sandbox.run("echo >/tmp/go; read </tmp/done")
            connection.settimeout(0.5)
            with contextlib.suppress(TimeoutError, ConnectionError):
                assert connection.recv(100) == b""


def test_look_ups_end_with_the_network(box, host):
    questions = []

    class NoSuchName(socketserver.BaseRequestHandler):
        def handle(self):
            question, connection = self.request
            questions.append(question)
            connection.sendto(question[:2] + b"\x81\x83" + question[4:], self.client_address)

    try:
        server = socketserver.UDPServer((host, 53), NoSuchName)
    except OSError as error:
        pytest.skip(f"a stand-in name server cannot have port 53: {error}")
    with serving(server):
        sandbox = box(PUBLIC, NONE, ELSEWHERE, dns=[host])
        for policy, name in [(PUBLIC, "before"), (NONE, "secret"), (ELSEWHERE, "secret"), (PUBLIC, "latest")]:
            sandbox.network.switch(policy)
            if policy != PUBLIC:
                # With no route, a look-up fails at once unless it goes to the engine's resolver.
                wait_until(lambda: f"nameserver {host}" in sandbox.run("cat /etc/resolv.conf"))
            sandbox.run(f"getent hosts {name}.test.")
            question = rf"\0\1\1\0\0\1\0\0\0\0\0\0\6{name}\4test\0\0\1\0\1"
            sandbox.run(f"exec 3<>/dev/udp/127.0.0.11/53; printf '{question}' >&3")
        wait_until(lambda: any(asked.startswith(b"\0\1") and b"latest" in asked for asked in questions))
    assert [name in b"".join(questions) for name in (b"before", b"secret", b"latest")] == [True, False, True]


def test_an_old_engine_is_told_which_name_servers_to_ask(api):
    if int(api.version()["Version"].split(".")[0]) >= 26:
        assert "dns" not in Box(api, PUBLIC, (NONE,), "plain").network.host_config()
        return
    command = ["docker", "run", "--rm", test_image("plain"), "cat", "/etc/resolv.conf"]
    usual = routed_servers(subprocess.check_output(command, text=True))
    assert Box(api, PUBLIC, (NONE,), "plain").network.host_config()["dns"] == usual


def test_only_name_servers_behind_a_route_are_kept():
    text = "# nameserver 192.0.2.9\nnameserver 127.0.0.53\nnameserver ::1\n nameserver\t192.0.2.1 # ours\nsearch a\n"
    assert routed_servers(text) == ["192.0.2.1"]


def test_sandboxes_cannot_reach_each_other(box):
    neighbour, sandbox = box(PUBLIC), box(PUBLIC, ELSEWHERE)
    address = neighbour.address()
    url = f"http://{address}:8000/greeting"
    # `python3 -m http.server` would look up its own name.
    server = (
        "import socketserver, http.server\n"
        "socketserver.TCPServer(('', 8000), http.server.SimpleHTTPRequestHandler).serve_forever()"
    )
    neighbour.run(f"cd /tmp; printf hello >greeting; python3 -c {shlex.quote(server)} &>/dev/null &")
    wait_until(lambda: neighbour.run(f"curl -s {url}") == "hello")
    assert sandbox.run(f"curl -sf -m 1 --noproxy '*' {url}") == ""
    assert sandbox.run(f"curl -sf -m 10 {url}") == ""
    sandbox.network.switch(Network("allowlist", (f"{address}/32",)))
    assert sandbox.run(f"curl -sf -m 10 {url}") == ""


@pytest.fixture
def network_name(api):
    name = f"lemans-test-{uuid.uuid4().hex[:8]}"
    yield name
    for network in api.networks(names=[name]):
        api.remove_network(network["Id"])


def test_public_is_the_internet_and_not_this_machine(api, box, host, url, network_name, monkeypatch):
    """A bridge of the test's own gives this machine an address that is not private."""
    address = "203.0.113.1"
    api.create_network(network_name, ipam=IPAMConfig(pool_configs=[IPAMPool("203.0.113.0/29", gateway=address)]))
    with serving(ThreadingHTTPServer((address, 0), Hello)) as server:
        outside = f"http://{address}:{server.server_port}/"
        sandbox = box(PUBLIC, PUBLIC, NONE)
        for policy in (NONE, PUBLIC):
            sandbox.network.switch(policy)
        for refused in (url, outside, f"--interface if!$(ls /sys/class/net | grep eth) {url}"):
            assert sandbox.run(f"curl -s -m 20 {refused}; echo $?") == "7\n"
        assert "not permitted" in sandbox.run("python3 -c 'from socket import *; socket(AF_PACKET, SOCK_RAW)'")

        monkeypatch.setattr(rules, "own_addresses", set)
        sandbox = box(PUBLIC)
        assert (reach(sandbox, outside), reach(sandbox, url)) == ((True, True), (False, False))
        assert (sandbox.containers(), sandbox.network.variables()) == ({sandbox.id}, {})


def test_racing_workers_make_one_network_with_the_engines_mtu(api, network_name):
    with ThreadPoolExecutor(6) as pool:
        found = set(pool.map(lambda _: shared_network(api, network_name)["Id"], range(6)))
    (network,) = api.networks(names=[network_name])
    assert found == {network["Id"]}
    assert network["Options"].get(MTU) == api.inspect_network("bridge")["Options"].get(MTU)


def test_a_network_that_does_not_isolate_is_refused(api, network_name):
    api.create_network(network_name)
    with pytest.raises(ConfigError, match=f"reach each other.*docker network rm {network_name}"):
        shared_network(api, network_name)


def test_an_image_without_python_gets_a_relay_that_it_cannot_see_and_that_leaves_nothing(api, box):
    sandbox = box(NONE, kind="nonroot")
    served = queue.Queue()
    port = sandbox.network.listen(served.put)
    sandbox.run(f"echo hello >/dev/tcp/127.0.0.1/{port}")
    with served.get(timeout=60) as connection:
        assert connection.recv(100, socket.MSG_WAITALL) == b"hello\n"
    assert set(sandbox.run("cat /proc/[0-9]*/comm").split()) <= {"sleep", "bash", "cat"}
    (sidecar,) = sandbox.containers() - {sandbox.id}
    assert api.inspect_container(sidecar)["Image"] == api.inspect_image(os.environ["LEMANS_RELAY_IMAGE"])["Id"]
    sandbox.network.close()
    assert sandbox.containers() == {sandbox.id}
    with pytest.raises(SandboxError, match="stopped"):
        sandbox.network.listen(served.put)


def test_a_relay_image_without_python_is_named_with_the_variable(box, monkeypatch):
    sandbox = box(NONE, kind="plain")
    monkeypatch.setenv("LEMANS_RELAY_IMAGE", sandbox.image)
    with pytest.raises(SandboxError, match=f"LEMANS_RELAY_IMAGE.*no python3.*{sandbox.image}"):
        sandbox.network.switch(ELSEWHERE)
    assert sandbox.containers() == {sandbox.id}


@pytest.mark.parametrize("victim", ["relay", "sandbox"])
def test_a_death_fails_the_next_switch(api, box, victim):
    sandbox = box(ELSEWHERE)
    (sidecar,) = sandbox.containers() - {sandbox.id}
    api.kill(sidecar if victim == "relay" else sandbox.id)
    with pytest.raises(SandboxError, match="relay has stopped" if victim == "relay" else "no longer running"):
        sandbox.network.switch(NONE)


def test_the_relay_goes_when_the_harness_dies(api, box):
    sandbox = box(NONE)
    harness = (
        "import os\n"
        "from pytest_lemans.sandboxes.docker import engine, sidecar\n"
        f"kept = sidecar.Sidecar(engine.connect(), {sandbox.image!r}, {sandbox.id!r}, {sandbox.labels!r})\n"
        "os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", harness]).returncode == 9
    wait_until(lambda: sandbox.containers() == {sandbox.id})
