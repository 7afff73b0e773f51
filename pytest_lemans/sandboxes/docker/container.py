"""A sandbox's container, its files and its disk."""

import math
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.types import Mount
from requests import Response

from pytest_lemans.bench.task import Resources
from pytest_lemans.errors import ConfigError, SandboxError, TransferError
from pytest_lemans.results.files import Room
from pytest_lemans.sandboxes.archive import MEGABYTE, spool, too_large
from pytest_lemans.sandboxes.common import (
    FAULT_STATUSES,
    PROCESS_LIMIT,
    CoreLease,
    asked_for,
    bash_script,
    granted_storage,
)
from pytest_lemans.sandboxes.docker.bridges import remove_network
from pytest_lemans.sandboxes.docker.engine import connect, engine_errors
from pytest_lemans.sandboxes.docker.images import INPUTS_LABEL
from pytest_lemans.sandboxes.leftovers import BACKEND, TRIAL
from pytest_lemans.sandboxes.protocol import (
    INSTALL_DIRECTORY,
    NOT_ENFORCED,
    DiskFull,
    Fate,
    Granted,
    Leftover,
    Machine,
    SandboxSpec,
)
from pytest_lemans.text import printable, tail

ROOT = "0"
HARNESS_VOLUME = "/var/lib/lemans"
OUT_OF_MEMORY = "The container ran out of memory and stopped. Raise environment.resources.memory."
_CORES_REFUSED = re.compile("cpuset|CPUs are not available", re.IGNORECASE)
_EXPIRED = 124
_FEWEST_CPUS = 0.01
_FIRST_SIGNAL, _LARGEST_POWER = 40, 15
"""See scripts/init.sh."""
_REMOVAL_PATIENCE = 60.0


def check_engine() -> None:
    api = connect()
    try:
        with engine_errors("reaching the Docker engine"):
            api.ping()
        system = engine_facts(api)["OSType"]
    except SandboxError as error:
        raise ConfigError(f"{error}\nStart Docker, or choose another backend with --lemans-backend.") from None
    if system != "linux":
        raise ConfigError(f"The Docker engine runs {system} containers. Switch it to Linux containers.")


@cache
def engine_facts(api: APIClient) -> Mapping[str, Any]:
    with engine_errors("asking the Docker engine about itself"):
        return dict(api.info())


def labels_for(spec: SandboxSpec) -> dict[str, str]:
    return {**spec.labels, BACKEND: "docker"}


def describe_engine() -> str:
    facts = engine_facts(connect())
    return " ".join(str(facts.get(key)) for key in ("Name", "DockerRootDir", "ServerVersion", "KernelVersion"))


