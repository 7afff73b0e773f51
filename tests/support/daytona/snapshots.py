"""Snapshots. A build is recorded, not run, and moves on each time that someone looks at it."""

import io
import json
import math
import re
import uuid
from datetime import UTC, datetime

from daytona_api_client import CreateSnapshot, PaginatedSnapshots, SnapshotDto, SnapshotState, Url

from tests.support.daytona.wire import RefusalError, Reply, route

_UNFINISHED = (SnapshotState.PENDING, SnapshotState.BUILDING, SnapshotState.PULLING)


def new_snapshot(name, state, **fields):
    now = datetime.now(UTC)
    unset = dict.fromkeys(("size", "entrypoint", "error_reason", "last_used_at", "source_sandbox_id"))
    usual = {"general": False, "cpu": 1, "gpu": 0, "mem": 1, "disk": 3, "created_at": now, "updated_at": now}
    return SnapshotDto(id=str(uuid.uuid4()), name=name, state=state, **(unset | usual | fields))


def find_snapshot(service, key):
    return next((found for found in list(service.snapshots.values()) if key in (found.id, found.name)), None)


def _require(service, key):
    if snapshot := find_snapshot(service, key):
        return snapshot
    raise RefusalError(404, f"Snapshot {key} not found")


def _advance(service, snapshot):
    if snapshot.state == SnapshotState.REMOVING:
        service.snapshots.pop(snapshot.name, None)
    elif snapshot.state in _UNFINISHED:
        service.looks[snapshot.id] += 1
        if service.looks[snapshot.id] <= service.build_polls:
            snapshot.state = SnapshotState.BUILDING
        else:
            snapshot.state = SnapshotState.BUILD_FAILED if service.build_error else SnapshotState.ACTIVE
            snapshot.error_reason = service.build_error
    return snapshot


def _require_room(service):
    counted = sum(each.state in (*_UNFINISHED, SnapshotState.ACTIVE) for each in service.snapshots.values())
    if counted >= service.snapshot_quota:
        raise RefusalError(400, f"Snapshot quota exceeded. Maximum allowed: {service.snapshot_quota}")


def _entrypoint(build):
    """The service searches the text, and knows nothing of stages or comments."""
    written = re.findall(r"ENTRYPOINT\s+(.*)", build.dockerfile_content) if build else []
    if not written:
        return None
    return json.loads(written[-1]) if written[-1].startswith("[") else ["sh", "-c", written[-1]]


@route("POST /snapshots")
def create(service, request):
    wanted = request.parsed(CreateSnapshot)
    shape = {"cpu": wanted.cpu or 1, "mem": wanted.memory or 1, "disk": wanted.disk or 3}
    with service.lock:
        if wanted.name in service.snapshots:
            raise RefusalError(409, f'Snapshot with name "{wanted.name}" already exists for this organization')
        _require_room(service)
        service.builds.append(wanted)
        shape["entrypoint"] = _entrypoint(wanted.build_info)
        snapshot = service.add_snapshot(wanted.name, "pending", image_name=wanted.image_name, **shape)
        return _advance(service, snapshot)


@route("GET /snapshots")
def list_all(service, request):
    page, limit = int(request.option("page", 1)), int(request.option("limit", service.page_size))
    found = list(service.snapshots.values())
    items = found[(page - 1) * limit : page * limit]
    return PaginatedSnapshots(items=items, total=len(found), page=page, total_pages=math.ceil(len(found) / limit))


@route("GET /snapshots/*")
def get(service, request, key):
    with service.lock:
        return _advance(service, _require(service, key))


@route("POST /snapshots/*/activate")
def activate(service, request, key):
    with service.lock:
        snapshot = _require(service, key)
        if snapshot.state == SnapshotState.ACTIVE:
            raise RefusalError(400, f"Snapshot {key} is already active")
        if snapshot.state != SnapshotState.INACTIVE:
            raise RefusalError(400, f"Snapshot {key} cannot be activated - it is in {snapshot.state.value} state")
        _require_room(service)
        snapshot.state = SnapshotState.PENDING
        return snapshot


@route("DELETE /snapshots/*")
def delete(service, request, key):
    with service.lock:
        del service.snapshots[_require(service, key).name]


@route("GET /snapshots/*/build-logs-url")
def build_logs_url(service, request, key):
    return Url(url=f"{request.origin}/api/snapshots/{_require(service, key).id}/build-logs")


@route("GET /snapshots/*/build-logs")
def build_logs(service, request, key):
    _require(service, key)
    return Reply(io.BytesIO(service.build_log.encode()), "text/plain")
