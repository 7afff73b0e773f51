"""The checks that every backend passes."""

import io
import random
import re
import secrets
import socket
import tarfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import pytest

from pytest_lemans.bench.task import FROM_IMAGE, EnvironmentSettings, Image, Network, Resources
from pytest_lemans.errors import SandboxError, TransferError, UnsupportedError
from pytest_lemans.sandboxes.archive import read_member
from pytest_lemans.sandboxes.leftovers import sandbox_labels
from pytest_lemans.sandboxes.protocol import HARNESS_DIRECTORIES, OUTPUT_LIMIT, Backend, Leftover, Sandbox, SandboxSpec

# What a backend's author gives the conformance suite.


@dataclass(frozen=True)
class BackendUnderTest:
    """What the fixture `backend_under_test` gives `BackendConformance`."""

    backend: Backend
    """One without users passes by raising `UnsupportedError` from `check` for a spec that has some."""
    kill: Callable[[Sandbox], None]
    """Destroys a running sandbox behind the backend's back, as an outage would."""
    image: Image | None = None
    """One with bash and the GNU core utilities, whose default directory is an empty /app."""
    host_address: str = "127.0.0.1"
    """An address of this machine that a sandbox reaches when its allowlist names it."""


# Helpers for tests that drive a sandbox directly.


def output_of(sandbox: Sandbox, command: str, **options: Any) -> str:
    result = sandbox.exec(command, **options)
    assert result.exit_code == 0, result.output
    return result.output


def exists(sandbox: Sandbox, path: str) -> bool:
    return sandbox.exec(f"test -e {path}").exit_code == 0


def sleepers(sandbox: Sandbox) -> list[str]:
    """The argument of every living `sleep 9..` and `sleep 1000`. A backend may have other sleepers of its own."""
    listing = sandbox.exec(r"for file in /proc/[0-9]*/cmdline; do tr '\0' ' ' <$file; echo; done 2>/dev/null")
    return sorted(re.findall(r"^sleep (9\d\d|1000) $", listing.output, re.MULTILINE))


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def tar_of(*members: tuple[str, bytes, Mapping[str, Any]]) -> io.BytesIO:
    """Each member is (name, content, TarInfo attributes)."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content, attributes in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            for attribute, value in attributes.items():
                setattr(info, attribute, value)
            tar.addfile(info, io.BytesIO(content))
    archive.seek(0)
    return archive


def downloaded(
    sandbox: Sandbox, directory: str, limit: int = 10_000_000
) -> dict[str, tuple[tarfile.TarInfo, bytes | None]]:
    """Each member's name, with its TarInfo and its content."""
    archive = io.BytesIO()
    sandbox.download(directory, archive, limit=limit)
    archive.seek(0)
    with tarfile.open(fileobj=archive) as tar:
        return {info.name: (info, read_member(tar, info) if info.isfile() else None) for info in tar}


# How a sandbox runs commands.


