"""The services, networks and volumes of a Compose file, for one sandbox.

Each service joins the network namespace of an idle container that is already under the policy, so none runs for a
moment without it.
"""

import io
import json
import os
import re
import secrets
import subprocess
import tarfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

from docker import APIClient
from docker.errors import NotFound
from docker.types import Mount, Ulimit
from docker.utils import version_gte

from pytest_lemans.bench.task import MAIN_SERVICE, Network
from pytest_lemans.errors import SandboxError, UnsupportedError
from pytest_lemans.sandboxes.archive import spool
from pytest_lemans.sandboxes.docker.bridges import create_private_network, remove_network
from pytest_lemans.sandboxes.docker.compose_file import compose_program, replaced
from pytest_lemans.sandboxes.docker.compose_project import Mounted, Namespace, Project, Volume, overlaps, project_of
from pytest_lemans.sandboxes.docker.container import (
    Archives,
    engine_facts,
    labels_for,
    remove_container,
    remove_volume,
    start_container,
)
from pytest_lemans.sandboxes.docker.engine import API_OF_ENGINE_25, connect, engine_errors
from pytest_lemans.sandboxes.docker.images import image_for
from pytest_lemans.sandboxes.docker.network import ContainerNetwork, Peers
from pytest_lemans.sandboxes.docker.shell import KILLED
from pytest_lemans.sandboxes.docker.usage import CpuMeter
from pytest_lemans.sandboxes.protocol import FailedService, SandboxSpec
from pytest_lemans.text import printable, tail

T = TypeVar("T")

_POLL = 0.2
_PROJECT = "com.docker.compose.project"
_FILLING = "/lemans/volumes"
_CLOSED = Network("none")
_LOGGING = {"driver": "json-file", "options": {"max-size": "1m", "max-file": "2"}}
# Compose would fill these in from the user's Docker settings, passwords included.
_NO_PROXIES = {
    spell(f"{kind}_proxy"): "" for kind in ("http", "https", "ftp", "all", "no") for spell in (str.lower, str.upper)
}
_PASSED_TO_MAIN = ("cap_add", "devices", "group_add", "privileged", "security_opt", "runtime")
_TOOLS = re.compile(r"/(s?bin|lib\w*|etc|usr|opt|var/lib/(gems|dpkg))(/.*)?|/(var|home)|/(root|home/[^/]+)(/\..*)?")


def images_of(spec: SandboxSpec) -> dict[str, str]:
    """The id of each service's image."""
    return {name: image_for(spec, each.image, each.platform) for name, each in startable_project(spec).services.items()}


def startable_project(spec: SandboxSpec) -> Project:
    try:
        return project_of(spec)
    except UnsupportedError as error:
        # The file has changed since it was checked, which must not stop the run.
        raise SandboxError(str(error)) from None


