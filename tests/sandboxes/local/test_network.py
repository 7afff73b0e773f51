import threading

import pytest

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError
from tests.support.sandboxes import output_of, wait_until
from tests.support.servers import ADDRESS, echo, socket_server


def test_a_port_leads_to_the_host_until_the_sandbox_stops(start_local):
    threads = set(threading.enumerate())
    sandbox = start_local()

    def greet(connection):
        with connection:
            connection.sendall(b"hello\n")

    assert output_of(sandbox, f"cat </dev/tcp/127.0.0.1/{sandbox.listen(greet)}") == "hello\n"
    output_of(sandbox, "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; sleep 999 &")
    sandbox.stop()
    wait_until(lambda: set(threading.enumerate()) <= threads)
    with pytest.raises(SandboxError, match="stopped"):
        sandbox.listen(greet)


def test_public_has_no_way_to_the_hosts_loopback(sandbox):
    sandbox.switch_network(Network("public"))
    with socket_server(echo) as port:
        assert "refused" in sandbox.exec(f"echo >/dev/tcp/{ADDRESS}/{port}").output
        ask = f"printf 'CONNECT {ADDRESS}:{port} HTTP/1.1\\r\\n\\r\\n' >&3; head -1 <&3"
        assert " 403 " in output_of(sandbox, "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; " + ask)
    assert sandbox.refused_hosts() == [ADDRESS]
