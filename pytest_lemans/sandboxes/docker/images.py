"""Gets a task's image into the engine: pulled or built once, however many workers and runs ask for it."""

import fcntl
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pytest_lemans.bench.digests import sha256
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Image
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.docker import builders
from pytest_lemans.sandboxes.docker.builders import Progress, Reporter, TimedOut
from pytest_lemans.sandboxes.docker.engine import connect, engine_errors, inspect_image

_CPU_ALIASES = {"x86_64": "amd64", "aarch64": "arm64", "i386": "386"}
_REMEMBERED_FAILURES = 100
_LOCK_POLL = 0.1
_THIS_PROCESS = uuid.uuid4().hex


def ensure_image(
    image: Image, *, platform: str | None, timeout: float, progress: Progress, run: str | None = None
) -> str:
    """The image's id.

    A failed build, or a pull that ran out of time, is not tried again within one `run`, or else by this process.
    """
    if found := _find(image, platform):
        return found
    subject = image.reference or f"the image of {shown(image.dockerfile or Path())}"
    with _turn(content_name(image, platform), Reporter(progress, f"waiting for {subject}")) as record:
        if found := _find(image, platform):
            return found
        failures, attempt = _read_failures(record), f"{run or _THIS_PROCESS} {timeout}"
        if attempt in failures:
            raise SandboxError(failures[attempt])
        try:
            _fetch(image, platform, timeout, progress)
        except SandboxError as error:
            # A refused pull costs a moment, and the registry may be back for the next trial.
            if image.dockerfile or isinstance(error, TimedOut):
                _write_failures(record, failures | {attempt: str(error)})
            raise
        if found := _find(image, platform):
            return found
    raise SandboxError(
        f"Docker reported success, but its engine does not hold {subject}. "
        "Check that BUILDX_BUILDER does not name a builder that keeps its images to itself."
    )


def content_name(image: Image, platform: str | None) -> str:
    """Without a platform this is the gem's name, so the images that it built are used as they are."""
    digest = sha256(f"{image.digest}:{platform}".encode()) if platform else image.digest
    return f"lemans-{digest[:32]}"


def _find(image: Image, platform: str | None) -> str | None:
    if image.reference:
        found = inspect_image(image.reference)
        if found and (platform is None or _is_for(found, platform)):
            return str(found["Id"])
        if platform is None:
            return None
    found = inspect_image(content_name(image, platform))
    return str(found["Id"]) if found else None


def _fetch(image: Image, platform: str | None, timeout: float, progress: Progress) -> None:
    if image.dockerfile:
        builders.build(image.dockerfile, content_name(image, platform), platform, timeout, progress)
    elif image.reference:
        builders.pull(image.reference, platform, timeout, progress)
        if platform and (found := inspect_image(image.reference)):
            _keep_for_platform(image, found, platform)


def _keep_for_platform(image: Image, pulled: dict[str, Any], platform: str) -> None:
    """A reference names one platform's image at a time, so a second name keeps two from pulling in turns."""
    # With the containerd store an image is a list of platforms, and is described as the engine's own.
    if "Manifests" not in pulled and "Descriptor" not in pulled and not _is_for(pulled, platform):
        raise SandboxError(
            f"The image {image.reference} is for {pulled.get('Os')}/{pulled.get('Architecture')}, not {platform}. "
            "Change environment.platform, or name another image."
        )
    with engine_errors(f"naming the image {image.reference}"):
        connect().tag(pulled["Id"], content_name(image, platform))


def _is_for(details: dict[str, Any], platform: str) -> bool:
    system, cpu, variant = (*platform.split("/"), "")[:3]
    if (details.get("Os"), details.get("Architecture")) != (system, _CPU_ALIASES.get(cpu, cpu)):
        return False
    return not variant or details.get("Variant", variant) == variant


@contextmanager
def _turn(name: str, waiting: Reporter) -> Iterator[IO[str]]:
    """Hold the image's lock, which the kernel frees if its holder dies. The file records failures."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pytest-lemans", "images")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        record = (folder / name).open("a+", encoding="utf-8", errors="replace")
    except OSError as error:
        raise SandboxError(
            f"Images need a lock file in {folder}: {error.strerror}. Set XDG_CACHE_HOME to a folder that you can write."
        ) from None
    with record:
        while True:
            try:
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                waiting.tick()
                time.sleep(_LOCK_POLL)
        yield record


def _read_failures(record: IO[str]) -> dict[str, str]:
    record.seek(0)
    try:
        return dict(json.load(record))
    except (ValueError, TypeError):
        return {}


def _write_failures(record: IO[str], failures: dict[str, str]) -> None:
    record.truncate(0)
    json.dump(list(failures.items())[-_REMEMBERED_FAILURES:], record)
