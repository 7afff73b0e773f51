"""Creates, finds and removes the containers of sandboxes."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound

from pytest_lemans.bench.task import Resources
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.base import asked_for
from pytest_lemans.sandboxes.cores import CoreLease
from pytest_lemans.sandboxes.docker.engine import connect, engine_errors
from pytest_lemans.sandboxes.docker.images import INPUTS_LABEL
from pytest_lemans.sandboxes.docker.network_engine import remove_network
from pytest_lemans.sandboxes.protocol import NOT_ENFORCED, Granted, Leftover, SandboxSpec

PROCESS_LIMIT = 4096
ROOT = "0"
OUT_OF_MEMORY = "The container ran out of memory and stopped. Raise environment.resources.memory."
_MEGABYTE = 2**20
_CORES_REFUSED = re.compile("cpuset|CPUs are not available", re.IGNORECASE)
_BACKEND_LABEL = "lemans.backend"
_EXPIRED = 124
_FEWEST_CPUS = 0.01
_REMOVAL_PATIENCE = 60.0


@cache
def script(name: str) -> str:
    return (Path(__file__).with_name("scripts") / f"{name}.sh").read_text(encoding="utf-8")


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
    return {**spec.labels, _BACKEND_LABEL: "docker"}


def describe_engine() -> str:
    facts = engine_facts(connect())
    return " ".join(str(facts.get(key)) for key in ("Name", "DockerRootDir", "ServerVersion", "KernelVersion"))


def grant(resources: Resources) -> Granted:
    facts = engine_facts(connect())
    cpus = min(max(resources.cpus or 0, _FEWEST_CPUS), facts["NCPU"])
    memory = min(resources.memory or 0, facts["MemTotal"] // _MEGABYTE)
    granted: Granted = {
        "cpus": cpus if facts.get("CpuCfsQuota") or cpus == facts["NCPU"] else NOT_ENFORCED,
        "memory": memory if facts.get("MemoryLimit") else NOT_ENFORCED,
        "storage": NOT_ENFORCED,
    }
    return asked_for(resources, granted)


def lease_cores(api: APIClient, resources: Resources) -> CoreLease:
    """Under a quota alone, `nproc` counts all of the engine's cores, and programs start as many workers."""
    facts = engine_facts(api)
    return CoreLease(range(facts["NCPU"]) if facts.get("CPUSet") else (), math.ceil(resources.cpus or 0))


def run_container(
    api: APIClient, name: str, image_id: str, spec: SandboxSpec, network: Mapping[str, Any], cores: Sequence[int]
) -> None:
    resources, facts = spec.environment.resources, engine_facts(api)
    host = {"pids_limit": PROCESS_LIMIT, **network}
    if resources.memory:
        host["mem_limit"] = host["memswap_limit"] = resources.memory * _MEGABYTE
    # An engine drops the other limits where it cannot enforce them, but refuses this one.
    if resources.cpus and facts.get("CpuCfsQuota"):
        host["nano_cpus"] = round(min(max(resources.cpus, _FEWEST_CPUS), facts["NCPU"]) * 10**9)
    with engine_errors("starting the container"):
        try:
            _run(api, name, image_id, spec, host | {"cpuset_cpus": ",".join(map(str, cores)) or None})
        except APIError as error:
            # An engine that is itself confined to some cores tells how many, and not which.
            if not (cores and _CORES_REFUSED.search(str(error.explanation))):
                raise
            remove_container(api, name)
            _run(api, name, image_id, spec, host)


def _run(api: APIClient, name: str, image_id: str, spec: SandboxSpec, host: Mapping[str, Any]) -> None:
    api.create_container(
        image_id,
        name=name,
        # Through a variable, so that `pkill -f` finds no word of the script.
        entrypoint=["bash", "-pc", 'eval "$LEMANS_INIT"'],
        command=["lemans", str(math.ceil(spec.environment.sandbox_ttl)), str(_EXPIRED)],
        environment={"LEMANS_INIT": script("init")},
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


def cause_of_death(api: APIClient, name: str) -> str | None:
    """None if the container runs."""
    with engine_errors("inspecting the container"):
        try:
            state = api.inspect_container(name)["State"]
            if state["Running"]:
                return None
            if state["ExitCode"] == _EXPIRED:
                return "The container reached the end of its lifetime. Raise environment.sandbox_ttl."
            if state["OOMKilled"]:
                return OUT_OF_MEMORY
        except NotFound:
            return "The container was removed."
    return f"The container stopped with status {state['ExitCode']}."


def remove_container(api: APIClient, name: str) -> None:
    deadline = time.monotonic() + _REMOVAL_PATIENCE
    with engine_errors(f"removing the container {name}"):
        while True:
            try:
                api.remove_container(name, force=True, v=True)
                return
            except NotFound:
                return
            except APIError as error:
                # A conflict means that someone else is removing it.
                if error.status_code != 409 or time.monotonic() > deadline:
                    raise
            time.sleep(0.1)


def find_leftovers() -> list[Leftover]:
    """Networks come last, since one cannot be removed while it is in use."""
    api, ours = connect(), {"label": f"{_BACKEND_LABEL}=docker"}
    with engine_errors("listing containers"):
        containers, networks = api.containers(all=True, filters=ours), api.networks(filters=ours)
    found = [((each["Names"] or [each["Id"]])[0].lstrip("/"), each, remove_container) for each in containers]
    found += [(each["Name"], each, remove_network) for each in networks]
    return [
        Leftover(
            name=name,
            labels={key: value for key, value in each["Labels"].items() if key not in (_BACKEND_LABEL, INPUTS_LABEL)},
            remove=partial(remove, api, each["Id"]),
        )
        for name, each, remove in found
    ]
