"""Helpers for tests that drive a sandbox directly."""

import io
import tarfile
import time

from pytest_lemans.bench.task import EnvironmentSettings, Network
from pytest_lemans.sandboxes.protocol import SandboxSpec


def local_spec(workdir="/app", **fields):
    return SandboxSpec(EnvironmentSettings("local", workdir=workdir, network=Network("none")), **fields)


def output_of(sandbox, command, **options):
    result = sandbox.exec(command, **options)
    assert result.exit_code == 0, result.output
    return result.output


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def tar_of(*members):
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


def downloaded(sandbox, directory, limit=10_000_000):
    """Each member's name, with its TarInfo and its content."""
    archive = io.BytesIO()
    sandbox.download(directory, archive, limit=limit)
    archive.seek(0)
    with tarfile.open(fileobj=archive) as tar:
        return {info.name: (info, tar.extractfile(info).read() if info.isfile() else None) for info in tar}
