"""Helpers for tests that drive a sandbox directly."""

import io
import re
import tarfile
import time
from collections.abc import Callable, Mapping
from typing import Any

from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.sandboxes.transfer import read_member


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
