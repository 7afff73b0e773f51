"""Sandboxes: their life, labels and network settings."""

import ipaddress
import json
import shlex
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import daytona_api_client as api

from pytest_lemans.bench.task import Network
from pytest_lemans.errors import SandboxError
from tests.support.daytona.machine import Machine
from tests.support.daytona.snapshots import find_snapshot
from tests.support.daytona.volumes import require_volume
from tests.support.daytona.wire import RefusalError, route
from tests.support.servers import ADDRESS

OPEN = Network("allowlist", (ADDRESS,))
"""The whole internet of an unrestricted sandbox is the address at which the tests' servers listen."""

_NETWORK_FIELDS = ("network_block_all", "network_allow_list", "domain_allow_list")
_CIDR_LIMIT = 10
_DOMAIN_LIMIT = 10


class Sandbox:
    def __init__(self, request):
        self.id = str(uuid.uuid4())
        self.name = request.name or self.id
        self.request = request
        """The CreateSandbox that asked for it."""
        self.labels = dict(request.labels or {})
        self.env = dict(request.env or {})
        self.state = "creating"
        self.error_reason = None
        self.network = {name: getattr(request, name) for name in _NETWORK_FIELDS}
        self.created_at = datetime.now(UTC)
        self.sessions = {}
        self.machine = None
        self.redirection = {}
        self.entrypoint = None

    def halt(self, state):
        self.state = state
        if self.machine:
            self.machine.stop()

    def described(self, origin, model=api.Sandbox):
        asked = self.request
        end = self.created_at + timedelta(minutes=asked.ttl_minutes) if asked.ttl_minutes else None
        fields = {
            **{name: getattr(self, name) for name in ("id", "name", "labels", "env", "state", "error_reason")},
            **{name: getattr(asked, name) for name in ("snapshot", "volumes", "auto_stop_interval")},
            "organization_id": "tests",
            "user": asked.user or "daytona",
            "target": asked.target or "us",
            "public": False,
            "kvm": False,
            "cpu": 1,
            "gpu": 0,
            "memory": 1,
            "disk": 3,
            **self.network,
            "network_block_all": bool(self.network["network_block_all"]),
            "auto_delete_interval": asked.auto_delete_interval,
            "auto_destroy_at": end and end.isoformat(),
            "created_at": self.created_at.isoformat(),
            "toolbox_proxy_url": f"{origin}/toolbox",
        }
        return model(**{name: value for name, value in fields.items() if name in model.model_fields})


def require_sandbox(service, key):
    for sandbox in list(service.sandboxes.values()):
        if key in (sandbox.id, sandbox.name):
            return sandbox
    raise RefusalError(404, f"Sandbox with ID or name {key} not found")


def _policy(settings):
    blocked = settings["network_block_all"]
    ranges, domains = (
        [entry.strip() for entry in (settings[name] or "").split(",") if entry.strip()] for name in _NETWORK_FIELDS[1:]
    )
    if sum(map(bool, (blocked, ranges, domains))) > 1:
        raise RefusalError(400, "networkBlockAll, networkAllowList and domainAllowList are mutually exclusive")
    if len(ranges) > _CIDR_LIMIT or len(domains) > _DOMAIN_LIMIT:
        raise RefusalError(400, "The allow list has too many entries")
    for entry in ranges:
        try:
            address, length = entry.split("/")
            ipaddress.IPv4Network((address, length), strict=False)
        except ValueError:
            raise RefusalError(400, f'Invalid network format: "{entry}". Must be IPv4 in CIDR notation') from None
    if blocked:
        return Network("none")
    return Network("allowlist", (*ranges, *domains)) if ranges or domains else OPEN


def _admit(service, sandbox):
    if name := sandbox.request.snapshot:
        snapshot = find_snapshot(service, name)
        if not snapshot:
            raise RefusalError(400, f"Snapshot {name} not found. Did you add it through the Daytona Dashboard?")
        if snapshot.state != api.SnapshotState.ACTIVE:
            raise RefusalError(400, f"Snapshot {name} is {api.SnapshotState(snapshot.state).value}")
        snapshot.last_used_at, sandbox.entrypoint = sandbox.created_at, snapshot.entrypoint
    others = service.sandboxes.values()
    if service.quota is not None and sum(other.state != "stopped" for other in others) >= service.quota:
        raise RefusalError(
            service.quota_status,
            f"Total CPU limit exceeded. Maximum allowed: {service.quota}.\n"
            "To increase concurrency limits, upgrade your organization's Tier.",
        )
    if any(other.name == sandbox.name for other in others):
        raise RefusalError(409, f"Sandbox with name {sandbox.name} already exists")
    service.sandboxes[sandbox.id] = sandbox
    service.created.append(sandbox)


