"""What of a resolved Compose file is run. A key that is not listed here is refused, unless the user trusts the file."""

import ipaddress
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_lemans.bench.digests import digest_of, sha256
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import MAIN_SERVICE, Compose, Image
from pytest_lemans.errors import SandboxError, UnsupportedError
from pytest_lemans.results.files import write_atomically
from pytest_lemans.sandboxes.common import PROCESS_LIMIT, cache_folder
from pytest_lemans.sandboxes.docker.compose_file import HOST_LOGS, MAIN_IMAGE, is_inside, name_of, refusal, resolve
from pytest_lemans.sandboxes.docker.engine import connect, is_podman
from pytest_lemans.sandboxes.protocol import SandboxSpec
from pytest_lemans.text import one_line


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_HARMLESS = _words(
    "cap_drop command cpu_shares cpus depends_on entrypoint environment group_add healthcheck init mem_limit "
    "mem_reservation memswap_limit pids_limit read_only restart shm_size stdin_open stop_grace_period stop_signal "
    "tmpfs tty ulimits user working_dir"
)
"""Of a service: they go to Compose as they are."""
_REWORKED = _words(
    "build configs container_name deploy extra_hosts hostname image links network_mode networks platform scale secrets "
    "sysctls volumes volumes_from"
)
_DROPPED = _words(
    "annotations attach develop dns dns_opt dns_search domainname env_file expose label_file labels logging ports "
    "profiles pull_policy"
)
_BUILD_KEYS = _words("args cache_from context dockerfile dockerfile_inline labels no_cache platforms pull tags target")
_DOCKERS_CAPABILITIES = _words(
    "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"
)
"""Those that a container has anyway, and that a file adds back after it has dropped all."""
_RESERVED = ("/tests", "/solution", "/lemans", "/var/lib/lemans")


@dataclass(frozen=True)
class Volume:
    """It lasts as long as the trial."""

    key: str
    source: Path | bytes | None = None
    """What it starts with a copy of. A file is mounted by itself."""
    mode: int | None = None

    @property
    def is_file(self) -> bool:
        return isinstance(self.source, bytes) or (self.source is not None and self.source.is_file())


@dataclass(frozen=True)
class Mounted:
    what: Volume | str
    """Text is a path or a volume of the host's, which only a trusted file can name."""
    target: str
    read_only: bool = False
    no_copy: bool = False


@dataclass
class Namespace:
    """A place on the network, which one service has to itself or shares with others."""

    networks: dict[str, list[str]] = field(default_factory=dict)
    """With its names on each."""
    is_closed: bool = False
    """Whether its file gives it no way out, whatever the policy."""
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Service:
    image: Image
    platform: str | None
    mounts: list[Mounted]
    namespace: str | None
    """None is the host's."""
    settings: dict[str, Any]
    """The rest, in Compose's words."""


@dataclass
class Project:
    services: dict[str, Service]
    namespaces: dict[str, Namespace]

    @property
    def main(self) -> Service:
        return self.services[MAIN_SERVICE]

    def after_main(self) -> set[str]:
        """The services that depend on it, directly or not."""
        found = {MAIN_SERVICE}
        for _ in self.services:
            found |= {name for name, each in self.services.items() if found & {*each.settings.get("depends_on", ())}}
        return found - {MAIN_SERVICE}


_projects: dict[str, Project] = {}


def project_of(spec: SandboxSpec) -> Project:
    """Raises `SandboxError` for a faulty file, and `UnsupportedError` for one that cannot or may not be run."""
    settings = spec.environment
    assert settings.compose
    if is_podman(connect()):
        raise UnsupportedError("the task needs Docker Compose, which runs here on Docker's engine and not on Podman")
    allowed = {name: os.environ.get(name) for name in spec.host_variables}
    key = repr((settings.compose, settings.image, settings.resources, spec.variables, allowed, spec.trusts_compose))
    if key not in _projects:
        config = resolve(settings.compose, spec)
        _projects[key] = _Reader(settings.compose, config, settings.image, trusted=spec.trusts_compose).project()
    return _projects[key]


def overlaps(path: str, folders: Collection[str]) -> bool:
    place = PurePosixPath(path)
    return any(place.is_relative_to(folder) or PurePosixPath(folder).is_relative_to(place) for folder in folders)


