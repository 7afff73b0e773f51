"""A full disk fails the sandbox. The container's own small /dev/shm stands in for the engine's disk."""

import io

import pytest

from pytest_lemans.bench.task import EnvironmentSettings, Image, Network, Resources
from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.protocol import SandboxSpec
from tests.support.docker import test_image


def test_a_full_disk_is_noticed_at_a_complaint_and_when_files_cross():
    name = test_image("nonroot")
    unlimited = Resources(None, None, None)
    environment = EnvironmentSettings("docker", Image(name, name), "/dev/shm", unlimited, network=Network("none"))
    sandbox = DockerBackend().start(SandboxSpec(environment))
    try:
        with pytest.raises(SandboxError, match="disk was full"):
            sandbox.exec("head -c 100M /dev/zero > /dev/shm/big; rm /dev/shm/big")
        with pytest.raises(TransferError) as missing:
            sandbox.download("/nowhere", io.BytesIO(), limit=2**20)
        assert "lemans-room" not in str(missing.value)

        assert sandbox.exec("head -c 100M /dev/zero > /dev/shm/big 2>/dev/null").exit_code == 1
        with pytest.raises(SandboxError, match="disk was full"):
            sandbox.download("/tmp", io.BytesIO(), limit=2**20)
    finally:
        sandbox.stop()
