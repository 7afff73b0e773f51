"""A sandbox with the services of a Compose file beside it.

Compose starts those services. `main` is an ordinary sandbox, which gets what the file says of it.
"""

import base64
import json
import re
import shlex
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any, Literal

from docker import APIClient
from docker.errors import APIError

from miniswen.output import OutputBuffer
from pytest_lemans.bench.task import MAIN_SERVICE, Network
from pytest_lemans.sandboxes.archive import repack
from pytest_lemans.sandboxes.docker.compose_project import Mounted
from pytest_lemans.sandboxes.docker.compose_stack import Stack, startable_project
from pytest_lemans.sandboxes.docker.container import (
    Archives,
)
from pytest_lemans.sandboxes.docker.engine import FRAME_HEADER, engine_errors, socket_of
from pytest_lemans.sandboxes.docker.network import ContainerNetwork
from pytest_lemans.sandboxes.docker.sandbox import DockerSandbox
from pytest_lemans.sandboxes.protocol import TIMEOUT_EXIT_CODE, ExecResult, FailedService, SandboxSpec
from pytest_lemans.sandboxes.relay import Serve, receive_exactly

_POLL = 0.2
_IDLE = re.compile(r"((/bin/)?(ba)?sh -c )?'?(sleep infinity|tail -f /dev/null)'?")
_UNITS = {"h": 3600e9, "m": 60e9, "s": 1e9, "ms": 1e6, "µs": 1e3, "us": 1e3, "ns": 1}


class ComposeSandbox(DockerSandbox):
    """One that runs no entry point starts no services. On another's network, it has that one's."""

    def __init__(self, spec: SandboxSpec) -> None:
        project = startable_project(spec)
        self._written = project.main.settings
        platform = project.main.platform or spec.environment.platform
        spec = replace(spec, environment=replace(spec.environment, image=project.main.image, platform=platform))
        self._live: tuple[str, ...] = ()
        self._stack: Stack | None = None
        self._is_up = False
        if isinstance(beside := spec.network_of, MainNetwork):
            mounts = beside.stack.mounts_for_a_grader()
            self._live = tuple(each.target for each in mounts)
            super().__init__(replace(spec, network_of=MainNetwork(beside.stack, mounts)))
        elif not spec.environment.runs_entrypoint:
            super().__init__(spec)
        else:
            self._stack = Stack(spec, project)
            try:
                later = project.after_main()
                self._stack.prepare()
                self._stack.up(project.services.keys() - later - {MAIN_SERVICE})
                super().__init__(replace(spec, network_of=MainNetwork(self._stack, project.main.mounts)))
                self._is_up = True
                self._stack.up(later)
            except BaseException:
                self.stop() if self._is_up else self._stack.remove()
                raise

    def service(self, name: str) -> "RunningService":
        assert self._stack
        return RunningService(self._api, self._stack.container_of(name), self._require_not_stopped)

    def failed_services(self) -> dict[str, FailedService]:
        return self._stack.failed_services() if self._stack and not self._stopped else {}

    def live_folders(self) -> tuple[str, ...]:
        return self._live

    def cpu_seconds(self) -> float | None:
        own = super().cpu_seconds()
        return own + self._stack.cpu_seconds() if self._stack and own is not None else own

    def stop(self) -> None:
        super().stop()
        if self._stack:
            self._stack.remove()

    def _mortal_containers(self) -> list[str]:
        return [*super()._mortal_containers(), *(self._stack.holders() if self._stack else ())]

    def _read_image_config(self) -> Mapping[str, Any]:
        """As if the image itself said what the file says."""
        config, written = dict(super()._read_image_config()), self._written
        for key, name in (("user", "User"), ("working_dir", "WorkingDir"), ("entrypoint", "Entrypoint")):
            if key in written:
                config[name] = written[key]
        if (command := written.get("command")) and not _IDLE.fullmatch(shlex.join(command)):
            whole = shlex.join([*(config.get("Entrypoint") or ()), *command])
            config["Entrypoint"] = [*(config.get("Shell") or ("/bin/sh", "-c")), f"exec {whole}"]
        if check := written.get("healthcheck"):
            given = {"Test": ["NONE"] if check.get("disable") else check.get("test"), "Retries": check.get("retries")}
            for key, name in (("interval", "Interval"), ("timeout", "Timeout"), ("start_period", "StartPeriod")):
                given[name] = sum(
                    float(n) * _UNITS[unit] for n, unit in re.findall(r"([\d.]+)(\D+)", check.get(key, ""))
                )
            config["Healthcheck"] = (config.get("Healthcheck") or {}) | {k: v for k, v in given.items() if v}
        return config


