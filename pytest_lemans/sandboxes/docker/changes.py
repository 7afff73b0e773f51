"""What differs between a container and its image, as the engine sees it. No program of the container is asked.

An overlay keeps just that in its upper folder, so a second container that is shown this folder finds it at a cost that
follows the changes. An engine that does not say where the folder lies is asked for its diff, and walks the whole image.
"""

import os
import posixpath
import tarfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import IO, Any

from docker import APIClient
from docker.types import Mount

from pytest_lemans.errors import SandboxError, TransferError
from pytest_lemans.sandboxes.archive import is_plain_file, member_name, open_untrusted, too_large
from pytest_lemans.sandboxes.changes import LONGEST_LIST
from pytest_lemans.sandboxes.common import bash_script, failure_reason
from pytest_lemans.sandboxes.docker.container import (
    HARNESS_VOLUME,
    ROOT,
    Archives,
    Vanished,
    remove_container,
    start_container,
)
from pytest_lemans.sandboxes.docker.engine import engine_errors
from pytest_lemans.sandboxes.docker.shell import ContainerShell
from pytest_lemans.sandboxes.protocol import INSTALL_DIRECTORY, SandboxSpec
from pytest_lemans.text import printable

_SEEN = "/lemans/seen"
"""In the observer: the upper folder as `upper`, and the list `gone`."""
_MERGED = "/lemans/merged"
_ADDED, _DELETED = 1, 2
_TIMEOUT = 600


