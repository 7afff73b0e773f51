"""Daytona's API for one sandbox."""

from __future__ import annotations

import io
import json
import math
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx
import urllib3

from pytest_lemans import waiting
from pytest_lemans.bench.task import Network
from pytest_lemans.errors import ConfigError, LemansError, SandboxError, TransferError
from pytest_lemans.sandboxes.daytona.backend import NO_LISTS, TIER_ADVICE, TIER_REFUSAL, network_settings
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, TIMEOUT_EXIT_CODE
from pytest_lemans.text import one_line

# Which of Daytona's failures pass, and how long to wait for that.

RETRY_PAUSES = (0.1, 0.5, 2.0, 4.0, 8.0, 16.0)
_FIRST_POLL = 0.05
_SLOWEST_POLL = 2.0

_TRANSPORT_FAILURES = (urllib3.exceptions.HTTPError, httpx.TransportError, ConnectionError, TimeoutError)

T = TypeVar("T")


class CallError(SandboxError):
    """One call to Daytona failed."""

    def __init__(self, action: str, error: BaseException) -> None:
        chain = list(_causes(error))
        self.status = next(filter(None, map(_status, chain)), None)
        self.reason = one_line(_reason(error), 600)
        self.unsent = any(isinstance(cause, urllib3.exceptions.ConnectTimeoutError) for cause in chain)
        self.broken = any(isinstance(cause, _TRANSPORT_FAILURES) for cause in chain)
        status = f" (HTTP {self.status})" if self.status else ""
        super().__init__(f"Daytona could not {action}: {self.reason}{status}")


def _is_passing(error: CallError) -> bool:
    if error.status is None:
        # The SDK reports a download that was cut short with neither a status nor a cause.
        return error.broken or "truncated" in error.reason.lower()
    return error.status in (408, 429) or error.status >= 500


def is_passing_or_busy(error: CallError) -> bool:
    """Daytona answers 409 while a sandbox is between two states."""
    return error.status == 409 or _is_passing(error)


def _never_began(error: CallError) -> bool:
    return error.unsent or error.status == 429


def once(action: str, request: Callable[[], T]) -> T:
    try:
        return request()
    except LemansError:
        raise
    except Exception as error:
        # The SDK and the three HTTP clients below it share no base class.
        raise CallError(action, error) from error


def retrying(action: str, request: Callable[[], T], when: Callable[[CallError], bool] = _is_passing) -> T:
    for pause in RETRY_PAUSES:
        try:
            return once(action, request)
        except CallError as error:
            if not when(error):
                raise
        # Workers that were refused together should not come back together.
        waiting.pause(pause * random.uniform(1, 1.25))
    return once(action, request)


def if_present(action: str, request: Callable[[], T], when: Callable[[CallError], bool] = _is_passing) -> T | None:
    """Like `retrying`, but None if the thing asked about does not exist."""
    try:
        return retrying(action, request, when)
    except CallError as error:
        if error.status == 404:
            return None
        raise