class CommandChecks:
    def test_a_failed_command_is_a_result_with_both_streams_in_order(self, sandbox: Sandbox) -> None:
        result = sandbox.exec("echo 1; echo 2 >&2; echo 3 >/dev/stdout; echo 4 >/dev/stderr; exit 3")
        assert (result.exit_code, result.output, result.timed_out) == (3, "1\n2\n3\n4\n", False)

    def test_exit_codes_tell_signals_and_timeouts_apart(self, sandbox: Sandbox) -> None:
        assert sandbox.exec("kill -9 $$").exit_code == 137
        assert sandbox.exec("kill -INT $$; sleep 5").exit_code == 130
        assert output_of(sandbox, "yes | head -1; echo ${PIPESTATUS[0]}") == "y\n141\n"
        result = sandbox.exec("exit 124")
        assert (result.exit_code, result.timed_out) == (124, False)

    def test_variables_and_directory_last_for_one_command(self, sandbox: Sandbox) -> None:
        default_directory = output_of(sandbox, "pwd")
        value = "a 'b'\n$c €"
        assert output_of(sandbox, 'echo "$VALUE"; pwd', env={"VALUE": value}, cwd="/tmp") == f"{value}\n/tmp\n"
        assert output_of(sandbox, 'echo "${VALUE-unset}"; pwd') == f"unset\n{default_directory}"

    def test_a_missing_directory_fails_the_command(self, sandbox: Sandbox) -> None:
        result = sandbox.exec("touch /tmp/ran", cwd="/no/such")
        assert result.exit_code != 0
        assert "/no/such" in result.output
        assert not exists(sandbox, "/tmp/ran")

    def test_a_command_may_have_any_length(self, sandbox: Sandbox) -> None:
        assert output_of(sandbox, f"wc -c <<'END'\n{'€' * 500_000}\nEND").strip() == "1500001"
        assert output_of(sandbox, "") == ""

    def test_odd_characters_in_a_command_do_not_break_the_sandbox(self, sandbox: Sandbox) -> None:
        assert sandbox.exec("touch cut\0short").exit_code != 0
        assert output_of(sandbox, "ls; echo '\x01\x7f' # \ud800") == "\x01\x7f\n"

    def test_a_timeout_kills_all_that_the_command_started_and_nothing_else(self, sandbox: Sandbox) -> None:
        output_of(sandbox, "sleep 1000 &")
        command = "sleep 901 & setsid sleep 902 & (setsid env -i sleep 903 &); trap '' TERM; echo started; sleep 904"
        result = sandbox.exec(command, timeout=2)
        assert (result.exit_code, result.timed_out, result.output) == (124, True, "started\n")
        assert result.duration >= 2
        assert sleepers(sandbox) == ["1000"]

    def test_a_timeout_catches_a_process_that_keeps_forking_and_exiting(self, sandbox: Sandbox) -> None:
        output_of(sandbox, "(while :; do echo >>bystander; sleep 0.05; done) &")
        output_of(sandbox, """echo 'echo >>hops; setsid bash hop.sh &' >hop.sh""")
        assert sandbox.exec("bash hop.sh; sleep 999", timeout=1).timed_out
        output_of(sandbox, "rm hops bystander; sleep 0.3")
        wait_until(lambda: exists(sandbox, "bystander"))
        assert not exists(sandbox, "hops")

    def test_a_timeout_ends_a_command_that_stopped_itself_or_closed_its_output(self, sandbox: Sandbox) -> None:
        assert sandbox.exec("kill -STOP $$", timeout=0.2).timed_out
        assert sandbox.exec("exec sleep 999 >&- 2>&-", timeout=0.2).timed_out
        assert sleepers(sandbox) == []

    def test_a_background_process_outlives_its_command_and_may_write_on(self, sandbox: Sandbox) -> None:
        server = "until [ -e go ]; do sleep 0.02; done; head -c 5000000 /dev/zero && touch wrote; sleep 999"
        assert output_of(sandbox, f"({server}) & echo returned") == "returned\n"
        assert output_of(sandbox, "touch go") == ""
        wait_until(lambda: exists(sandbox, "wrote"))

    def test_an_endless_background_writer_holds_up_no_command(self, sandbox: Sandbox) -> None:
        assert not sandbox.exec("yes & sleep 0.1").timed_out
        assert output_of(sandbox, "echo next") == "next\n"

    def test_bad_bytes_are_replaced_and_a_split_character_is_whole(self, sandbox: Sandbox) -> None:
        assert output_of(sandbox, r"printf '\377\000\033[31m'") == "\ufffd\0\x1b[31m"
        assert output_of(sandbox, r"printf '\342\202'; sleep 0.1; printf '\254'") == "€"

    def test_long_output_keeps_both_ends(self, sandbox: Sandbox) -> None:
        whole = "".join(f"{number}\n" for number in range(1, 200_001))
        half = OUTPUT_LIMIT // 2
        marker = f"\n[... {len(whole) - OUTPUT_LIMIT} bytes omitted ...]\n"
        assert output_of(sandbox, "seq 200000") == whole[:half] + marker + whole[-half:]

    def test_endless_output_times_out_in_bounded_memory(self, sandbox: Sandbox) -> None:
        tracemalloc.start()
        try:
            result = sandbox.exec("yes", timeout=1)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert result.timed_out
        assert "bytes omitted" in result.output
        assert peak < 20 * OUTPUT_LIMIT

    def test_nothing_waits_for_input(self, sandbox: Sandbox) -> None:
        assert output_of(sandbox, "cat\nread line\necho after") == "after\n"
        assert "unclosed" in output_of(sandbox, "cat <<END\nunclosed")
        assert sandbox.exec("echo 'unclosed").exit_code == 2

    def test_calls_may_overlap(self, sandbox: Sandbox) -> None:
        meet = "touch {0}; until [ $(ls | wc -l) = 8 ]; do sleep 0.02; done; echo {0}"
        with ThreadPoolExecutor(8) as pool:
            outputs = list(pool.map(lambda number: output_of(sandbox, meet.format(number)), range(8)))
        assert outputs == [f"{number}\n" for number in range(8)]


