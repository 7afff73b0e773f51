"""Subclass `BackendConformance` in a test file, and give it a `backend_under_test` fixture."""

import secrets
from collections.abc import Iterator

import pytest

from pytest_lemans.bench.task import EnvironmentSettings, Network
from pytest_lemans.sandboxes.labels import sandbox_labels
from pytest_lemans.sandboxes.protocol import Sandbox, SandboxSpec
from pytest_lemans.testing.commands import CommandChecks
from pytest_lemans.testing.lifetime import LifetimeChecks
from pytest_lemans.testing.network import NetworkChecks, policies_of
from pytest_lemans.testing.subject import BackendUnderTest
from pytest_lemans.testing.transfers import TransferChecks
from pytest_lemans.testing.users import UserChecks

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