def grant(resources: Resources) -> Granted:
    facts = engine_facts(connect())
    cpus = min(max(resources.cpus or 0, _FEWEST_CPUS), facts["NCPU"])
    memory = min(resources.memory or 0, facts["MemTotal"] // MEGABYTE)
    granted: Granted = {
        "cpus": cpus if facts.get("CpuCfsQuota") or cpus == facts["NCPU"] else NOT_ENFORCED,
        "memory": memory if facts.get("MemoryLimit") else NOT_ENFORCED,
        "storage": granted_storage(resources, engine_disk(connect())),
    }
    return asked_for(resources, granted)


def engine_machine() -> Machine:
    facts = engine_facts(connect())
    return Machine(facts["NCPU"], facts["MemTotal"] // MEGABYTE, _is_this_machine(facts))


def _is_this_machine(facts: Mapping[str, Any]) -> bool:
    here = os.uname()
    return (facts.get("Name"), facts.get("KernelVersion")) == (here.nodename, here.release)


def engine_disk(api: APIClient) -> Path:
    """Where the engine keeps its containers, or a path that does not exist if that is on another machine."""
    facts = engine_facts(api)
    return Path(facts["DockerRootDir"] if _is_this_machine(facts) else "/dev/null/elsewhere")


def size_of(api: APIClient, name: str) -> int:
    """The bytes of a container's own layer."""
    with engine_errors("measuring the container"):
        url = f"{api.base_url}/v{api.api_version}/containers/{name}/json"
        (reply := api.get(url, params={"size": "1"}, timeout=_TIMEOUT)).raise_for_status()
        return max(int(reply.json().get("SizeRw") or 0), 0)


def lease_cores(api: APIClient, resources: Resources) -> CoreLease:
    """Under a quota alone, `nproc` counts all of the engine's cores, and programs start as many workers."""
    facts = engine_facts(api)
    return CoreLease(range(facts["NCPU"]) if facts.get("CPUSet") else (), math.ceil(resources.cpus or 0))


def run_container(
    api: APIClient, name: str, image_id: str, spec: SandboxSpec, network: Mapping[str, Any], cores: Sequence[int]
) -> bool:
    """Returns whether it is kept to `cores`."""
    resources, facts = spec.environment.resources, engine_facts(api)
    # In a volume, the harness's own files are no part of the container's changes.
    mounts = [Mount(HARNESS_VOLUME, None, no_copy=True)]
    if shared := spec.shared:
        # It outlasts the trial that fills it.
        labels = {key: value for key, value in labels_for(spec).items() if key != TRIAL}
        volume = f"lemans-{shared.path.name}"
        mounts.append(Mount(INSTALL_DIRECTORY, volume, read_only=not shared.writable, no_copy=True, labels=labels))
    host = {"pids_limit": PROCESS_LIMIT, **network, "mounts": [*mounts, *network.get("mounts", ())]}
    if resources.memory:
        host["mem_limit"] = host["memswap_limit"] = resources.memory * MEGABYTE
    # An engine drops the other limits where it cannot enforce them, but refuses this one.
    if resources.cpus and facts.get("CpuCfsQuota"):
        host["nano_cpus"] = round(min(max(resources.cpus, _FEWEST_CPUS), facts["NCPU"]) * 10**9)
    with engine_errors("starting the container"):
        try:
            start_container(api, name, image_id, spec, host | {"cpuset_cpus": ",".join(map(str, cores)) or None})
        except APIError as error:
            # An engine that is itself confined to some cores tells how many, and not which.
            if not (cores and _CORES_REFUSED.search(str(error.explanation))):
                raise
            remove_container(api, name)
            start_container(api, name, image_id, spec, host)
            return False
    return bool(cores)


def start_container(api: APIClient, name: str, image_id: str, spec: SandboxSpec, host: Mapping[str, Any]) -> None:
    """Besides the host's settings, `host` may have the container's `environment`, `hostname` and `network_disabled`."""
    host = dict(host)
    variables, hostname = host.pop("environment", {}), host.pop("hostname", None)
    network_disabled = host.pop("network_disabled", False)
    api.create_container(
        image_id,
        name=name,
        # Through a variable, so that `pkill -f` finds no word of the script.
        entrypoint=["bash", "-pc", 'eval "$LEMANS_INIT"'],
        command=["lemans", str(math.ceil(spec.environment.sandbox_ttl)), str(_EXPIRED)],
        environment={**variables, "LEMANS_INIT": bash_script(__file__, "init")},
        hostname=hostname,
        network_disabled=network_disabled,
        user=ROOT,
        healthcheck={"test": ["NONE"]},
        labels=labels_for(spec),
        platform=spec.environment.platform,
        use_config_proxy=False,
        host_config=api.create_host_config(init=False, **host),
    )
    try:
        api.start(name)
    except APIError as error:
        if '"bash"' in str(error.explanation):
            raise SandboxError("The image has no bash on its PATH. Install bash in the image.") from error
        raise


def lengthen_life(api: APIClient, names: Sequence[str], seconds: float) -> int:
    """Of containers from `start_container`. Returns the seconds that each got: `seconds`, rounded up.

    A signal needs no new process, and works whatever has become of the container's files.
    """
    power = min(max(math.ceil(math.log2(seconds)), 0), _LARGEST_POWER)
    with engine_errors("prolonging the container's life"):
        for name in names:
            api.kill(name, _FIRST_SIGNAL + power)
    return 1 << power


def inspect_fate(api: APIClient, name: str) -> Fate:
    """It has a cause unless the container runs."""
    with engine_errors("inspecting the container"):
        try:
            facts = api.inspect_container(name)
        except NotFound:
            return Fate("failed", "The container was removed.")
    state, status = facts["State"], facts["State"]["ExitCode"]
    if state["Running"]:
        return Fate("failed" if state["Paused"] else "running")
    if status == _EXPIRED:
        return Fate("failed", "The container reached the end of its lifetime. Raise environment.sandbox_ttl.")
    if state["OOMKilled"]:
        # Without a limit of its own, it was the machine that ran out.
        return Fate("wrecked" if facts["HostConfig"].get("Memory") else "failed", OUT_OF_MEMORY)
    return Fate("wrecked" if status in FAULT_STATUSES else "killed", f"The container stopped with status {status}.")


def cause_of_death(api: APIClient, name: str) -> str | None:
    """None if the container runs."""
    return inspect_fate(api, name).cause or None


def remove_container(api: APIClient, name: str) -> None:
    _remove(f"the container {name}", partial(api.remove_container, name, force=True, v=True))


def remove_volume(api: APIClient, name: str) -> None:
    _remove(f"the volume {name}", partial(api.remove_volume, name))


def _remove(what: str, remove: Callable[[], object]) -> None:
    deadline = time.monotonic() + _REMOVAL_PATIENCE
    with engine_errors(f"removing {what}"):
        while True:
            try:
                remove()
                return
            except NotFound:
                return
            except APIError as error:
                # A conflict means that someone else is removing it, or the container that uses it.
                if error.status_code != 409 or time.monotonic() > deadline:
                    raise
            time.sleep(0.1)


def find_leftovers() -> list[Leftover]:
    """Networks and volumes come last, since one cannot be removed while it is in use."""
    api, ours = connect(), {"label": f"{BACKEND}=docker"}
    with engine_errors("listing containers"):
        containers, networks = api.containers(all=True, filters=ours), api.networks(filters=ours)
        volumes = api.volumes(filters=ours)["Volumes"] or ()
    found = [((each["Names"] or [each["Id"]])[0].lstrip("/"), each, remove_container) for each in containers]
    found += [(each["Name"], each, remove_network) for each in networks]
    found += [(each["Name"], each | {"Id": each["Name"]}, remove_volume) for each in volumes]
    return [
        Leftover(
            name=name,
            labels={key: value for key, value in each["Labels"].items() if key not in (BACKEND, INPUTS_LABEL)},
            remove=partial(remove, api, each["Id"]),
        )
        for name, each, remove in found
    ]


# Tar files into and out of a container through the engine, so that the image needs no tar.

_TIMEOUT = 600.0
_CHUNK = 65536
# The engine's archive also holds the folder itself, and its name before every other.
_ENGINE_OVERHEAD = 65536


class Vanished(TransferError):
    """What was to be copied is not there."""


class Archives:
    """The SDK's own calls have no deadline, and cannot abandon a download, during which the container is locked."""

    def __init__(self, api: APIClient, container: str, require_not_stopped: Callable[[], None]) -> None:
        self._api = api
        self._url = f"{api.base_url}/v{api.api_version}/containers/{container}/archive"
        self._require_not_stopped = require_not_stopped

    def put(self, archive: IO[bytes], directory: str) -> None:
        """Owners are kept."""
        failure = f"Cannot copy files into {directory}"
        chunks = self._in_time(iter(lambda: archive.read(_CHUNK), b""), failure)
        with engine_errors(f"copying files into {directory}"):
            response = self._api.put(self._url, params={"path": directory}, data=chunks, timeout=_TIMEOUT)
            _require_success(response, failure)

    @contextmanager
    def get(self, path: str, limit: int, *, only_start: bool = False) -> Iterator[IO[bytes]]:
        """As the engine packs it: under its own name, or with `/.` at its end, its contents."""
        failure = f"Cannot copy {path.removesuffix('/.')}"
        with spool() as received:
            with (
                engine_errors(f"copying {path}"),
                self._api.get(
                    self._url,
                    params={"path": os.fsencode(path)},
                    headers={"Accept-Encoding": "identity"},
                    stream=True,
                    timeout=_TIMEOUT,
                ) as response,
            ):
                _require_success(response, failure)
                for chunk in self._in_time(response.iter_content(_CHUNK), failure):
                    received.write(chunk)
                    if only_start and received.tell() >= _CHUNK:
                        break
                    if received.tell() > limit + _ENGINE_OVERHEAD:
                        raise too_large(path.removesuffix("/."), limit)
            received.seek(0)
            yield received

    def _in_time(self, chunks: Iterator[bytes], failure: str) -> Iterator[bytes]:
        deadline = time.monotonic() + _TIMEOUT
        for chunk in chunks:
            self._require_not_stopped()
            if time.monotonic() > deadline:
                raise TransferError(f"{failure}: it took over {_TIMEOUT:.0f} seconds.")
            yield chunk


def _require_success(response: Response, failure: str) -> None:
    if not response.ok:
        error = Vanished if response.status_code == 404 else TransferError
        raise error(f"{failure}: {printable(tail(response.text, 500))}")


# Asks a container about the engine's disk, which all containers share and the host may not see.

_ANSWER = re.compile(r"^lemans-room" + r" (\d{1,20})" * 5 + r"\n", re.MULTILINE)


def room_probe(workdir: str) -> str:
    """A line of bash. In an image without `stat` it prints nothing."""
    return f"stat -f -c 'lemans-room %S %b %a %c %d' / {shlex.quote(workdir)} 2>/dev/null\n"


def require_room(answer: str, *, complained: bool) -> str:
    """Returns `answer` without the probe's lines. `complained` says that a command has just reported a full disk."""
    for figures in _ANSWER.findall(answer):
        room = Room.of(*map(int, figures))
        if room.full or (complained and room.low):
            raise DiskFull("The Docker engine's disk was full while the sandbox ran. Make room on it.")
    return _ANSWER.sub("", answer)
