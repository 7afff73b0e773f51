"""Volumes. Each is a host folder."""

import tempfile
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from daytona_api_client import CreateVolume, VolumeDto, VolumeState

from pytest_lemans.sandboxes.local.sandbox import remove_tree
from tests.support.daytona.wire import RefusalError, route


@dataclass
class Volume:
    record: VolumeDto
    folder: Path


def new_volume(name, state):
    folder = Path(tempfile.mkdtemp(prefix="lemans-test-volume-"))
    # Root's sandboxes run as another user.
    folder.chmod(0o777)
    times = dict.fromkeys(("created_at", "updated_at"), datetime.now(UTC).isoformat())
    record = VolumeDto(
        id=str(uuid.uuid4()), name=name, organization_id="tests", state=state, error_reason=None, **times
    )
    return Volume(record, folder)


def require_volume(service, key):
    for volume in list(service.volumes.values()):
        if key in (volume.record.id, volume.record.name):
            return volume
    raise RefusalError(404, f"Volume {key} not found")


@route("POST /volumes")
def create(service, request):
    name = request.parsed(CreateVolume).name
    with service.lock:
        if name in service.volumes:
            raise RefusalError(400, f"Volume with name {name} already exists")
        service.volumes[name] = new_volume(name, VolumeState.READY)
        return service.volumes[name].record.model_copy(update={"state": VolumeState.PENDING_CREATE})


@route("GET /volumes")
def list_all(service, request):
    return [volume.record for volume in list(service.volumes.values())]


@route("GET /volumes/by-name/*")
@route("GET /volumes/*")
def get(service, request, key):
    return require_volume(service, key).record


@route("DELETE /volumes/*")
def delete(service, request, key):
    with service.lock:
        volume = require_volume(service, key)
        for sandbox in service.sandboxes.values():
            if any(require_volume(service, mount.volume_id) is volume for mount in sandbox.request.volumes or ()):
                raise RefusalError(409, f"Volume cannot be deleted because it is in use by sandbox {sandbox.name}")
        remove_tree(service.volumes.pop(volume.record.name).folder)
