"""Daytona starts sandboxes from snapshots: an image and a size, built once for the whole account."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from pytest_lemans.bench.task import Image, Resources
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.daytona.retries import CallError, polls
from pytest_lemans.sandboxes.daytona.service import Progress, Service, Snapshot
from pytest_lemans.sandboxes.dockerfile import instructions, words_of
from pytest_lemans.text import tail

_FAILED = ("error", "build_failed")
_REMOTE_SOURCE = re.compile(r"[a-z][a-z0-9+.-]*://|git@", re.IGNORECASE)


def snapshot_name(image: Image, resources: Resources) -> str:
    content = f"{image.digest}:{resources.cpus}:{resources.memory}:{resources.storage}"
    return f"lemans-{hashlib.sha256(content.encode()).hexdigest()[:32]}"


def ensure_snapshot(
    service: Service, image: Image, resources: Resources, *, timeout: float, progress: Progress = lambda line: None
) -> str:
    """The name of an active snapshot of `image`, which is built if need be."""
    name = snapshot_name(image, resources)

    def request() -> None:
        service.request_snapshot(name, dockerfile_text(image), resources, image.dockerfile)

    _ensure(service, name, request, f"{name} of {image.dockerfile or image.reference}", timeout, progress)
    return name


def build_snapshot(
    service: Service,
    name: str,
    dockerfile: str,
    resources: Resources,
    *,
    timeout: float,
    progress: Progress = lambda line: None,
) -> str:
    """Like `ensure_snapshot`, from the text of a Dockerfile that copies no local file."""
    _ensure(service, name, lambda: service.request_snapshot(name, dockerfile, resources), name, timeout, progress)
    return name


def dockerfile_text(image: Image) -> str:
    """What Daytona is asked to build. Raises `ConfigError` if it would not get every file."""
    if image.dockerfile is None:
        # Given as an image name, a reference with a digest is mangled.
        return f"FROM {image.reference}\n"
    try:
        text = image.dockerfile.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read {image.dockerfile} as UTF-8 text: {error}") from error
    _refuse_local_add(image.dockerfile, text)
    return text


def _ensure(
    service: Service, name: str, request: Callable[[], None], title: str, timeout: float, progress: Progress
) -> None:
    # Names are unique in an account, so Daytona itself decides which worker builds.
    stale = None
    awaited = activated = False
    next_report = 0.0
    for waited in polls(timeout):
        snapshot = service.snapshot(name)
        state = snapshot.state if snapshot else "missing"
        if state == "active":
            return
        if waited >= next_report:
            progress(f"Preparing Daytona snapshot {title} ({state}, {waited:.0f} s so far)")
            next_report = waited + 60
        if snapshot is None:
            request()
            awaited = True
        elif snapshot.id == stale or state == "removing":
            continue
        elif state in _FAILED:
            if awaited:
                raise SandboxError(_failure(service, snapshot, title))
            stale = snapshot.id
            _change(service, snapshot, service.delete_snapshot)
        elif state != "inactive":
            awaited = True
        elif not activated:
            activated = True
            _change(service, snapshot, service.activate_snapshot)
    raise SandboxError(
        f"Daytona snapshot {title} was not ready within {timeout:g} s (it is {state}). "
        "A build goes on at Daytona: run again later, or raise environment.build_timeout."
    )


def _change(service: Service, snapshot: Snapshot, change: Callable[[Snapshot], object]) -> None:
    """Daytona refuses a change that another worker has just made."""
    try:
        change(snapshot)
    except CallError:
        now = service.snapshot(snapshot.name)
        if now and (now.id, now.state) == (snapshot.id, snapshot.state):
            raise


def _failure(service: Service, snapshot: Snapshot, title: str) -> str:
    message = f"Daytona could not build snapshot {title}: {tail(snapshot.error_reason or snapshot.state)}"
    log = service.build_log(snapshot).strip()
    return f"{message}\nThe end of the build's log:\n{tail(log)}" if log else message


def _refuse_local_add(dockerfile: Path, text: str) -> None:
    for _, verb, arguments in instructions(text):
        for source in words_of(re.sub(r"^(?:--\S+\s+)*", "", arguments))[:-1] if verb == "ADD" else ():
            if not _REMOTE_SOURCE.match(source) and not source.startswith("<<"):
                raise ConfigError(
                    f"{dockerfile}: Daytona is not sent the files that ADD names, such as {source}. "
                    "Use COPY, and unpack an archive with RUN tar."
                )