@route("POST /sandbox")
def create(service, request):
    sandbox = Sandbox(request.parsed(api.CreateSandbox))
    policy = _policy(sandbox.network)
    volumes = {}
    for mount in sandbox.request.volumes or ():
        folder = volumes[mount.mount_path] = require_volume(service, mount.volume_id).folder / (mount.subpath or "")
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
    with service.lock:
        _admit(service, sandbox)
    if service.start_error:
        sandbox.state, sandbox.error_reason = "error", service.start_error
        return sandbox.described(request.origin)
    sandbox.machine = Machine(policy if service.enforces_network else OPEN, volumes, service.writable)
    if policy == OPEN and sandbox.env.get("DAYTONA_API_URL") == service.environment["DAYTONA_API_URL"]:
        # The SDK ignores the proxy variables, so a sandbox that is to use it gets a port on its own loopback.
        sandbox.redirection = {"DAYTONA_API_URL": f"http://127.0.0.1:{sandbox.machine.listen(service.serve)}/api"}
    if sandbox.entrypoint:
        sandbox.machine.exec(f"{shlex.join(sandbox.entrypoint)} &>/dev/null &")
    with service.lock:
        if sandbox.state == "creating":
            sandbox.state = "started"
        else:
            sandbox.machine.stop()
    return sandbox.described(request.origin)


@route("GET /sandbox")
def list_all(service, request):
    labels = json.loads(request.option("labels", "{}"))
    found = sorted(
        (
            sandbox
            for sandbox in list(service.sandboxes.values())
            if labels.items() <= sandbox.labels.items()
            and sandbox.name.startswith(request.option("name", ""))
            and sandbox.state in request.query.get("states", [sandbox.state])
            and sandbox.id > request.option("cursor", "")
        ),
        key=lambda sandbox: sandbox.id,
    )
    page = found[: int(request.option("limit", service.page_size))]
    return api.ListSandboxesResponse(
        items=[sandbox.described(request.origin, api.SandboxListItem) for sandbox in page],
        next_cursor=page[-1].id if len(page) < len(found) else None,
    )


@route("GET /sandbox/*")
def get(service, request, key):
    return require_sandbox(service, key).described(request.origin)


@route("PUT /sandbox/*/labels")
def replace_labels(service, request, key):
    wanted = request.parsed(api.SandboxLabels)
    require_sandbox(service, key).labels = dict(wanted.labels)
    return wanted


@route("POST /sandbox/*/network-settings")
def update_network(service, request, key):
    sandbox = require_sandbox(service, key)
    if not service.enforces_network:
        raise RefusalError(400, "Network access is restricted and cannot be overridden at the sandbox level.")
    wanted = request.parsed(api.UpdateSandboxNetworkSettings)
    settings = {name: getattr(wanted, name) for name in _NETWORK_FIELDS}
    _policy(settings)
    # Only the list of addresses goes when it is not mentioned.
    if settings["domain_allow_list"] is None:
        settings["domain_allow_list"] = sandbox.network["domain_allow_list"]
    policy = Network("none") if settings["network_block_all"] else _policy(settings)
    with running(sandbox) as machine:
        machine.switch_network(policy)
    sandbox.network = settings
    return sandbox.described(request.origin)


@route("POST /sandbox/*/stop")
def stop(service, request, key):
    sandbox = require_sandbox(service, key)
    if sandbox.state != "started":
        raise RefusalError(400, "Sandbox is not started")
    if sandbox.request.auto_delete_interval == 0:
        service.kill(sandbox.id)
    else:
        sandbox.halt("stopped")
    return sandbox.described(request.origin)


@route("DELETE /sandbox/*")
def delete(service, request, key):
    sandbox = require_sandbox(service, key)
    service.kill(sandbox.id)
    return sandbox.described(request.origin)


@contextmanager
def running(sandbox):
    if sandbox.state != "started":
        raise RefusalError(400, "bad request: failed to resolve container IP. Is the Sandbox started?")
    try:
        yield sandbox.machine
    except SandboxError as error:
        raise RefusalError(502, f"Bad gateway: {error}") from None