class _Reader:
    def __init__(self, compose: Compose, config: Mapping[str, Any], image: Image | None, *, trusted: bool) -> None:
        self._compose = compose
        self._config = config
        self._services: Mapping[str, Mapping[str, Any]] = config["services"]
        self._tasks_image = image
        self._trusted = trusted

    def project(self) -> Project:
        self._only(self._config, {"name", "services", "networks", "volumes", "secrets", "configs"}, "")
        for name in sorted({MAIN_SERVICE, *self._compose.services} - self._services.keys()):
            raise self._fault(f"it starts no service `{name}`, which the task names")
        services = {name: self._service(name, written) for name, written in self._services.items()}
        main = services[MAIN_SERVICE]
        # Harbor has its folders in `main` whether or not the file says so.
        logs = {each.what for name, service in services.items() if name != MAIN_SERVICE for each in service.mounts}
        main.mounts += [
            Mounted(volume, target)
            for target in ("/logs/agent", "/logs/artifacts")
            if (volume := Volume(target, mode=0o777)) in logs and all(each.target != target for each in main.mounts)
        ]
        for each in main.mounts:
            if overlaps(each.target, _RESERVED):
                raise self._unsupported(f"a mount at {each.target} in `main`, where the harness keeps its own files")
        if main.namespace is None:
            raise self._unsupported("the host's network in `main`, where no network policy could hold")
        return Project(services, self._namespaces(services))

    def _service(self, name: str, written: Mapping[str, Any]) -> Service:
        place = f"services.{name}."
        passed = {key: value for key, value in written.items() if key not in _REWORKED | _DROPPED and value is not None}
        passed = {key: value for key, value in passed.items() if not key.startswith("x-")}
        self._only({key: value for key, value in passed.items() if not _is_confined(key, value)}, _HARMLESS, place)
        passed["environment"] = {
            key: value for key, value in passed.get("environment", {}).items() if value is not None
        }
        deploy = written.get("deploy", {})
        resources = deploy.get("resources", {})
        if written.get("scale", 1) != 1 or deploy.get("replicas", 1) != 1:
            raise self._unsupported(f"replicas of the service `{name}`")
        if written.get("gpus") or resources.get("reservations", {}).get("devices"):
            raise self._unsupported(f"a GPU for the service `{name}`")
        for limit, key in (("cpus", "cpus"), ("memory", "mem_limit"), ("pids", "pids_limit")):
            if amount := resources.get("limits", {}).get(limit):
                passed[key] = amount
        passed["pids_limit"] = min(max(passed.get("pids_limit", 0), 0) or PROCESS_LIMIT, PROCESS_LIMIT)
        mounts = {each.target: each for each in self._mounts(name)}
        return Service(self._image(name), written.get("platform"), [*mounts.values()], self._namespace_of(name), passed)

    # Images. The names that a file gives to what it builds are not used, since they would outlast the task.

    def _image(self, name: str) -> Image:
        written, own = self._services[name], self._tasks_image if name == MAIN_SERVICE else None
        if "build" in written:
            return self._built(name, written["build"])
        reference = written.get("image")
        if own and (reference == MAIN_IMAGE or own.dockerfile):
            return own
        if reference == MAIN_IMAGE and name != MAIN_SERVICE:
            return self._image(MAIN_SERVICE)
        if not reference or reference == MAIN_IMAGE:
            raise self._fault(f"the service `{name}` has no image; give it `image` or `build`")
        builders = (
            other for other, each in self._services.items() if "build" in each and each.get("image") == reference
        )
        return self._image(other) if (other := next(builders, None)) else Image(sha256(reference.encode()), reference)

    def _built(self, name: str, build: Mapping[str, Any]) -> Image:
        place = f"services.{name}.build"
        self._only(build, _BUILD_KEYS, f"{place}.")
        if not os.path.isabs(build["context"]):
            raise self._unsupported(f"a remote build context ({place})")
        context = self._own_path(build["context"], f"{place}.context")
        if inline := build.get("dockerfile_inline"):
            dockerfile = cache_folder("dockerfiles") / sha256(inline.encode())
            write_atomically(dockerfile, inline)
        else:
            dockerfile = self._own_path(context / build.get("dockerfile", "Dockerfile"), f"{place}.dockerfile")
            self._own_path(f"{dockerfile}.dockerignore", place)
        self._own_path(context / ".dockerignore", place)
        arguments = tuple(sorted((key, value) for key, value in build.get("args", {}).items() if value is not None))
        folder, target = self._compose.file.parent, build.get("target")
        is_plain = (context, dockerfile) == (folder, folder / "Dockerfile") and not (arguments or target)
        if is_plain and name == MAIN_SERVICE and self._tasks_image:
            return self._tasks_image
        if not dockerfile.is_file():
            raise self._fault(f"{place} names {shown(dockerfile)}, which is missing")
        paths = [os.path.relpath(context, folder), inline or os.path.relpath(dockerfile, folder)]
        # What lies outside the task is in no digest, so its image serves this process only.
        outside = "" if is_inside(self._compose, context) else os.urandom(8).hex()
        digest = sha256(digest_of([self._compose.digest, paths, arguments, target, outside]).encode())
        return Image(digest, None, dockerfile, None if context == dockerfile.parent else context, arguments, target)

    # Mounts. The task's own files are copied, so that nothing on the host is written.

    def _mounts(self, name: str) -> Iterator[Mounted]:
        written, place = self._services[name], f"services.{name}"
        for entry in written.get("volumes_from", ()):
            other, _, mode = entry.partition(":")
            if other not in self._services:
                raise self._unsupported(f"the volumes of a container that is not its own ({place}.volumes_from)")
            yield from (replace(each, read_only=each.read_only or mode == "ro") for each in self._mounts(other))
        for entry in written.get("volumes", ()):
            target = "/" + posixpath.normpath(entry["target"]).lstrip("/")
            if what := self._mountable(name, entry, target):
                no_copy = entry["type"] == "bind" or bool(entry.get("volume", {}).get("nocopy"))
                yield Mounted(what, target, bool(entry.get("read_only")), no_copy)
        for kind, folder in (("secrets", "/run/secrets"), ("configs", "/")):
            for entry in written.get(kind, ()):
                key, defined = f"{kind}.{entry['source']}", self._config[kind][entry["source"]]
                if "file" in defined:
                    source: Path | bytes = self._own_path(defined["file"], key)
                elif "content" in defined:
                    source = defined["content"].encode()
                else:
                    raise self._unsupported(f"{key}, which has neither `file` nor `content`")
                target = posixpath.normpath(posixpath.join(folder, entry.get("target") or entry["source"]))
                yield Mounted(Volume(key, source), target, read_only=True, no_copy=True)

    def _mountable(self, name: str, entry: Mapping[str, Any], target: str) -> Volume | str | None:
        place, kind, source = f"services.{name}.volumes", entry["type"], entry.get("source")
        if kind == "bind" and source and Path(source).parent == HOST_LOGS:
            is_shared = name != MAIN_SERVICE and Path(source).name in ("agent", "artifacts")
            return Volume(f"/logs/{Path(source).name}", mode=0o777) if is_shared else None
        if kind == "bind" and source:
            path = self._own_path(source, place)
            if not is_inside(self._compose, path):
                return str(path)
            # In `main` such a folder only takes the logs out to the host.
            is_for_logs = name == MAIN_SERVICE and target in ("/logs", "/logs/verifier") and not path.is_file()
            return None if is_for_logs else Volume(str(path), path)
        if kind not in ("volume", "tmpfs") or entry.get("volume", {}).get("subpath"):
            raise self._unsupported(
                f"a mount of a volume's part, or of another kind than bind, volume or tmpfs ({place})"
            )
        if kind == "tmpfs" or not source:
            return Volume(f"{name}:{target}", mode=0o1777 if kind == "tmpfs" else None)
        defined = self._config["volumes"][source]
        self._only(defined, {"name", "labels", "driver"}, f"volumes.{source}.")
        if defined.get("external"):
            return str(defined["name"])
        options = defined.get("driver_opts", {})
        if "bind" in options.get("o", "").split(",") and os.path.isabs(options.get("device", "")):
            return str(options["device"])
        if options or defined.get("driver", "local") != "local":
            raise self._unsupported(f"a volume with a driver or options of its own (volumes.{source})")
        return Volume(source)

    # Networks.

    def _namespace_of(self, name: str) -> str | None:
        mode = self._services[name].get("network_mode", "bridge")
        if mode.startswith("service:"):
            return self._namespace_of(mode.removeprefix("service:"))
        if mode in ("bridge", "default", "none"):
            return name
        self._require_trust(f"services.{name}.network_mode")
        if mode != "host":
            raise self._unsupported(f"the network mode `{mode}`")
        return None

    def _namespaces(self, services: Mapping[str, Service]) -> dict[str, Namespace]:
        found = {name: self._namespace(name) for name, service in services.items() if service.namespace == name}
        for name, written in self._services.items():
            names = [(name, alias) for alias in (name, written.get("container_name"), written.get("hostname")) if alias]
            names += [(link.partition(":")[0], link.rpartition(":")[2]) for link in written.get("links", ())]
            for owner, alias in names:
                for aliases in found.get(services[owner].namespace or "", Namespace()).networks.values():
                    aliases.append(alias)
        return found

    def _namespace(self, name: str) -> Namespace:
        written, place = self._services[name], f"services.{name}"
        namespace = Namespace(is_closed=True)
        joined = {} if written.get("network_mode") == "none" else written.get("networks") or {"default": None}
        for network, entry in joined.items():
            defined = self._config.get("networks", {}).get(network) or {}
            self._only(defined, {"name", "driver", "internal", "attachable", "labels", "ipam"}, f"networks.{network}.")
            if defined.get("driver", "bridge") != "bridge":
                self._require_trust(f"networks.{network}.driver")
            if (entry or {}).keys() & {"ipv4_address", "ipv6_address"}:
                raise self._unsupported(f"a fixed address ({place}.networks), which two trials cannot both have")
            if defined.get("external") or defined.get("driver", "bridge") != "bridge":
                raise self._unsupported(f"a network of the host's (networks.{network}), where no policy could hold")
            namespace.networks[network] = list((entry or {}).get("aliases", ()))
            namespace.is_closed &= bool(defined.get("internal"))
        hosts = [re.split("[=:]", entry, maxsplit=1) for entry in written.get("extra_hosts", ())]
        if not all(_is_not_the_host(address) for _, address in hosts):
            self._require_trust(f"{place}.extra_hosts")
        if not all(key.startswith("net.") for key in written.get("sysctls", ())):
            raise self._unsupported(f"kernel settings other than the network's ({place}.sysctls)")
        namespace.settings = {
            "hostname": written.get("hostname"),
            "extra_hosts": [":".join(host) for host in hosts],
            "sysctls": written.get("sysctls"),
        }
        return namespace

    # Refusals.

    def _only(self, written: Mapping[str, Any], allowed: Collection[str], place: str) -> None:
        for key, value in written.items():
            if value and key not in allowed and not key.startswith("x-"):
                self._require_trust(place + key)

    def _own_path(self, path: str | Path, place: str) -> Path:
        if not is_inside(self._compose, path):
            self._require_trust(f"{place}, since {path} leads out of {self._compose.file.parent.name}/")
        return Path(os.path.realpath(path))

    def _require_trust(self, what: str) -> None:
        if not self._trusted:
            raise refusal(self._compose, what)

    def _unsupported(self, need: str) -> UnsupportedError:
        return UnsupportedError(f"{name_of(self._compose)} needs {one_line(need, 300)}")

    def _fault(self, cause: str) -> SandboxError:
        return SandboxError(f"{shown(self._compose.file)}: {one_line(cause, 400)}.")


def _is_confined(key: str, value: Any) -> bool:
    """For the keys that are harmless with some values."""
    match key:
        case "cap_add":
            return {each.upper().removeprefix("CAP_") for each in value} <= _DOCKERS_CAPABILITIES
        case "security_opt":
            return all(re.fullmatch("no-new-privileges([:=]true)?", each) for each in value)
        case "ipc" | "cgroup":
            return bool(value == "private")
    return False


def _is_not_the_host(address: str) -> bool:
    with suppress(ValueError):
        parsed = ipaddress.ip_address(address.strip("[]"))
        return parsed.is_loopback or parsed.is_global
    return False
