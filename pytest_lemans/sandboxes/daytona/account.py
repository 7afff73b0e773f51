"""Daytona's API for an account: starting and finding sandboxes, and its snapshots and volumes."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
import re
import secrets
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pytest_lemans.bench.task import Image, Network, Resources
from pytest_lemans.errors import ConfigError, LemansError, SandboxError
from pytest_lemans.results.redaction import read_env_file
from pytest_lemans.sandboxes.daytona.backend import TIER_ADVICE, TIER_REFUSAL, network_settings
from pytest_lemans.sandboxes.daytona.machine import (
    CALL_TIMEOUT,
    FAILED,
    GONE,
    REPLY_GRACE,
    STATE_TIMEOUT,
    CallError,
    Clients,
    Machine,
    if_present,
    is_passing_or_busy,
    polls,
    retrying,
    state_of,
)
from pytest_lemans.sandboxes.dockerfile import executables_digest, parse_dockerfile
from pytest_lemans.text import tail

CAPACITY_TIMEOUT = 3600.0
_SLOWEST_CAPACITY_POLL = 15.0
_START_ATTEMPTS = 3
_LOG_LIMIT = 16_000

_ACCOUNT_FULL = re.compile(r"total .*limit exceeded|quota|concurren\w+ limit|no available runner", re.IGNORECASE)
# A snapshot must have a size. This one is within every tier's limits.
_UNSTATED_CPUS, _UNSTATED_MEMORY, _UNSTATED_STORAGE = 2, 4096, 10240
_TOO_LARGE = re.compile(r"per.sandbox", re.IGNORECASE)

T = TypeVar("T")
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Snapshot:
    id: str
    name: str
    state: str
    cpus: float
    memory: float
    """In GiB, like `disk`."""
    disk: float
    created_at: datetime
    last_used_at: datetime | None
    error_reason: str | None


class Service:
    """One Daytona account. Threads may share it. Credentials that Daytona rejects raise `ConfigError`."""

    def __init__(self, sdk: Any) -> None:
        import daytona_api_client as api

        client = sdk._api_client
        self._clients = Clients(client, sdk._http_client, api.SandboxApi(client))
        self.url: str = sdk._api_url
        self._region = sdk._target
        self._sandboxes = self._clients.sandboxes
        self._snapshots: Any = api.SnapshotsApi(client)
        self._volumes: Any = api.VolumesApi(client)

    @classmethod
    def connect(cls) -> Service:
        """Reads the credentials and sends nothing."""
        import daytona
        import daytona._utils.env

        # The SDK reads `.env` whether or not it has a key, and only as UTF-8.
        vars(daytona._utils.env)["dotenv_values"] = read_env_file
        if os.environ.get("DEBUG_DAYTONA") == "1":
            _log_requests()
        key = os.environ.get("DAYTONA_API_KEY", "").strip() or os.environ.get("DAYTONA_TOKEN", "").strip()
        try:
            # The SDK warns about its own use of a deprecated setting.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return cls(daytona.Daytona(daytona.DaytonaConfig(api_key=key or None)))
        except daytona.DaytonaError as error:
            raise ConfigError(
                "Daytona needs credentials. Set DAYTONA_API_KEY (or DAYTONA_TOKEN), "
                "or both DAYTONA_JWT_TOKEN and DAYTONA_ORGANIZATION_ID."
            ) from error

    def create(
        self,
        snapshot: str,
        *,
        labels: Mapping[str, str],
        env: Mapping[str, str] | None = None,
        network: Network | None = None,
        ttl: float,
        auto_delete: int = 60,
        volumes: Mapping[str, str] | None = None,
        progress: Progress = lambda line: None,
    ) -> Machine:
        """Start a sandbox, waiting while the account is full. A failure leaves none behind.

        `ttl` is in seconds, `auto_delete` in minutes after it stops, and `volumes` maps volume ids to mount paths.
        """
        from daytona_api_client import CreateSandbox, SandboxVolume

        request = partial(
            CreateSandbox,
            snapshot=snapshot,
            target=self._region,
            labels=dict(labels),
            env=dict(env or {}),
            auto_stop_interval=0,
            auto_delete_interval=auto_delete,
            ttl_minutes=math.ceil(ttl / 60),
            volumes=[SandboxVolume(volume_id=volume, mount_path=path) for volume, path in (volumes or {}).items()],
            **(network_settings(network) if network and network.mode != "public" else {}),
        )
        for _ in range(_START_ATTEMPTS):
            name = f"lemans-{secrets.token_hex(8)}"
            try:
                machine = self._create_when_there_is_room(request(name=name), progress)
                if machine.reaches("started"):
                    return machine
            except BaseException:
                with suppress(LemansError):
                    if half_made := self._machine(name):
                        half_made.delete()
                raise
            failure = machine.condition()
            machine.delete()
            progress(f"A Daytona sandbox did not start ({failure}) and was deleted")
        raise SandboxError(f"Daytona could not start a sandbox from {snapshot} in {_START_ATTEMPTS} tries: {failure}")

    def find(self, labels: Mapping[str, str]) -> list[Machine]:
        """The sandboxes, running or not, that have all these labels."""
        machines: list[Machine] = []
        cursor = None
        while True:
            wanted = json.dumps(dict(labels)) if labels else None
            page = self._call("list sandboxes", self._sandboxes.list_sandboxes, labels=wanted, cursor=cursor)
            machines += [Machine(self._clients, item) for item in page.items]
            if not (cursor := page.next_cursor):
                return [machine for machine in machines if machine.state not in GONE]

    def snapshots(self) -> list[Snapshot]:
        found: list[Snapshot] = []
        number = 1
        while True:
            page = self._call("list snapshots", self._snapshots.get_all_snapshots, page=number, limit=100)
            found += map(_snapshot, page.items)
            if number >= page.total_pages:
                return found
            number += 1

    def snapshot(self, name: str) -> Snapshot | None:
        found = self._call(f"read snapshot {name}", self._snapshots.get_snapshot, name, via=if_present)
        return _snapshot(found) if found else None

    def request_snapshot(self, name: str, dockerfile: str, resources: Resources, context: Path | None = None) -> None:
        """Begin a build, unless one has that name. `context` is a Dockerfile whose COPY sources are uploaded."""
        from daytona_api_client import CreateBuildInfo, CreateSnapshot

        cpus, memory, disk = size_for(resources)
        request = CreateSnapshot(
            name=name,
            build_info=CreateBuildInfo(
                dockerfile_content=dockerfile, context_hashes=self._upload_context(context) if context else []
            ),
            cpu=cpus,
            memory=memory,
            disk=disk,
            region_id=self._region,
        )
        try:
            self._call(f"build snapshot {name}", self._snapshots.create_snapshot, request)
        except CallError as error:
            if _TOO_LARGE.search(error.reason):
                raise ConfigError(f"{error}. Ask for fewer resources, or have Daytona raise the limit.") from error
            if error.status != 409:
                raise

    def activate_snapshot(self, snapshot: Snapshot) -> None:
        self._call(f"activate snapshot {snapshot.name}", self._snapshots.activate_snapshot, snapshot.id)

    def delete_snapshot(self, name: str | Snapshot) -> bool:
        """False if there was none. Given a `Snapshot`, it spares a later one of the same name."""
        snapshot = self.snapshot(name) if isinstance(name, str) else name
        if snapshot:
            action = f"delete snapshot {snapshot.name}"
            self._call(action, self._snapshots.remove_snapshot, snapshot.id, via=if_present)
        return snapshot is not None

    def build_log(self, snapshot: Snapshot) -> str:
        """The end of the log, or nothing if it cannot be had."""
        end = b""
        with suppress(Exception):
            url = self._snapshots.get_snapshot_build_logs_url(snapshot.id, _request_timeout=REPLY_GRACE).url
            headers = self._clients.api.default_headers
            with self._clients.http.stream("GET", url, headers=headers, timeout=REPLY_GRACE) as reply:
                for chunk in reply.raise_for_status().iter_bytes():
                    end = (end + chunk)[-_LOG_LIMIT:]
        return end.decode(errors="replace")

    def volume(self, name: str, create: bool = False) -> str | None:
        """The id of the volume, once it is ready."""
        from daytona_api_client import CreateVolume

        for _ in polls(STATE_TIMEOUT):
            volume = self._call(f"read volume {name}", self._volumes.get_volume_by_name, name, via=if_present)
            state = state_of(volume) if volume else "deleted"
            if state == "ready":
                return str(volume.id)
            if state == "error":
                raise SandboxError(f"Daytona's volume {name} has failed: {volume.error_reason}")
            if "delet" in state and not create:
                return None
            if state == "deleted":
                try:
                    self._call(f"create volume {name}", self._volumes.create_volume, CreateVolume(name=name))
                except CallError as error:
                    if error.status != 409 and "already exists" not in error.reason:
                        raise
        raise SandboxError(f"Daytona's volume {name} is not ready after {STATE_TIMEOUT:g} s. Try again later.")

    def delete_volume(self, name: str) -> bool:
        """False if there was none."""
        volume = self._call(f"read volume {name}", self._volumes.get_volume_by_name, name, via=if_present)
        if not volume or "delet" in state_of(volume):
            return False
        patiently = partial(if_present, when=is_passing_or_busy)
        self._call(f"delete volume {name}", self._volumes.delete_volume, volume.id, via=patiently)
        return True

    def _call(self, action: str, method: Any, *args: Any, via: Any = retrying, **options: Any) -> Any:
        return _authorized(lambda: via(action, lambda: method(*args, **options, _request_timeout=CALL_TIMEOUT)))

    def _machine(self, name: str) -> Machine | None:
        found = self._call(f"read sandbox {name}", self._sandboxes.get_sandbox, name, via=if_present)
        return Machine(self._clients, found) if found else None

    def _create_when_there_is_room(self, request: Any, progress: Progress) -> Machine:
        next_report = 0.0
        for waited in polls(CAPACITY_TIMEOUT, _SLOWEST_CAPACITY_POLL):
            try:
                return self._create_or_adopt(request)
            except CallError as error:
                if TIER_REFUSAL.search(error.reason) and "network" in error.reason.lower():
                    raise ConfigError(f"{error}. {TIER_ADVICE}") from error
                if not _is_full(error):
                    raise
                reason = error.reason
            if waited >= next_report:
                progress(f"Waiting for room in the Daytona account ({waited:.0f} s so far): {reason}")
                next_report = waited + 60
        raise SandboxError(
            f"The Daytona account had no room for {CAPACITY_TIMEOUT:g} s: {reason} "
            "Run fewer trials at once, delete unused sandboxes, or raise the account's tier."
        )

    def _create_or_adopt(self, request: Any) -> Machine:
        sent = False

        def attempt() -> Machine:
            nonlocal sent
            # A request whose reply was lost may have been carried out.
            if sent and (made := if_present("find a new sandbox", look_up, when=lambda error: False)):
                return Machine(self._clients, made)
            sent = True
            return Machine(self._clients, self._sandboxes.create_sandbox(request, _request_timeout=CALL_TIMEOUT))

        look_up = partial(self._sandboxes.get_sandbox, request.name, _request_timeout=CALL_TIMEOUT)
        return _authorized(
            lambda: retrying("create a sandbox", attempt, lambda e: is_passing_or_busy(e) and not _is_full(e))
        )

    def _upload_context(self, dockerfile: Path) -> list[str]:
        import daytona
        from daytona._sync.snapshot import SnapshotService
        from daytona_api_client import ObjectStorageApi

        try:
            image = daytona.Image.from_dockerfile(dockerfile, strict_context=True)
        except (daytona.DaytonaError, OSError, ValueError) as error:
            raise ConfigError(f"{dockerfile}: {error}. Copy only from the Dockerfile's own folder.") from error
        upload = partial(SnapshotService.process_image_context, ObjectStorageApi(self._clients.api), image)
        return _authorized(lambda: retrying(f"receive the files of {dockerfile}", upload))


def size_for(resources: Resources) -> tuple[int, int, int]:
    """Whole CPUs, and whole GiB of memory and of disk."""
    return (
        math.ceil(resources.cpus or _UNSTATED_CPUS),
        math.ceil((resources.memory or _UNSTATED_MEMORY) / 1024),
        math.ceil((resources.storage or _UNSTATED_STORAGE) / 1024),
    )


def _authorized(call: Callable[[], T]) -> T:
    try:
        return call()
    except CallError as error:
        if error.status == 401:
            raise ConfigError(f"{error}. Check DAYTONA_API_KEY: the key may be mistyped or revoked.") from error
        raise


def _is_full(error: CallError) -> bool:
    return bool(_ACCOUNT_FULL.search(error.reason)) and not _TOO_LARGE.search(error.reason)


def _snapshot(record: Any) -> Snapshot:
    return Snapshot(
        id=record.id,
        name=record.name,
        state=state_of(record),
        cpus=record.cpu,
        memory=record.mem,
        disk=record.disk,
        created_at=record.created_at,
        last_used_at=record.last_used_at,
        error_reason=record.error_reason,
    )


def _log_requests() -> None:
    """The HTTP clients log each request's address and status, and no header."""
    for logger in map(logging.getLogger, ("daytona", "httpx", "urllib3.connectionpool")):
        if not logger.handlers:
            logger.addHandler(logging.StreamHandler())
            logger.setLevel(logging.DEBUG)


# Daytona starts sandboxes from snapshots: an image and a size, built once for the whole account.

_REMOTE_SOURCE = re.compile(r"[a-z][a-z0-9+.-]*://|git@", re.IGNORECASE)
_FREE = (*FAILED, "inactive")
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
        elif state in FAILED:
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
    for waited in polls(CAPACITY_TIMEOUT, _SLOWEST_CAPACITY_POLL):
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
