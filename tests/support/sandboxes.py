"""Helpers for tests that drive a sandbox directly."""

from pytest_lemans.bench.task import EnvironmentSettings, Network
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.testing.conformance import downloaded, output_of, tar_of, wait_until

__all__ = ["downloaded", "local_spec", "output_of", "tar_of", "wait_until"]


def local_spec(workdir="/app", **fields):
    return SandboxSpec(EnvironmentSettings("local", workdir=workdir, network=Network("none")), **fields)
