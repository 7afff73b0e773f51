"""How a sandbox ends."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.sandboxes.protocol import Leftover, Sandbox
from pytest_lemans.testing.helpers import downloaded, exists, tar_of, wait_until
from pytest_lemans.testing.subject import BackendUnderTest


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
