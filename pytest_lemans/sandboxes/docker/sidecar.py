"""Containers that share nothing with a sandbox but its network: the relay, and the one that sets its packet filter."""

import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.types import LogConfig

from pytest_lemans.bench.task import Image
from pytest_lemans.errors import LemansError, SandboxError
from pytest_lemans.sandboxes.docker.engine import FRAME_HEADER, STDOUT, engine_errors, socket_of
from pytest_lemans.sandboxes.docker.images import ensure_image
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.sandboxes.relay import Relay, receive_exactly, relay_command
from pytest_lemans.text import one_line

_IMAGE_VARIABLE = "LEMANS_RELAY_IMAGE"
_DEFAULT_IMAGE = "python:3.13-alpine"


class Sidecar:
    def __init__(self, api: APIClient, image: str, sandbox_id: str, labels: Mapping[str, str]) -> None:
        self._api = api
        self._name = f"lemans-relay-{uuid.uuid4().hex[:12]}"
        try:
            with engine_errors("starting the network relay"), contextlib.ExitStack() as undo:
                self._create(image, sandbox_id, labels)
                streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
                self.relay = Relay(AttachedStream(api.attach_socket(self._name, streams)))
                undo.callback(self.relay.close)
                api.start(self._name)
                self.relay.check()
                undo.pop_all()
        except BaseException:
            discard(api, self._name)
            raise

    def close(self) -> None:
        self.relay.close()
        discard(self._api, self._name)

    def _create(self, image: str, sandbox_id: str, labels: Mapping[str, str]) -> None:
        host_config = self._api.create_host_config(
            network_mode=f"container:{sandbox_id}",
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            read_only=True,
            mem_limit="256m",
            pids_limit=2048,
            auto_remove=True,
            # A log would keep a copy of all traffic on disk.
            log_config=LogConfig(type="none"),
        )
        # Without `detach`, the engine closes the input when the harness goes, which ends the relay.
        self._api.create_container(
            image,
            name=self._name,
            entrypoint=relay_command(),
            user="0",
            working_dir="/",
            stdin_open=True,
            healthcheck={"test": ["NONE"]},
            labels=dict(labels),
            host_config=host_config,
            use_config_proxy=False,
        )


def set_filter(api: APIClient, image: str, sandbox_id: str, labels: Mapping[str, str], ranges: list[str]) -> None:
    """A container that is gone a moment later does it, since the sandbox itself must not have the right."""
    name = f"lemans-filter-{uuid.uuid4().hex[:12]}"
    script = (Path(__file__).with_name("scripts") / "fence.py").read_text(encoding="utf-8")
    try:
        with engine_errors("setting the packet filter"):
            api.create_container(
                image,
                name=name,
                entrypoint=["python3", "-I", "-S", "-c", script],
                command=ranges,
                user="0",
                working_dir="/",
                healthcheck={"test": ["NONE"]},
                labels=dict(labels),
                host_config=api.create_host_config(
                    network_mode=f"container:{sandbox_id}",
                    cap_drop=["ALL"],
                    cap_add=["NET_ADMIN"],
                    log_config=LogConfig(type="json-file"),
                ),
                use_config_proxy=False,
            )
            api.start(name)
            if status := api.wait(name, timeout=120)["StatusCode"]:
                said = api.logs(name, tail=1).decode(errors="replace").strip()
                raise SandboxError(one_line(said, 300) or f"status {status}")
    finally:
        discard(api, name)


T = TypeVar("T")


@cache
def _images_without_python(api: APIClient) -> set[str]:
    """Those of this engine that were tried in vain."""
    return set()


def on_python(api: APIClient, sandbox_id: str, spec: SandboxSpec, what: str, start: Callable[[str], T]) -> T:
    """Calls `start` with an image that has Python: the sandbox's own, if that will do."""
    with engine_errors(f"starting {what}"):
        sandbox = api.inspect_container(sandbox_id)
    if not sandbox["State"]["Running"]:
        raise SandboxError("the sandbox is no longer running")
    first_failure = "it has no python3"
    if sandbox["Image"] not in _images_without_python(api):
        try:
            return start(sandbox["Image"])
        except SandboxError as error:
            if "executable file not found" in str(error):
                _images_without_python(api).add(sandbox["Image"])
            else:
                first_failure = str(error)
    reference = os.environ.get(_IMAGE_VARIABLE) or _DEFAULT_IMAGE
    try:
        image = ensure_image(
            Image(digest=reference, reference=reference),
            platform=None,
            timeout=spec.environment.build_timeout,
            progress=spec.progress,
        )
        return start(image)
    except LemansError as error:
        raise SandboxError(
            f"{what} needs an image with python3, 3.8 or later: name one in {_IMAGE_VARIABLE}. "
            f"It runs neither on the task's image ({first_failure}) nor on {reference} ({error})."
        ) from error


def discard(api: APIClient, container: str) -> None:
    """Remove a container of ours without raising. One that stays has its labels, so a sweep finds it."""
    with contextlib.suppress(SandboxError), engine_errors("removing a container"), contextlib.suppress(NotFound):
        try:
            api.remove_container(container, force=True, v=True)
        except APIError as error:
            if error.status_code != 409:
                raise
            # The engine is already removing it.
            api.wait(container, timeout=30, condition="removed")


class AttachedStream:
    """A container's standard streams."""

    def __init__(self, attached: Any) -> None:
        self._attached = attached
        self._socket = socket_of(attached)
        self._socket.settimeout(None)
        self._output = bytearray()
        self._errors = b""
        self._open = threading.Lock()

    def read(self, size: int) -> bytes:
        while len(self._output) < size:
            if len(header := receive_exactly(self._socket, FRAME_HEADER.size)) < FRAME_HEADER.size:
                break
            stream, length = FRAME_HEADER.unpack(header)
            content = receive_exactly(self._socket, length)
            if stream == STDOUT:
                self._output += content
            else:
                self._errors = (self._errors + content)[-2000:]
        data = bytes(self._output[:size])
        del self._output[:size]
        return data

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def complaints(self) -> str:
        return self._errors.decode(errors="replace")

    def close(self) -> None:
        if not self._open.acquire(blocking=False):
            return
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if (response := getattr(self._attached, "_response", None)) is not None:
            response.close()
        self._socket.close()
