"""How a sandbox keeps its network policy. The only server that these checks call is their own."""

import socket
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pytest_lemans.bench.task import Network
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.testing.helpers import output_of
from pytest_lemans.testing.subject import BackendUnderTest

_ELSEWHERE = Network("allowlist", ("elsewhere.invalid",))
_GREETING = "hello from the host"
_FETCH = r"""
route=${VIA:-$SERVER} route=${route#http://} route=${route%/}
exec 3<>"/dev/tcp/${route%:*}/${route##*:}" || exit
printf 'GET http://%s/ HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n' "$SERVER" "$SERVER" >&3
cat <&3
"""


def policies_of(subject: BackendUnderTest) -> tuple[Network, ...]:
    return Network("allowlist", (subject.host_address,)), _ELSEWHERE, Network("public")


class _Greeter(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(_GREETING)))
        self.end_headers()
        self.wfile.write(_GREETING.encode())


def _reaches(sandbox: Sandbox, server: str, *, by_proxy: bool = True) -> bool:
    result = sandbox.exec(("VIA=$http_proxy" if by_proxy else "") + _FETCH, env={"SERVER": server})
    assert not result.timed_out, "a blocked request must fail at once"
    return _GREETING in result.output


class NetworkChecks:
    @pytest.fixture
    def server(self, backend_under_test: BackendUnderTest) -> Iterator[str]:
        with ThreadingHTTPServer((backend_under_test.host_address, 0), _Greeter) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            yield f"{backend_under_test.host_address}:{server.server_port}"
            server.shutdown()

    def test_each_switch_takes_hold(self, sandbox: Sandbox, server: str, backend_under_test: BackendUnderTest) -> None:
        allowed, elsewhere, public = policies_of(backend_under_test)
        assert not _reaches(sandbox, server)
        for policy in (allowed, elsewhere, public, allowed, Network("none"), allowed):
            sandbox.switch_network(policy)
            if policy != public:
                assert _reaches(sandbox, server) == (policy == allowed), policy

    def test_ignoring_the_proxy_variables_opens_nothing(self, sandbox: Sandbox, server: str) -> None:
        sandbox.switch_network(_ELSEWHERE)
        assert not _reaches(sandbox, server, by_proxy=False)

    def test_a_listener_on_the_sandboxs_loopback_is_served_by_the_host_under_any_policy(self, sandbox: Sandbox) -> None:
        def shout(connection: socket.socket) -> None:
            with connection, connection.makefile("rb") as lines:
                connection.sendall(lines.readline().upper())

        port = sandbox.listen(lambda connection: threading.Thread(target=shout, args=(connection,)).start())
        for policy in (Network("none"), Network("public"), _ELSEWHERE):
            sandbox.switch_network(policy)
            assert output_of(sandbox, f"exec 3<>/dev/tcp/127.0.0.1/{port}; echo ping >&3; cat <&3") == "PING\n"
