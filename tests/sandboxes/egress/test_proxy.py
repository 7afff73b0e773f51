"""The proxy between real sockets. Its resolver is a stand-in, so no name here reaches DNS."""

import os
import queue
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from ipaddress import ip_address

import pytest

from pytest_lemans.bench.task import Network
from pytest_lemans.sandboxes.egress.proxy import MOST_CONNECTIONS, MOST_REFUSED_HOSTS, EgressProxy
from tests.support.servers import ADDRESS, echo, read_all, socket_server

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
ANSWER = b"HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nok"


def allow(*hosts):
    return Network("allowlist", hosts)


class Rig:
    """A proxy for which every name is the stand-ins' address, except that names under .invalid have none."""

    def __init__(self, stack):
        self.stack = stack
        self.lookups = []
        self.received = queue.Queue()

    def start(self, policy, **options):
        self.proxy = EgressProxy(policy, resolve=self.resolve, **options)
        self.stack.callback(self.proxy.close)

    def resolve(self, name):
        self.lookups.append(name)
        if name.endswith(".invalid"):
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [ip_address(ADDRESS)]

    def server(self, converse):
        return self.stack.enter_context(socket_server(converse))

    def recorder(self, answer=b""):
        """A server that answers at once, and then notes all that it was sent."""

        def converse(connection):
            connection.sendall(answer)
            self.received.put(read_all(connection))

        return self.server(converse)

    def send(self, text):
        client, accepted = socket.socketpair()
        self.stack.enter_context(client).settimeout(60)
        self.proxy.serve(accepted)
        with suppress(BrokenPipeError):
            client.sendall(text.encode())
        return client

    def ask(self, text):
        return finish(self.send(text))

    def tunnel(self, host, port):
        client = self.send(f"CONNECT {host}:{port} HTTP/1.1\r\n\r\n")
        assert client.makefile("rb", 0).read(len(ESTABLISHED)) == ESTABLISHED
        return client


def finish(client, last=b""):
    client.sendall(last)
    client.shutdown(socket.SHUT_WR)
    return read_all(client)


def client_hello(name):
    sent = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def in_small_records(record):
    pieces = [record[start : start + 3] for start in range(5, len(record), 3)]
    return b"".join(record[:3] + len(piece).to_bytes(2) + piece for piece in pieces)


@pytest.fixture
def rig(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ExitStack() as stack:
        yield Rig(stack)


@pytest.mark.parametrize(
    "body", ["Content-Length: 2\r\n\r\nhi", "Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"]
)
def test_a_plain_connection_carries_one_request_to_the_checked_host(rig, body):
    rig.start(allow("site.test", ADDRESS))
    port = rig.recorder(b"HTTP/1.1 100 Continue\r\n\r\n" + ANSWER)
    first = f"POST http://Site.Test.:{port}?q HTTP/1.1\r\nHost: other.test\r\nProxy-Connection: keep-alive\r\n{body}"
    answer = rig.ask(first + "GET http://other.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n")
    assert answer == b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok"
    forwarded = f"POST /?q HTTP/1.1\r\nHost: site.test:{port}\r\n" + body.replace(
        "\r\n", "\r\nConnection: close\r\n", 1
    )
    assert rig.received.get(timeout=60).decode() == forwarded
    assert rig.lookups == ["site.test"]


def test_a_tunnel_carries_much_in_both_directions_at_once(rig):
    rig.start(allow(ADDRESS))
    client, data = rig.tunnel(ADDRESS, rig.server(echo)), bytes(range(256)) * 40_000
    threading.Thread(target=lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR))).start()
    assert read_all(client) == data


@pytest.mark.parametrize(("policy", "why"), [(Network("none"), "no network"), (allow("a.test", ADDRESS), "allowlist")])
def test_a_refused_name_gets_a_reason_and_is_recorded_but_never_resolved(rig, policy, why):
    rig.start(policy)
    upload = "POST http://b.invalid/ HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n" + "x" * 1_000_000
    for request in ("CONNECT C.invalid:443 HTTP/1.1\r\n\r\n", upload, upload):
        status = rig.ask(request).decode().splitlines()[0]
        assert status.startswith("HTTP/1.1 403 Blocked")
        assert why in status
    assert (rig.lookups, rig.proxy.refused_hosts()) == ([], ["c.invalid", "b.invalid"])


@pytest.mark.parametrize("policy", [Network("public"), allow("site.test")])
def test_an_allowed_name_does_not_lead_to_the_hosts_loopback(rig, policy):
    rig.start(policy)
    assert rig.ask(f"CONNECT site.test:{rig.server(echo)} HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 403")
    assert rig.proxy.refused_hosts() == ["site.test"]


def test_an_unreachable_host_is_not_a_refused_one(rig):
    rig.start(allow("gone.invalid", ADDRESS))
    with socket.socket() as deaf:
        deaf.bind((ADDRESS, 0))
        for host in ("gone.invalid:1", f"{ADDRESS}:{deaf.getsockname()[1]}"):
            assert rig.ask(f"GET http://{host}/ HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 502")
    assert rig.proxy.refused_hosts() == []