# Commands as a task's users, in the image's workdir. A backend may refuse either, but not ignore it.


class UserChecks:
    def test_the_images_user_and_workdir_are_used_or_refused(
        self, backend_under_test: BackendUnderTest, sandbox_labels: dict[str, str]
    ) -> None:
        with _unless_refused(backend_under_test, sandbox_labels, FROM_IMAGE) as sandbox:
            if sandbox:
                command = "pwd; echo $VALUE >/dev/stderr; touch made"
                assert output_of(sandbox, command, env={"VALUE": "1"}, user=FROM_IMAGE) == "/app\n1\n"

    def test_a_named_user_is_used_or_refused(
        self, backend_under_test: BackendUnderTest, sandbox_labels: dict[str, str]
    ) -> None:
        with _unless_refused(backend_under_test, sandbox_labels, "4321", "no-such-user") as sandbox:
            if sandbox is None:
                return
            with pytest.raises(SandboxError, match="no-such-user"):
                sandbox.exec("true", user="no-such-user")
            try:
                said = output_of(sandbox, "id -u >/dev/stdout", user="4321")
            except SandboxError as error:
                # Only a running sandbox may show that it lacks the right to switch.
                assert "4321" in str(error)  # noqa: PT017
                assert output_of(sandbox, "id -u") != "0\n"
            else:
                assert said == "4321\n"


@contextmanager
def _unless_refused(subject: BackendUnderTest, labels: dict[str, str], *users: str) -> Iterator[Sandbox | None]:
    environment = EnvironmentSettings(
        "under-test", subject.image, FROM_IMAGE, Resources(0.5, None, None), network=Network("none")
    )
    spec = SandboxSpec(environment, labels, users=users)
    try:
        subject.backend.check(spec)
    except UnsupportedError:
        yield None
        return
    sandbox = subject.backend.start(spec)
    try:
        yield sandbox
    finally:
        sandbox.stop()


# How files enter and leave a sandbox.


class TransferChecks:
    def test_the_harness_directories_are_writable(self, sandbox: Sandbox) -> None:
        for directory in HARNESS_DIRECTORIES:
            sandbox.upload(tar_of(("a", b"1", {})), directory)
            assert output_of(sandbox, f"cd {directory} && echo 2 >>a && cat a") == "12\n"

    def test_a_round_trip_keeps_content_modes_links_and_empty_folders(self, sandbox: Sandbox) -> None:
        binary = random.Random(0).randbytes(1_000_000)
        odd_name = "-a 'b'\n€\\t" + "x" * 120
        directory = "/app/new 'folder'/$deep"
        members: tuple[tuple[str, bytes, dict[str, object]], ...] = (
            ("bin/run", b"#!/bin/sh\necho ran\n", {"mode": 0o775, "uid": 4321}),
            (".data", binary, {"mode": 0o600}),
            (odd_name, b"odd", {}),
            ("empty", b"", {"type": tarfile.DIRTYPE, "mode": 0o750}),
            ("link", b"", {"type": tarfile.SYMTYPE, "linkname": "/etc"}),
        )
        sandbox.upload(tar_of(*members), directory)
        assert output_of(sandbox, "bin/run", cwd=directory) == "ran\n"

        found = downloaded(sandbox, directory)
        assert set(found) == {"bin", *(name for name, _, _ in members)}
        assert (found[".data"][1], found[odd_name][1]) == (binary, b"odd")
        assert [found[name][0].mode for name in ("bin/run", ".data", "empty")] == [0o775, 0o600, 0o750]
        assert found["empty"][0].isdir()
        assert found["link"][0].linkname == "/etc"

    def test_an_empty_folder_makes_an_empty_archive_and_back(self, sandbox: Sandbox) -> None:
        sandbox.upload(tar_of(), "/app/empty")
        assert downloaded(sandbox, "/app/empty") == {}

    def test_a_refused_transfer_leaves_the_sandbox_working(self, sandbox: Sandbox) -> None:
        output_of(sandbox, "mkdir -p real/inner big; touch file; ln -s real link; truncate -s 10G big/sparse")
        for directory in ("/app/missing", "/app/file", "/app/link", "/app/link/", "/app/link/inner"):
            with pytest.raises(TransferError, match=directory.rstrip("/")):
                downloaded(sandbox, directory)
        archive = io.BytesIO()
        with pytest.raises(TransferError, match="limit"):
            sandbox.download("/app/big", archive, limit=100_000)
        assert archive.tell() <= 100_000
        with pytest.raises(TransferError, match="/app/file"):
            sandbox.upload(tar_of(("a", b"", {})), "/app/file")
        with pytest.raises(TransferError):
            sandbox.upload(io.BytesIO(b"not a tar file" * 100), "/app")
        assert set(downloaded(sandbox, "/app/real")) == {"inner"}