class Stack:
    """All that a Compose file adds to one sandbox. `remove` may come from another thread."""

    def __init__(self, spec: SandboxSpec, project: Project) -> None:
        self._api = connect()
        self._spec = spec
        self._project = project
        self._images = images_of(spec)
        self._labels = labels_for(spec)
        self._name = f"lemans-{secrets.token_hex(6)}"
        self._filler = f"{self._name}-volumes"
        self._deadline = time.monotonic() + spec.environment.build_timeout
        mounted = (each.what for service in project.services.values() for each in service.mounts)
        volumes = dict.fromkeys(each for each in mounted if isinstance(each, Volume))
        self._volumes = {volume: f"{self._name}-volume-{number}" for number, volume in enumerate(volumes)}
        self._places: dict[Volume, str] = {}
        networks = dict.fromkeys(name for each in project.namespaces.values() for name in each.networks)
        # A lone service has nobody to talk to.
        self._networks = {
            name: f"{self._name}-network-{number}" for number, name in enumerate(networks) if len(project.services) > 1
        }
        self._namespaces: dict[str, ContainerNetwork] = {}
        self._started: list[str] = []
        self._meters: list[CpuMeter] = []
        self._removing = threading.Lock()
        self._removed = False

    def prepare(self) -> None:
        """Makes the volumes, the networks and the namespaces."""
        with engine_errors("making the volumes"):
            for volume, name in self._volumes.items():
                self._places[volume] = self._api.create_volume(name, labels=self._labels)["Mountpoint"]
        subnets = {name: create_private_network(self._api, name, self._labels) for name in self._networks.values()}
        spaces = self._project.namespaces
        names = dict.fromkeys(name for each in spaces.values() for names in each.networks.values() for name in names)
        for name, namespace in spaces.items():
            own = {self._networks[each] for each in namespace.networks if each in self._networks}
            peers = Peers({each: subnets[each] for each in sorted(own)}, (*names, *map(str, subnets.values())))
            spec = self._spec
            if namespace.is_closed:
                spec = replace(spec, environment=replace(spec.environment, network=_CLOSED), policies=())
            self._namespaces[name] = ContainerNetwork(self._api, spec, self._labels, peers)
        for name, namespace in spaces.items():
            self._hold(name, namespace)
        _at_once(lambda name: self._namespaces[name].attach(self._holder_of(name)), spaces)
        self._fill_volumes()

    def mains_namespace(self) -> ContainerNetwork:
        return self._namespaces[self._project.main.namespace or ""]

    def up(self, names: Collection[str]) -> None:
        """Starts these services, and waits until they and the earlier ones are ready."""
        self._started += names
        if names:
            self._run_compose(names)
        self._meters += [CpuMeter(self._api, self.container_of(name)) for name in names]
        while waiting := [name for name in self._started if not self._is_ready(name)]:
            self._require_time(waiting)
            time.sleep(_POLL)

    def switch(self, policy: Network) -> None:
        spaces = self._project.namespaces
        _at_once(lambda name: self._namespaces[name].switch(_CLOSED if spaces[name].is_closed else policy), spaces)

    def refused_hosts(self) -> list[str]:
        return list(dict.fromkeys(host for each in self._namespaces.values() for host in each.refused_hosts()))

    def failed_services(self) -> dict[str, FailedService]:
        failed = {}
        for name in self._started:
            with engine_errors(f"inspecting the service {name}"):
                try:
                    facts = self._api.inspect_container(self.container_of(name))
                except NotFound:
                    failed[name] = FailedService(f"The service {name} was removed.", None)
                    continue
            state = facts["State"]
            if state["Status"] != "running" and (status := state["ExitCode"]):
                began, ended = (datetime.fromisoformat(state[key]) for key in ("StartedAt", "FinishedAt"))
                from_outside = status == KILLED and not (state["OOMKilled"] and facts["HostConfig"].get("Memory"))
                cause = str(self._failure(name, f"stopped with status {status}"))
                failed[name] = FailedService(cause, None if from_outside else abs((ended - began).total_seconds()))
        return failed

    def cpu_seconds(self) -> float:
        return sum(meter.seconds() or 0 for meter in self._meters)

    def holders(self) -> list[str]:
        return [self._holder_of(name) for name in self._namespaces]

    def container_of(self, service: str) -> str:
        return f"{self._name}-service-{service}"

    def main_config(self, network: Mapping[str, Any], mounts: Collection[Mounted]) -> dict[str, Any]:
        """The task's own resources come before the file's limits."""
        written = self._project.main.settings
        config = {**network, **{key: written[key] for key in _PASSED_TO_MAIN if key in written}}
        config |= {f"{key}_mode": written[key] for key in ("pid", "ipc", "userns") if key in written}
        config |= {key: int(written[key]) for key in ("shm_size", "mem_limit") if key in written}
        if cpus := self._cpus(written):
            config["nano_cpus"] = round(cpus * 10**9)
        limits = {
            key: value if isinstance(value, dict) else {"soft": value, "hard": value}
            for key, value in written.get("ulimits", {}).items()
        }
        return config | {
            "cap_drop": [*network.get("cap_drop", ()), *written.get("cap_drop", ())],
            "devices": [
                each if isinstance(each, str) else f"{each['source']}:{each['target']}:{each['permissions']}"
                for each in written.get("devices", ())
            ],
            "ulimits": [
                Ulimit(name=key, soft=each.get("soft", 0), hard=each.get("hard", 0)) for key, each in limits.items()
            ],
            "environment": written["environment"],
            "mounts": [self._engines_mount(each) for each in mounts],
        }

    def mounts_for_a_grader(self) -> list[Mounted]:
        """What a sealed grader shares: all that `main` cannot write, and the data that a service has too.

        The rest is copied, and so is judged like any other change.
        """
        others = (each for name, each in self._project.services.items() if name != MAIN_SERVICE)
        shared = {each.what for service in others for each in service.mounts}
        mounts, live = sorted(self._project.main.mounts, key=lambda each: each.target), []
        for each in mounts:
            # One within another goes the same way.
            outer = next(other for other in mounts if f"{each.target}/".startswith(f"{other.target}/"))
            if outer.what in shared:
                is_live = not _TOOLS.fullmatch(outer.target)
            else:
                is_live = outer.read_only or isinstance(outer.what, str)
            if is_live and not overlaps(outer.target, self._spec.writable):
                live.append(each)
        return live

    def remove(self) -> None:
        """It never raises. What cannot be removed now keeps its labels, and is found as a leftover."""

        def quietly(remove: Callable[[APIClient, str], None], names: Iterable[str]) -> None:
            def one(name: str) -> None:
                with suppress(SandboxError):
                    remove(self._api, name)

            _at_once(one, names)

        with self._removing:
            if self._removed:
                return
            for network in self._namespaces.values():
                with suppress(SandboxError, OSError):
                    network.close()
            # Compose names a container otherwise while it makes it.
            with suppress(SandboxError), engine_errors("listing containers"):
                found = self._api.containers(all=True, filters={"label": f"{_PROJECT}={self._name}"})
                quietly(remove_container, [each["Id"] for each in found])
            quietly(remove_container, [self._filler, *self.holders()])
            quietly(remove_network, self._networks.values())
            quietly(remove_volume, self._volumes.values())
            self._removed = True

    # Namespaces and volumes.

    def _holder_of(self, namespace: str) -> str:
        return f"{self._name}-network-of-{namespace}"

    def _hold(self, name: str, namespace: Namespace) -> None:
        holder, host = self._holder_of(name), self._namespaces[name].host_config() | namespace.settings
        with engine_errors(f"preparing the network of the service {name}"):
            start_container(self._api, holder, self._images[MAIN_SERVICE], self._spec, host)
            for network, aliases in namespace.networks.items():
                if real := self._networks.get(network):
                    if real == host["network_mode"]:
                        self._api.disconnect_container_from_network(holder, real)
                    self._api.connect_container_to_network(holder, real, aliases=aliases)

    def _fill_volumes(self) -> None:
        def as_copy(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
            entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
            # Their owner on the host means nothing here, so any user may read them, and add to a folder.
            entry.mode = 0o777 if entry.isdir() else 0o755 if entry.mode & 0o100 else 0o644
            return None if entry.isdev() else entry

        filled = {
            volume: name for volume, name in self._volumes.items() if (volume.source, volume.mode) != (None, None)
        }
        if not filled:
            return
        # It never runs: a program of the image could put a link in place of a file, and the engine would mount its end.
        mounts = [Mount(f"{_FILLING}/{name}", name, no_copy=True) for name in filled.values()]
        with engine_errors("filling the volumes"):
            self._api.create_container(
                self._images[MAIN_SERVICE],
                name=self._filler,
                entrypoint=["false"],
                labels=self._labels,
                platform=self._spec.environment.platform,
                use_config_proxy=False,
                host_config=self._api.create_host_config(mounts=mounts, network_mode="none"),
            )
        archives = Archives(self._api, self._filler, lambda: None)
        for volume, name in filled.items():
            with spool() as buffer:
                with tarfile.open(fileobj=buffer, mode="w") as archive:
                    entry = tarfile.TarInfo(f"{name}/file" if volume.is_file else name)
                    if isinstance(volume.source, bytes):
                        entry.size = len(volume.source)
                        archive.addfile(entry, io.BytesIO(volume.source))
                    elif volume.source and volume.source.exists():
                        _add(archive, volume.source, entry.name, as_copy)
                    else:
                        entry.type, entry.mode = tarfile.DIRTYPE, volume.mode or 0o777
                        archive.addfile(entry)
                buffer.seek(0)
                archives.put(buffer, _FILLING)

    def _source(self, mounted: Mounted) -> tuple[Literal["bind", "volume"], str]:
        if isinstance(what := mounted.what, str):
            return "bind" if os.path.isabs(what) else "volume", what
        # Only engines from 26 on mount a part of a volume.
        return ("bind", f"{self._places[what]}/file") if what.is_file else ("volume", self._volumes[what])

    def _engines_mount(self, mounted: Mounted) -> Mount:
        kind, source = self._source(mounted)
        return Mount(mounted.target, source, kind, mounted.read_only, no_copy=mounted.no_copy and kind == "volume")

    def _cpus(self, written: Mapping[str, Any]) -> float:
        facts = engine_facts(self._api)
        return float(min(float(written.get("cpus", 0)), facts["NCPU"])) if facts.get("CpuCfsQuota") else 0

    # The other services.

    def _document(self, names: Collection[str]) -> dict[str, Any]:
        services, volumes = {}, {}
        for name in names:
            service, mounts = self._project.services[name], []
            for each in service.mounts:
                kind, source = self._source(each)
                mounts.append({"type": kind, "source": source, "target": each.target, "read_only": each.read_only})
                if kind == "volume":
                    mounts[-1]["volume"], volumes[source] = {"nocopy": each.no_copy}, {"external": True}
            written, space = service.settings, service.namespace
            proxies = self._namespaces[space].variables() if space else {}
            check = dict(written.get("healthcheck", {}))
            if not version_gte(self._api.api_version, API_OF_ENGINE_25):
                check.pop("start_interval", None)
            services[name] = written | {
                "image": self._images[name],
                "pull_policy": "never",
                "container_name": self.container_of(name),
                "labels": self._labels,
                "logging": _LOGGING,
                "network_mode": f"container:{self._holder_of(space)}" if space else "host",
                "cap_drop": list(dict.fromkeys([*written.get("cap_drop", ()), "NET_RAW"])),
                "cpus": self._cpus(written),
                "environment": _NO_PROXIES | written["environment"] | proxies,
                "depends_on": {key: value for key, value in written.get("depends_on", {}).items() if key in names},
                "volumes": mounts,
                **({"healthcheck": check} if "healthcheck" in written else {}),
            }
        return {"services": services, "volumes": volumes}

    def _run_compose(self, names: Collection[str]) -> None:
        command = [compose_program(), "--ansi=never", f"--project-name={self._name}", f"--env-file={os.devnull}"]
        command += ["--file=-", "up", "--detach", "--no-build"]
        try:
            ran = subprocess.run(
                command,
                input=json.dumps(replaced(self._document(names), "$", "$$")).encode(),
                env={name: value for name, value in os.environ.items() if not name.startswith("COMPOSE_")},
                cwd="/",
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=max(self._deadline - time.monotonic(), 1),
            )
        except subprocess.TimeoutExpired:
            raise self._too_late(names) from None
        if ran.returncode:
            for name in names:
                self._is_ready(name, if_made=True)
            said = ran.stdout.decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(f"Compose could not start the task's services: {printable(tail(said, 1000))}")

    def _is_ready(self, name: str, *, if_made: bool = False) -> bool:
        """Raises for one that has failed."""
        with engine_errors(f"inspecting the service {name}"):
            try:
                state = self._api.inspect_container(self.container_of(name))["State"]
            except NotFound:
                if if_made:
                    return False
                raise
        health = state.get("Health") or {}
        waits = (each.settings.get("depends_on", {}).get(name, {}) for each in self._project.services.values())
        conditions = {each.get("condition") for each in waits}
        if state["Status"] in ("exited", "dead"):
            if state["ExitCode"] or "service_healthy" in conditions:
                raise self._failure(name, f"stopped with status {state['ExitCode']}")
            return True
        if state["Status"] == "running" and health.get("Status") == "unhealthy":
            raise self._failure(name, "is unhealthy", "".join(each["Output"] for each in (health["Log"] or [])[-1:]))
        is_up = state["Status"] == "running" and health.get("Status") != "starting"
        return is_up and "service_completed_successfully" not in conditions

    def _require_time(self, waiting: Collection[str]) -> None:
        if time.monotonic() > self._deadline:
            raise self._too_late(waiting)

    def _too_late(self, waiting: Collection[str]) -> SandboxError:
        return SandboxError(
            f"The services {', '.join(sorted(waiting))} were not all ready after "
            f"{self._spec.environment.build_timeout:g} s. Raise environment.build_timeout_sec."
        )

    def _failure(self, name: str, what: str, more: str = "") -> SandboxError:
        said = ""
        with suppress(SandboxError), engine_errors("reading a log"):
            said = self._api.logs(self.container_of(name), tail=20).decode(errors="replace")
        return SandboxError(f"The service {name} {what}.\n{printable(tail(said + more, 2000))}".strip())


def _add(archive: tarfile.TarFile, source: Path, name: str, change: Callable[..., tarfile.TarInfo | None]) -> None:
    try:
        archive.add(source, name, filter=change)
    except OSError as error:
        raise SandboxError(f"Cannot copy {error.filename or source} for a service: {error.strerror}") from None


def _at_once(work: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, items))