class ContainerChanges:
    def __init__(
        self,
        api: APIClient,
        container: str,
        spec: SandboxSpec,
        require_not_stopped: Callable[[], None],
    ) -> None:
        self._api = api
        self._container = container
        self._spec = spec
        self._require_not_stopped = require_not_stopped
        self._observer = f"{container}-observer"
        self._shell = ContainerShell(api, self._observer)
        self._observing: bool | None = None
        self._lock = threading.Lock()

    def save(self, archive: IO[bytes], limit: int) -> list[str]:
        with engine_errors("inspecting the container"):
            facts = self._api.inspect_container(self._container)
        volumes = sorted({mount["Destination"] for mount in facts["Mounts"]} - {HARNESS_VOLUME, INSTALL_DIRECTORY})
        with tarfile.open(fileobj=archive, mode="w") as output:
            writer = _Writer(output, limit)
            gone = self._from_the_overlay(writer, volumes) if self._observes(facts) else self._from_the_diff(writer)
            # A volume that the image declares is in no layer, and is taken whole.
            for volume in volumes:
                self._copy(volume, writer)
        return [*gone, *volumes]

    def containers(self) -> list[str]:
        return [self._observer] if self._observing else []

    def close(self) -> None:
        self._shell.interrupt()
        with self._lock:
            if self._observing:
                remove_container(self._api, self._observer)

    def _observes(self, facts: dict[str, Any]) -> bool:
        """Decided at the first call, before an agent has been there."""
        folders = (facts.get("GraphDriver") or {}).get("Data") or {}
        with self._lock:
            self._require_not_stopped()
            if self._observing is None and folders.get("UpperDir") and folders.get("MergedDir"):
                places = {f"{_SEEN}/upper": folders["UpperDir"], _MERGED: folders["MergedDir"]}
                mounts = [Mount(place, source, type="bind", read_only=True) for place, source in places.items()]
                self._observing = True
                try:
                    with engine_errors("starting the observer"):
                        # Setting up even the network `none` takes a third of a start.
                        offline = {"network_mode": "none", "network_disabled": True}
                        host = {**offline, "mounts": mounts, "cap_drop": ["NET_RAW", "MKNOD"]}
                        start_container(self._api, self._observer, facts["Image"], self._spec, host)
                    self._list_what_is_gone()
                except SandboxError:
                    # Some engines mount no folder of their own, or mount another in its place.
                    self._observing = False
                    remove_container(self._api, self._observer)
                return self._observing
        if self._observing:
            self._list_what_is_gone()
        return bool(self._observing)

    def _list_what_is_gone(self) -> None:
        command = f"upper={_SEEN}/upper merged={_MERGED}\n{bash_script(__file__, 'gone')}"
        ran = self._shell.run(f"{command}list_gone >{_SEEN}/gone", _TIMEOUT, {}, "cd /", ROOT)
        if ran.exit_code != 0:
            raise SandboxError(f"Cannot list the container's changes: {failure_reason(ran)}")

    def _from_the_overlay(self, writer: "_Writer", volumes: list[str]) -> list[str]:
        gone, covered = b"", tuple(f"upper{volume}/" for volume in volumes)
        with self._received(self._observer, f"{_SEEN}/.", writer.limit) as received:
            for member in received:
                name = member_name(member) or ""
                if name == "gone" and (content := received.extractfile(member)):
                    gone = content.read(LONGEST_LIST)
                # The overlay's own marks for what is gone are devices, or have such a name.
                elif name.startswith("upper/") and "/.wh." not in name and not f"{name}/".startswith(covered):
                    writer.add(received, member, lambda name: name.removeprefix("upper/"))
        return os.fsdecode(gone).split("\0")

    def _from_the_diff(self, writer: "_Writer") -> list[str]:
        with engine_errors("listing the container's changes"):
            url = f"{self._api.base_url}/v{self._api.api_version}/containers/{self._container}/changes"
            (reply := self._api.get(url, timeout=_TIMEOUT)).raise_for_status()
        kinds = {change["Path"]: change["Kind"] for change in reply.json() or ()}
        # The engine cannot spell a name that is not UTF-8, so the folder that holds one is taken whole.
        whole = {path for path, kind in kinds.items() if kind == _ADDED}
        whole |= {posixpath.dirname(path.partition("\ufffd")[0]) for path in kinds if "\ufffd" in path}
        for path, kind in sorted(kinds.items()):
            if kind != _DELETED and whole.isdisjoint(map(str, PurePosixPath(path).parents)) and path != HARNESS_VOLUME:
                with suppress(Vanished):
                    self._copy(path, writer, with_contents=path in whole)
        return [path for path, kind in kinds.items() if kind == _DELETED]

    def _copy(self, path: str, writer: "_Writer", *, with_contents: bool = True) -> None:
        def renamed(name: str) -> str:
            return posixpath.join(posixpath.dirname(path), name)[1:]

        if not with_contents:
            with self._received(self._container, path, writer.limit, only_start=True) as received:
                if (first := next(iter(received))).isdir():
                    writer.add(received, first, renamed)
                    return
        with self._received(self._container, path, writer.limit) as received:
            for member in received:
                writer.add(received, member, renamed)

    @contextmanager
    def _received(
        self, container: str, path: str, limit: int, *, only_start: bool = False
    ) -> Iterator[tarfile.TarFile]:
        archives = Archives(self._api, container, self._require_not_stopped)
        try:
            with archives.get(path, limit, only_start=only_start) as file, open_untrusted(file) as received:
                yield received
        except tarfile.TarError as error:
            raise TransferError(f"The container's changes arrived damaged: {printable(str(error))}") from error


class _Writer:
    def __init__(self, output: tarfile.TarFile, limit: int) -> None:
        self.limit = limit
        self._output = output

    def add(self, source: tarfile.TarFile, member: tarfile.TarInfo, renamed: Callable[[str], str]) -> None:
        content = source.extractfile(member) if is_plain_file(member) else None
        if not (name := member_name(member)) or not (content or member.isdir() or member.issym() or member.islnk()):
            return
        member.name, member.pax_headers = renamed(name), {}
        if member.islnk():
            member.linkname = renamed(member_name(tarfile.TarInfo(member.linkname)) or "")
        self._output.addfile(member, content)
        self._output.members.clear()  # type: ignore[attr-defined]
        if self._output.offset > self.limit:
            raise too_large("the container's changes", self.limit)