def test_a_switch_cuts_just_the_connections_that_it_would_refuse(rig):
    rig.start(allow("a.test", "b.test", ADDRESS))
    port = rig.server(echo)
    kept, cut = rig.tunnel("a.test", port), rig.tunnel("b.test", port)
    download = rig.send(f"GET http://b.test:{rig.recorder(ANSWER)}/ HTTP/1.1\r\n\r\n")
    assert download.recv(1) == b"H"
    unfinished = rig.send(f"CONNECT b.test:{port} HTTP/1.1\r\n")
    rig.proxy.switch(allow("a.test", ADDRESS))
    assert read_all(cut) == b""
    assert rig.received.get(timeout=60).startswith(b"GET / ")
    assert finish(unfinished, b"\r\n").startswith(b"HTTP/1.1 403")
    kept.sendall(b"x")
    assert kept.recv(1) == b"x"
    rig.proxy.close()
    assert read_all(kept) == b""


def test_a_tunnel_to_a_name_serves_only_allowed_sites(rig):
    # The one name that reaches a stand-in without its address being allowed as well.
    rig.start(allow("localhost", "friend.test"))
    port = rig.recorder()
    get = "GET / HTTP/1.1\r\nHost: {}\r\n\r\n".format
    own = get("localhost").encode()
    for sent in (client_hello("localhost"), in_small_records(client_hello("friend.test")), own * 2, b"SSH-2.0-x\r\n"):
        finish(rig.tunnel("localhost", port), sent)
        assert rig.received.get(timeout=60) == sent
    for passed, stopped in (
        (b"", client_hello("a.test")),
        (b"", in_small_records(client_hello("b.test"))),
        (own, get("c.test").encode()),
        (own[:-2] + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n", get("c.test").encode()),
        (b"", own.replace(b" / ", b" http://d.test/ ")),
    ):
        client = rig.tunnel("localhost", port)
        client.sendall(passed + stopped)
        assert rig.received.get(timeout=60) == passed
    assert rig.proxy.refused_hosts() == ["a.test", "b.test", "c.test", "d.test"]


def test_a_tunnel_cannot_name_sites_without_end(rig):
    rig.start(allow("localhost", "*.a.test"))
    requests = "".join(f"GET / HTTP/1.1\r\nHost: n{number}.a.test\r\n\r\n" for number in range(150))
    rig.tunnel("localhost", rig.recorder()).sendall(requests.encode())
    assert rig.received.get(timeout=60).count(b"GET") == 99


def test_a_switch_cuts_a_tunnel_whose_site_was_never_checked(rig):
    rig.start(allow("localhost", ADDRESS))
    client = rig.tunnel("localhost", rig.server(echo))
    rig.proxy.switch(allow("localhost"))
    assert read_all(client) == b""


def test_malformed_requests_go_nowhere(rig):
    rig.start(allow("a.invalid"))
    post = "POST http://a.invalid/ HTTP/1.1\r\n"
    for head in (
        "",
        "nonsense\r\n",
        "GET / HTTP/1.1\r\n",
        "CONNECT a.invalid:99999 HTTP/1.1\r\n",
        "CONNECT \x1b[2J:1 HTTP/1.1\r\n",
        post + "A: b\rHost: c\r\n",
        post + "Host : c\r\n",
        post + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n",
        post + "Content-Length: -1\r\n",
        post + "Content-Length: 1, 1\r\n",
        post + "Content-Length: 1\r\nContent-Length: 1\r\n",
        post + "Transfer-Encoding: gzip, chunked\r\n",
        post + "A: b\r\n" * 20_000,
        post + "A: " + "b" * 100_000,
    ):
        assert rig.ask(head + "\r\n").startswith(b"HTTP/1.1 400"), head[:80]
    assert (rig.lookups, rig.proxy.refused_hosts()) == ([], [])


def test_connections_and_refused_hosts_are_bounded(rig):
    rig.start(Network("none"))
    hosts = [f"n{number}.invalid" for number in range(MOST_REFUSED_HOSTS + 5)]
    for host in hosts:
        rig.ask(f"CONNECT {host}:1 HTTP/1.1\r\n\r\n")
    assert rig.proxy.refused_hosts() == hosts[5:]
    rig.start(Network("none"))
    for _ in range(MOST_CONNECTIONS):
        rig.send("")
    assert read_all(rig.send("")).startswith(b"HTTP/1.1 503")


def test_an_idle_tunnel_is_closed(rig):
    rig.start(allow(ADDRESS), idle_limit=0.2)
    assert read_all(rig.tunnel(ADDRESS, rig.server(echo))) == b""


def test_the_hosts_own_proxy_is_used_for_allowed_hosts(rig, monkeypatch):
    rig.start(allow("far.invalid", "near.invalid"))
    url = f"http://me:p%40ss@{ADDRESS}:{rig.recorder(ESTABLISHED)}"
    for name, value in {"http_proxy": url, "HTTPS_PROXY": url, "no_proxy": "near.invalid"}.items():
        monkeypatch.setenv(name, value)
    login = b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n\r\n"
    finish(rig.tunnel("far.invalid", 22), b"hi")
    assert (
        rig.received.get(timeout=60) == b"CONNECT far.invalid:22 HTTP/1.1\r\nHost: far.invalid:22\r\n" + login + b"hi"
    )
    rig.ask("GET http://far.invalid/a HTTP/1.1\r\n\r\n")
    expected = b"GET http://far.invalid/a HTTP/1.1\r\nHost: far.invalid\r\nConnection: close\r\n" + login
    assert rig.received.get(timeout=60) == expected
    assert rig.ask("GET http://near.invalid/ HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 502")
    assert rig.ask("GET http://other.invalid/ HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 403")
    monkeypatch.setenv("http_proxy", url.replace("http", "socks5"))
    answer = rig.ask("GET http://far.invalid/ HTTP/1.1\r\n\r\n")
    assert b"http_proxy is not of the form" in answer
    assert b"p%40ss" not in answer
