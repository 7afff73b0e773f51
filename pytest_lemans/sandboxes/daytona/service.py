"""Daytona's account and sandboxes in plain types. The one module that imports the SDK, and only when it is used.

Most calls go to the SDK's generated clients. Its upper layer takes over SIGALRM for its timeouts, has none on
other calls, and sends a command again when the reply is lost.
"""

from __future__ import annotations

import io
import json
import logging
import math
import os
import re
import secrets
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, TypeVar

from pytest_lemans.bench.task import Network, Resources
from pytest_lemans.errors import ConfigError, LemansError, SandboxError, TransferError
from pytest_lemans.sandboxes.daytona.policies import TIER_ADVICE, TIER_REFUSAL, network_settings
from pytest_lemans.sandboxes.daytona.retries import (
    CallError,
    if_present,
    is_passing,
    is_passing_or_busy,
    never_began,
    polls,
    retrying,
)
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, TIMEOUT_EXIT_CODE

CALL_TIMEOUT = 150.0
TRANSFER_TIMEOUT = 900
REPLY_GRACE = 30.0
STATE_TIMEOUT = 300.0
CAPACITY_TIMEOUT = 3600.0
SLOWEST_CAPACITY_POLL = 15.0
START_ATTEMPTS = 3
SMALL_FILE = 1 << 20
LOG_LIMIT = 16_000