def polls(timeout: float, slowest: float = _SLOWEST_POLL) -> Iterator[float]:
    """Yields the seconds waited: at once, then ever more slowly, and for the last time when `timeout` is up."""
    start = time.monotonic()
    pause = _FIRST_POLL
    yield 0.0
    while (left := start + timeout - time.monotonic()) > 0:
        waiting.pause(min(pause, left))
        pause = min(pause * 1.5, slowest)
        yield time.monotonic() - start


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code
    status = getattr(error, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None


def _reason(error: BaseException) -> str:
    body = getattr(error, "body", None)
    if not body:
        return str(error) or type(error).__name__
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return str(body)


def despite_conflicts(call: Callable[[], T]) -> T:
    """Repeats a call of a `Machine`, which itself repeats only after other passing failures."""

    def attempt() -> T:
        try:
            return call()
        except TransferError as error:
            if isinstance(error.__cause__, CallError) and error.__cause__.status == 409:
                raise error.__cause__ from None
            raise

    return retrying("reach the sandbox", attempt, lambda error: error.status == 409)


# The SDK's clients, which an account and its sandboxes share, and what holds for their calls and records.

CALL_TIMEOUT = 150.0
REPLY_GRACE = 30.0
STATE_TIMEOUT = 300.0


@dataclass(frozen=True)
class Clients:
    api: Any
    """It holds the credentials, as its default headers."""
    http: Any
    """For streams."""
    sandboxes: Any


def state_of(record: Any) -> str:
    return str(record.state.value) if record.state else "unknown"


# One Daytona sandbox: its state, its commands and its files.

TRANSFER_TIMEOUT = 900
SMALL_FILE = 1 << 20
GONE = ("destroying", "destroyed")
FAILED = ("error", "build_failed")


class Machine:
    """One sandbox. Threads may share it. Every failure is a `SandboxError`."""

    def __init__(self, clients: Clients, record: Any) -> None:
        self._clients = clients
        self._api = clients.sandboxes
        self._toolbox_url = record.toolbox_proxy_url
        self._toolbox_clients: tuple[Any, Any] | None = None
        self._connecting = threading.Lock()
        self.id: str = record.id
        self.snapshot: str | None = record.snapshot
        self.created_at: str | None = record.created_at
        self.labels: dict[str, str] = dict(record.labels)
        self.state = state_of(record)
        self._error_reason = record.error_reason

    def refresh(self) -> None:
        """Read `state` and `labels` again. One that no longer exists is `destroyed`."""
        record = if_present(f"read sandbox {self.id}", self._request(self._api.get_sandbox))
        self.state = state_of(record) if record else "destroyed"
        if record:
            self.labels, self._error_reason = dict(record.labels), record.error_reason

    def record(self) -> Any:
        """Daytona's own record of this sandbox, as it is now."""
        return retrying(f"read sandbox {self.id}", self._request(self._api.get_sandbox), is_passing_or_busy)

    def run_once(self, command: str, timeout: float = DEFAULT_TIMEOUT) -> tuple[int, str]:
        """The exit code (124 after a timeout) and output, which the command must keep short. It never runs twice."""
        try:
            return self._run(command, timeout, _never_began)
        except CallError as error:
            if error.status == 408:
                return TIMEOUT_EXIT_CODE, ""
            raise

    def run_safely(self, command: str, timeout: float = DEFAULT_TIMEOUT) -> tuple[int, str]:
        """For a command that may be repeated. A timeout is a failure, and is retried like any other."""
        return self._run(command, timeout, _is_passing)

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
            settings = UpdateSandboxNetworkSettings(**NO_LISTS | network_settings(policy))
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
            if self.state not in ("stopping", "stopped", *GONE):
                raise
        if not self.reaches("stopped") and self.state not in GONE:
            raise SandboxError(f"Daytona's sandbox {self.id} did not stop: {self.condition()}")

    def delete(self) -> None:
        """Destroy it, and wait until it has gone. It may have gone already."""
        request = self._request(self._api.delete_sandbox)
        for _ in polls(STATE_TIMEOUT):
            if self.state not in GONE:
                try:
                    if_present(f"delete sandbox {self.id}", request)
                except CallError as error:
                    self.refresh()
                    busy = error.status == 409 or "in progress" in error.reason
                    if not busy and self.state not in GONE:
                        raise
            self.refresh()
            if self.state == "destroyed":
                return
        raise SandboxError(f"Daytona's sandbox {self.id} is still {self.state}. Delete it in Daytona's dashboard.")

    def reaches(self, state: str) -> bool:
        """Wait for `state`. False if it fails, goes or takes too long."""
        for _ in polls(STATE_TIMEOUT):
            if self.state != state:
                self.refresh()
            if self.state in (state, *FAILED, *GONE):
                break
        return self.state == state

    def condition(self) -> str:
        """Its state, worded for a message."""
        return f"{self.state}: {self._error_reason}" if self._error_reason else f"it is {self.state}"

    def _request(self, method: Any, *args: Any) -> Callable[[], Any]:
        return partial(method, self.id, *args, _request_timeout=CALL_TIMEOUT)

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

    @property
    def _process(self) -> Any:
        return self._toolbox()[0]

    @property
    def _files(self) -> Any:
        return self._toolbox()[1]

    def _toolbox(self) -> tuple[Any, Any]:
        """Not a `cached_property`: on Python 3.11 every sandbox would wait for this one's request."""
        with self._connecting:
            if not self._toolbox_clients:
                from daytona._sync.filesystem import FileSystem
                from daytona_toolbox_api_client import ApiClient, Configuration, FileSystemApi, ProcessApi

                url = self._toolbox_url or self._request(self._api.get_toolbox_proxy_url)().url
                client: Any = ApiClient(Configuration(host=f"{url.rstrip('/')}/{self.id}", retries=0))
                client.default_headers.update(self._clients.api.default_headers)
                files = FileSystem(FileSystemApi(client), http_client=self._clients.http)
                self._toolbox_clients = ProcessApi(client), files
            return self._toolbox_clients


def _open(path: Path, mode: str) -> IO[bytes]:
    try:
        return path.open(mode)
    except OSError as error:
        raise TransferError(f"Cannot open {path}: {error.strerror}") from error
