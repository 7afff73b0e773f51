"""A program that builds with the engine's own BuildKit, for a `docker` command that has no buildx plugin."""

import base64
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from docker.utils import exclude_paths

from pytest_lemans.errors import LemansError, SandboxError
from pytest_lemans.sandboxes.archive import pack_for_build
from pytest_lemans.sandboxes.docker.engine import connect, engine_errors, inspect_image
from pytest_lemans.sandboxes.dockerfile import read_dockerfile

# Field numbers in BuildKit's StatusResponse, Vertex and VertexLog messages.
_STEPS, _LOGS, _STEP_NAME, _LOG_TEXT = 1, 3, 3, 4


def context_names(dockerfile: Path, folder: Path | None = None) -> set[str]:
    """The files and folders that a build is sent, relative to `folder` or else to the Dockerfile's."""
    folder = folder or dockerfile.parent
    return set(exclude_paths(folder, _ignored(dockerfile, folder), dockerfile.name))


def main(dockerfile: Path, name: str, platform: str, label: str, source: str, target: str, arguments: str) -> None:
    api, folder = connect(), Path(source)
    sent_as = dockerfile.name if dockerfile.parent == folder else ".lemans.Dockerfile"
    options = {"version": "2", "t": name, "dockerfile": sent_as, "platform": platform}
    options |= {"target": target, "buildargs": arguments}
    with engine_errors("talking to BuildKit"):
        # BuildKit asks its client for registry logins, over a protocol that only buildx speaks.
        for base in read_dockerfile(dockerfile, json.loads(arguments).items()).images:
            if not inspect_image(base):
                subprocess.run(["docker", "pull", f"--platform={platform}", "--", base])
        with tempfile.TemporaryFile() as context:
            others = {name: folder / name for name in sorted(context_names(dockerfile, folder) - {sent_as})}
            pack_for_build({sent_as: dockerfile.resolve(), **others}, context)
            response = api.post(
                f"{api.base_url}/v{api.api_version}/build",
                params=options | {"labels": json.dumps(dict([label.split("=", 1)]))},
                headers={"Content-Type": "application/x-tar"},
                data=context,
                stream=True,
            )
            if not response.ok:
                raise SandboxError(response.text)
            announced: set[bytes] = set()
            for line in filter(None, response.iter_lines(delimiter=b"\r\n")):
                _show(json.loads(line), announced)


def _text(dockerfile: Path) -> str:
    try:
        return dockerfile.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise SandboxError(f"{dockerfile} cannot be read: {error.strerror}") from None


def _ignored(dockerfile: Path, folder: Path) -> list[str]:
    for file in (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), folder / ".dockerignore"):
        if file.is_file():
            return [line.strip() for line in _text(file).splitlines() if line.strip() and not line.startswith("#")]
    return []


def _show(event: dict[str, Any], announced: set[bytes]) -> None:
    if "error" in event:
        raise SandboxError(event["error"])
    if event.get("id") != "moby.buildkit.trace":
        return
    status = base64.b64decode(event.get("aux") or "")
    for step in _fields(status, _STEPS):
        for title in set(_fields(step, _STEP_NAME)) - announced:
            announced.add(title)
            sys.stdout.buffer.write(title + b"\n")
    for log in _fields(status, _LOGS):
        sys.stdout.buffer.write(b"".join(_fields(log, _LOG_TEXT)))


def _fields(message: bytes, wanted: int) -> list[bytes]:
    """The values of one string or message field of a protocol buffer."""
    # Slow to import, and `lemans check` needs only `context_names`.
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    return [field.data for field in UnknownFieldSet(Empty.FromString(message)) if field.field_number == wanted]


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), *sys.argv[2:])
    except LemansError as error:
        sys.exit(f"\n{error}")