# How a sandbox keeps its network policy. The only server that these checks call is their own.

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


# How a sandbox ends.


class LifetimeChecks:
    def test_stop_ends_a_call_in_progress_and_every_later_one(self, sandbox: Sandbox) -> None:
        _assert_fails_after(sandbox, sandbox.stop)
        sandbox.stop()

    def test_a_dead_sandbox_raises_and_gives_no_result(
        self, sandbox: Sandbox, backend_under_test: BackendUnderTest
    ) -> None:
        _assert_fails_after(sandbox, lambda: backend_under_test.kill(sandbox))

    def test_a_sandbox_can_be_found_by_its_labels_until_it_is_stopped(
        self, sandbox: Sandbox, sandbox_labels: dict[str, str], backend_under_test: BackendUnderTest
    ) -> None:
        def found() -> list[Leftover]:
            leftovers = backend_under_test.backend.leftovers()
            return [leftover for leftover in leftovers if sandbox_labels.items() <= leftover.labels.items()]

        running = found()
        assert running
        sandbox.stop()
        assert found() == []
        for leftover in running:
            leftover.remove()


def _assert_fails_after(sandbox: Sandbox, end: Callable[[], None]) -> None:
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(sandbox.exec, "touch began; sleep 999", timeout=999)
        wait_until(lambda: exists(sandbox, "began"))
        end()
        with pytest.raises(SandboxError):
            call.result(60)
    later_calls: list[Callable[[], object]] = [
        lambda: sandbox.exec("true"),
        lambda: sandbox.upload(tar_of(), "/app"),
        lambda: downloaded(sandbox, "/app"),
        lambda: sandbox.switch_network(Network("none")),
    ]
    for later_call in later_calls:
        with pytest.raises(SandboxError) as raised:
            later_call()
        assert not isinstance(raised.value, TransferError)


# Subclass `BackendConformance` in a test file, and give it a `backend_under_test` fixture.

__all__ = ["BackendConformance", "BackendUnderTest"]


class BackendConformance(CommandChecks, UserChecks, TransferChecks, NetworkChecks, LifetimeChecks):
    @pytest.fixture
    def sandbox_labels(self) -> dict[str, str]:
        return sandbox_labels(task="conformance", trial="conformance", run=secrets.token_hex(8))

    @pytest.fixture
    def sandbox(self, backend_under_test: BackendUnderTest, sandbox_labels: dict[str, str]) -> Iterator[Sandbox]:
        environment = EnvironmentSettings("under-test", backend_under_test.image, network=Network("none"))
        spec = SandboxSpec(environment, sandbox_labels, policies_of(backend_under_test))
        backend_under_test.backend.check(spec)
        sandbox = backend_under_test.backend.start(spec)
        yield sandbox
        sandbox.stop()