class MainNetwork(ContainerNetwork):
    """That of `main`, for a sandbox that joins it with `mounts`. Its policy is every service's."""

    def __init__(self, stack: Stack, mounts: Collection[Mounted]) -> None:
        self.stack = stack
        self._mounts = mounts
        self._inner = stack.mains_namespace()

    def guest_config(self) -> dict[str, Any]:
        return self.stack.main_config(self._inner.guest_config(), self._mounts)

    def switch(self, policy: Network) -> None:
        self.stack.switch(policy)

    def variables(self) -> dict[str, str]:
        return self._inner.variables()

    def refused_hosts(self) -> list[str]:
        return self.stack.refused_hosts()

    def listen(self, serve: Serve) -> int:
        return self._inner.listen(serve)


# Commands and files of a service, through the engine, since its image may have no tool but `sh`.

_FOLDER, _LINK, _NOT_A_FILE = 1 << 31, 1 << 27, 0x8F280000
"""Bits of a file's mode, as Go has them."""


class RunningService:
    def __init__(self, api: APIClient, container: str, require_not_stopped: Callable[[], None]) -> None:
        self._api = api
        self._container = container
        self._archives = Archives(api, container, require_not_stopped)

    def exec(self, command: str, *, timeout: float, user: str | None) -> ExecResult:
        began, output = time.monotonic(), OutputBuffer()
        with engine_errors("running a command in a service"):
            try:
                created = self._api.exec_create(self._container, ["sh", "-c", command], user=user or "")["Id"]
                stream: Any = self._api.exec_start(created, socket=True)
            except APIError as error:
                if self._api.inspect_container(self._container)["State"]["Status"] == "running":
                    return ExecResult(126, str(error.explanation), time.monotonic() - began)
                return ExecResult(126, "the service has stopped", time.monotonic() - began)
            connection = socket_of(stream)
            try:
                while (left := began + timeout - time.monotonic()) > 0:
                    connection.settimeout(left)
                    with suppress(TimeoutError):
                        if len(header := receive_exactly(connection, FRAME_HEADER.size)) == FRAME_HEADER.size:
                            output.write(receive_exactly(connection, FRAME_HEADER.unpack(header)[1]))
                        elif (state := self._api.exec_inspect(created))["Running"]:
                            time.sleep(_POLL)
                        else:
                            return ExecResult(state["ExitCode"], output.text(), time.monotonic() - began)
            finally:
                stream._response.close()
                connection.close()
        return ExecResult(TIMEOUT_EXIT_CODE, output.text(), time.monotonic() - began, timed_out=True)

    def download(self, path: str, archive: IO[bytes], *, limit: int) -> Literal["folder", "file", "link", "missing"]:
        with engine_errors(f"looking for {path} in a service"):
            self._api.inspect_container(self._container)
            url = f"{self._api.base_url}/v{self._api.api_version}/containers/{self._container}/archive"
            reply = self._api.head(url, params={"path": path}, timeout=self._api.timeout)
            if reply.status_code == 404:
                return "missing"
            reply.raise_for_status()
        mode = json.loads(base64.b64decode(reply.headers["X-Docker-Container-Path-Stat"]))["mode"]
        if mode & _NOT_A_FILE and not mode & _FOLDER:
            return "link" if mode & _LINK else "missing"
        with self._archives.get(f"{path}/." if mode & _FOLDER else path, limit) as received:
            repack(received, archive, path, limit)
        return "folder" if mode & _FOLDER else "file"