_ACCOUNT_FULL = re.compile(r"total .*limit exceeded|quota|concurren\w+ limit|no available runner", re.IGNORECASE)
# A snapshot must have a size. This one is within every tier's limits.
_UNSTATED_CPUS, _UNSTATED_MEMORY, _UNSTATED_STORAGE = 2, 4096, 10240
_TOO_LARGE = re.compile(r"per.sandbox", re.IGNORECASE)
_FAILED = ("error", "build_failed")
_GONE = ("destroying", "destroyed")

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

        self._client = sdk._api_client
        self._http = sdk._http_client
        self._region = sdk._target
        self._sandboxes: Any = api.SandboxApi(self._client)
        self._snapshots: Any = api.SnapshotsApi(self._client)
        self._volumes: Any = api.VolumesApi(self._client)

    @classmethod
    def connect(cls) -> Service:
        """Reads the credentials and sends nothing."""
        import daytona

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
        for _ in range(START_ATTEMPTS):
            name = f"lemans-{secrets.token_hex(8)}"
            try:
                machine = self._create_when_there_is_room(request(name=name), progress)
                if machine._reaches("started"):
                    return machine
            except BaseException:
                with suppress(LemansError):
                    if half_made := self._machine(name):
                        half_made.delete()
                raise
            failure = machine._condition()
            machine.delete()
            progress(f"A Daytona sandbox did not start ({failure}) and was deleted")
        raise SandboxError(f"Daytona could not start a sandbox from {snapshot} in {START_ATTEMPTS} tries: {failure}")

    def find(self, labels: Mapping[str, str]) -> list[Machine]:
        """The sandboxes, running or not, that have all these labels."""
        machines: list[Machine] = []
        cursor = None
        while True:
            wanted = json.dumps(dict(labels)) if labels else None
            page = self._call("list sandboxes", self._sandboxes.list_sandboxes, labels=wanted, cursor=cursor)
            machines += [Machine(self, item) for item in page.items]
            if not (cursor := page.next_cursor):
                return [machine for machine in machines if machine.state not in _GONE]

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

        request = CreateSnapshot(
            name=name,
            build_info=CreateBuildInfo(
                dockerfile_content=dockerfile, context_hashes=self._upload_context(context) if context else []
            ),
            cpu=math.ceil(resources.cpus or _UNSTATED_CPUS),
            memory=max(1, math.ceil((resources.memory or _UNSTATED_MEMORY) / 1024)),
            disk=max(1, math.ceil((resources.storage or _UNSTATED_STORAGE) / 1024)),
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
            with self._http.stream("GET", url, headers=self._client.default_headers, timeout=REPLY_GRACE) as reply:
                for chunk in reply.raise_for_status().iter_bytes():
                    end = (end + chunk)[-LOG_LIMIT:]
        return end.decode(errors="replace")

    def volume(self, name: str, create: bool = False) -> str | None:
        """The id of the volume, once it is ready."""
        from daytona_api_client import CreateVolume

        for _ in polls(STATE_TIMEOUT):
            volume = self._call(f"read volume {name}", self._volumes.get_volume_by_name, name, via=if_present)
            state = _state(volume) if volume else "deleted"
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
        if not volume or "delet" in _state(volume):
            return False
        patiently = partial(if_present, when=is_passing_or_busy)
        self._call(f"delete volume {name}", self._volumes.delete_volume, volume.id, via=patiently)
        return True

    def _call(self, action: str, method: Any, *args: Any, via: Any = retrying, **options: Any) -> Any:
        return _authorized(lambda: via(action, lambda: method(*args, **options, _request_timeout=CALL_TIMEOUT)))

    def _machine(self, name: str) -> Machine | None:
        found = self._call(f"read sandbox {name}", self._sandboxes.get_sandbox, name, via=if_present)
        return Machine(self, found) if found else None

    def _create_when_there_is_room(self, request: Any, progress: Progress) -> Machine:
        next_report = 0.0
        for waited in polls(CAPACITY_TIMEOUT, SLOWEST_CAPACITY_POLL):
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
                return Machine(self, made)
            sent = True
            return Machine(self, self._sandboxes.create_sandbox(request, _request_timeout=CALL_TIMEOUT))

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
        upload = partial(SnapshotService.process_image_context, ObjectStorageApi(self._client), image)
        return _authorized(lambda: retrying(f"receive the files of {dockerfile}", upload))


class Machine:
    """One sandbox. Threads may share it. Every failure is a `SandboxError`."""

    def __init__(self, service: Service, record: Any) -> None:
        self._service = service
        self._api = service._sandboxes
        self._toolbox_url = record.toolbox_proxy_url
        self.id: str = record.id
        self.created_at: str | None = record.created_at
        self.labels: dict[str, str] = dict(record.labels)
        self.state = _state(record)
        self._error_reason = record.error_reason

    def refresh(self) -> None:
        """Read `state` and `labels` again. One that no longer exists is `destroyed`."""
        record = if_present(f"read sandbox {self.id}", self._request(self._api.get_sandbox))
        self.state = _state(record) if record else "destroyed"
        if record:
            self.labels, self._error_reason = dict(record.labels), record.error_reason

    def record(self) -> Any:
        """Daytona's own record of this sandbox, as it is now."""
        return retrying(f"read sandbox {self.id}", self._request(self._api.get_sandbox), is_passing_or_busy)

    def run_once(self, command: str, timeout: float = DEFAULT_TIMEOUT) -> tuple[int, str]:
        """The exit code (124 after a timeout) and output, which the command must keep short. It never runs twice."""
        try:
            return self._run(command, timeout, never_began)
        except CallError as error:
            if error.status == 408:
                return TIMEOUT_EXIT_CODE, ""
            raise

    def run_safely(self, command: str, timeout: float = DEFAULT_TIMEOUT) -> tuple[int, str]:
        """For a command that may be repeated. A timeout is a failure, and is retried like any other."""
        return self._run(command, timeout, is_passing)

    def start_detached(self, command: str) -> None:
        """Start `command` in a process session of its own, and do not wait. It never runs twice."""
        from daytona_toolbox_api_client import CreateSessionRequest, SessionExecuteRequest

        def open_session() -> str:
            name = f"lemans-{secrets.token_hex(6)}"
            self._process.create_session(CreateSessionRequest(session_id=name), _request_timeout=CALL_TIMEOUT)
            return name

        session = retrying(f"open a session in sandbox {self.id}", open_session)
        request = SessionExecuteRequest(command=command, run_async=True)
        sent = False

        def start() -> None:
            nonlocal sent
            if sent and self._process.get_session(session, _request_timeout=CALL_TIMEOUT).commands:
                return
            sent = True
            self._process.session_execute_command(session, request, _request_timeout=CALL_TIMEOUT)

        retrying(f"start a command in sandbox {self.id}", start)

    def put(self, file: IO[bytes] | Path, remote: str) -> None:
        """Upload a local file, or the rest of an open one, which must be able to seek."""
        if isinstance(file, Path):
            with _open(file, "rb") as opened:
                return self.put(opened, remote)
        start = file.tell()
        size = file.seek(0, io.SEEK_END) - start

        def send() -> None:
            file.seek(start)
            # The SDK opens a new connection for each stream.
            if size <= SMALL_FILE:
                self._files.upload_file(file.read(), remote, TRANSFER_TIMEOUT)
            else:
                self._files.upload_file_stream(file, remote, TRANSFER_TIMEOUT)

        return retrying(f"upload {remote} to sandbox {self.id}", send)

    def get(self, remote: str, file: IO[bytes] | Path, limit: int) -> None:
        """Download into a file that can seek. Raises `TransferError` if it is missing or over `limit` bytes."""
        if isinstance(file, Path):
            with _open(file, "wb") as opened:
                return self.get(remote, opened, limit)
        start = file.tell()

        def receive() -> None:
            file.seek(start)
            file.truncate()
            size = 0
            for chunk in self._files.download_file_stream(remote, TRANSFER_TIMEOUT):
                size += len(chunk)
                if size > limit:
                    raise TransferError(f"{remote} is larger than the limit of {limit} bytes")
                file.write(chunk)

        try:
            return retrying(f"download {remote} from sandbox {self.id}", receive)
        except CallError as error:
            # This is how the SDK reports an empty file.
            if "No file data received" in error.reason:
                return None
            # A sandbox that has gone gives the same statuses as a file that has.
            if error.status in (400, 403, 404):
                self.refresh()
                if self.state == "started":
                    raise TransferError(str(error)) from error
            raise

    def set_network(self, policy: Network) -> None:
        from daytona_api_client import UpdateSandboxNetworkSettings

        try:
            settings = UpdateSandboxNetworkSettings(**network_settings(policy))
            request = self._request(self._api.update_network_settings, settings)
            retrying(f"switch the network of sandbox {self.id} to {policy.mode}", request, is_passing_or_busy)
        except ConfigError as error:
            raise SandboxError(str(error)) from error
        except CallError as error:
            if TIER_REFUSAL.search(error.reason):
                raise SandboxError(f"{error}. {TIER_ADVICE}") from error
            raise

    def set_labels(self, labels: Mapping[str, str]) -> None:
        """Set these labels and keep the others."""
        from daytona_api_client import SandboxLabels

        merged = {**self.labels, **labels}
        request = self._request(self._api.replace_labels, SandboxLabels(labels=merged))
        retrying(f"label sandbox {self.id}", request, is_passing_or_busy)
        self.labels = merged

    def stop(self) -> None:
        """Stop it, keeping its disk, and wait for that."""
        try:
            if_present(f"stop sandbox {self.id}", self._request(self._api.stop_sandbox), is_passing_or_busy)
        except CallError:
            self.refresh()
            if self.state not in ("stopping", "stopped", *_GONE):
                raise
        if not self._reaches("stopped") and self.state not in _GONE:
            raise SandboxError(f"Daytona's sandbox {self.id} did not stop: {self._condition()}")

    def delete(self) -> None:
        """Destroy it, and wait until it has gone. It may have gone already."""
        request = self._request(self._api.delete_sandbox)
        for _ in polls(STATE_TIMEOUT):
            if self.state not in _GONE:
                try:
                    if_present(f"delete sandbox {self.id}", request)
                except CallError as error:
                    self.refresh()
                    busy = error.status == 409 or "in progress" in error.reason
                    if not busy and self.state not in _GONE:
                        raise
            self.refresh()
            if self.state == "destroyed":
                return
        raise SandboxError(f"Daytona's sandbox {self.id} is still {self.state}. Delete it in Daytona's dashboard.")

    def _request(self, method: Any, *args: Any) -> Callable[[], Any]:
        return partial(method, self.id, *args, _request_timeout=CALL_TIMEOUT)

    def _reaches(self, state: str) -> bool:
        for _ in polls(STATE_TIMEOUT):
            if self.state != state:
                self.refresh()
            if self.state in (state, *_FAILED, *_GONE):
                break
        return self.state == state

    def _condition(self) -> str:
        return f"{self.state}: {self._error_reason}" if self._error_reason else f"it is {self.state}"

    def _run(self, command: str, timeout: float, when: Callable[[CallError], bool]) -> tuple[int, str]:
        from daytona_toolbox_api_client import ExecuteRequest

        seconds = max(1, math.ceil(timeout))
        request = ExecuteRequest(command=command, timeout=seconds)
        reply = retrying(
            f"run a command in sandbox {self.id}",
            lambda: self._process.execute_command(request, _request_timeout=seconds + REPLY_GRACE),
            when,
        )
        code = reply.exit_code if reply.exit_code is not None else reply.additional_properties.get("code")
        if not isinstance(code, int):
            raise SandboxError(f"Daytona gave no exit code for a command in sandbox {self.id}")
        return code, reply.result or ""

    @cached_property
    def _toolbox(self) -> Any:
        from daytona_toolbox_api_client import ApiClient, Configuration

        url = self._toolbox_url or self._request(self._api.get_toolbox_proxy_url)().url
        client: Any = ApiClient(Configuration(host=f"{url.rstrip('/')}/{self.id}", retries=0))
        client.default_headers.update(self._service._client.default_headers)
        return client

    @cached_property
    def _process(self) -> Any:
        from daytona_toolbox_api_client import ProcessApi

        return ProcessApi(self._toolbox)

    @cached_property
    def _files(self) -> Any:
        from daytona._sync.filesystem import FileSystem
        from daytona_toolbox_api_client import FileSystemApi

        return FileSystem(FileSystemApi(self._toolbox), http_client=self._service._http)


def _authorized(call: Callable[[], T]) -> T:
    try:
        return call()
    except CallError as error:
        if error.status == 401:
            raise ConfigError(f"{error}. Check DAYTONA_API_KEY: the key may be mistyped or revoked.") from error
        raise


def _is_full(error: CallError) -> bool:
    return bool(_ACCOUNT_FULL.search(error.reason)) and not _TOO_LARGE.search(error.reason)


def _open(path: Path, mode: str) -> IO[bytes]:
    try:
        return path.open(mode)
    except OSError as error:
        raise TransferError(f"Cannot open {path}: {error.strerror}") from error


def _state(record: Any) -> str:
    return str(record.state.value) if record.state else "unknown"


def _snapshot(record: Any) -> Snapshot:
    return Snapshot(
        id=record.id,
        name=record.name,
        state=_state(record),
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
