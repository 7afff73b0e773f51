"""Daytona starts sandboxes from snapshots: an image and a size, built once for the whole account."""

import hashlib
import math
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from pytest_lemans.bench.task import Image, Resources
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.daytona.retries import CallError, polls
from pytest_lemans.sandboxes.daytona.service import Progress, Service, Snapshot
from pytest_lemans.sandboxes.daytona.service.account import CAPACITY_TIMEOUT, SLOWEST_CAPACITY_POLL
from pytest_lemans.sandboxes.dockerfile import executables_digest, parse_dockerfile
from pytest_lemans.text import tail

_FAILED = ("error", "build_failed")
_REMOTE_SOURCE = re.compile(r"[a-z][a-z0-9+.-]*://|git@", re.IGNORECASE)
_FREE = (*_FAILED, "inactive")
_QUOTA = re.compile("snapshot quota", re.IGNORECASE)
_OF_A_TASK = re.compile("lemans-[0-9a-f]{32}")
_JUST_USED = timedelta(minutes=1)
"""The worker that built a snapshot is about to start a sandbox from it."""
# Daytona starts the last ENTRYPOINT that it finds in the text, whatever its stage, and with no command.
_IDLE = 'ENTRYPOINT ["tail", "-f", "/dev/null"]\n'


def snapshot_name(image: Image, resources: Resources) -> str:
    content = f"{image.digest}:{resources.cpus}:{resources.memory}:{resources.storage}{executables_digest(image)}"
    if "ENTRYPOINT" in dockerfile_text(image):
        # The gem's snapshot of that Dockerfile would start it.
        content += _IDLE
    return f"lemans-{hashlib.sha256(content.encode()).hexdigest()[:32]}"


def ensure_snapshot(
    service: Service, image: Image, resources: Resources, *, timeout: float, progress: Progress = lambda line: None
) -> Snapshot:
    """An active snapshot of `image`, which is built if need be."""
    name = snapshot_name(image, resources)

    def request() -> None:
        service.request_snapshot(name, f"{dockerfile_text(image)}\n{_IDLE}", resources, image.dockerfile)

    return _ensure(service, name, request, f"{name} of {image.dockerfile or image.reference}", timeout, progress)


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
    """Raises `ConfigError` if Daytona would not get every file."""
    if image.dockerfile is None:
        # Given as an image name, a reference with a digest is mangled.
        return f"FROM {image.reference}\n"
    try:
        text = image.dockerfile.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read {image.dockerfile} as UTF-8 text: {error}") from error
    if local := [source for source in parse_dockerfile(text).added if not _REMOTE_SOURCE.match(source)]:
        raise ConfigError(
            f"{image.dockerfile}: Daytona is not sent the files that ADD names, such as {local[0]}. "
            "Use COPY, and unpack an archive with RUN tar."
        )
    return text


def _ensure(
    service: Service, name: str, request: Callable[[], None], title: str, timeout: float, progress: Progress
) -> Snapshot:
    # Names are unique in an account, so Daytona itself decides which worker builds.
    stale = None
    awaited = activated = False
    next_report = 0.0
    began = time.monotonic()
    for waited in polls(math.inf):
        snapshot = service.snapshot(name)
        state = snapshot.state if snapshot else "missing"
        if snapshot and state == "active":
            return snapshot
        if time.monotonic() - began > timeout:
            break
        if waited >= next_report:
            progress(f"Preparing Daytona snapshot {title} ({state}, {waited:.0f} s so far)")
            next_report = waited + 60
        if snapshot is None:
            _within_quota(service, request, progress)
            # Waiting for room is no part of the build.
            began = began if awaited else time.monotonic()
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
            _within_quota(service, partial(_change, service, snapshot, service.activate_snapshot), progress)
            began = time.monotonic()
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


def _within_quota(service: Service, add: Callable[[], object], progress: Progress) -> None:
    """An account holds only so many active snapshots. Those of tasks can be built again, so the oldest give way."""
    next_report = 0.0
    for waited in polls(CAPACITY_TIMEOUT, SLOWEST_CAPACITY_POLL):
        try:
            add()
            return
        except CallError as error:
            if not _QUOTA.search(error.reason):
                raise
            refusal = error
        ours = [each for each in service.snapshots() if _OF_A_TASK.fullmatch(each.name) and each.state not in _FREE]
        if not ours:
            raise ConfigError(f"{refusal}. Delete snapshots in Daytona's dashboard, or have Daytona raise the quota.")
        in_use = {machine.snapshot for machine in service.find({})}
        idle = [each for each in ours if each.state == "active" and not {each.name, each.id} & in_use]
        oldest = min(idle, key=_last_use, default=None)
        if oldest and datetime.now(UTC) - _last_use(oldest) > _JUST_USED:
            progress(f"Deleting the unused Daytona snapshot {oldest.name}, since the account has no room for another")
            _change(service, oldest, service.delete_snapshot)
        elif waited >= next_report:
            progress(f"Waiting for room for a Daytona snapshot ({waited:.0f} s so far): all are in use")
            next_report = waited + 60
    raise SandboxError(f"{refusal}, and all stayed in use for {CAPACITY_TIMEOUT:g} s. Run fewer trials at once.")


def _last_use(snapshot: Snapshot) -> datetime:
    return snapshot.last_used_at or snapshot.created_at
