"""Creates, finds and removes the containers of sandboxes."""

import math
import time
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound

from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.docker.engine import connect, engine_errors
from pytest_lemans.sandboxes.protocol import Leftover, SandboxSpec

PROCESS_LIMIT = 4096
ROOT = "0"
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
        system = _engine_facts(api)["OSType"]
    except SandboxError as error:
        raise ConfigError(f"{error}\nStart Docker, or choose another backend with --lemans-backend.") from None
    if system != "linux":
        raise ConfigError(f"The Docker engine runs {system} containers. Switch it to Linux containers.")


@cache
def _engine_facts(api: APIClient) -> Mapping[str, Any]:
    with engine_errors("asking the Docker engine about itself"):
        return dict(api.info())


def labels_for(spec: SandboxSpec) -> dict[str, str]:
    return {**spec.labels, _BACKEND_LABEL: "docker"}


def run_container(api: APIClient, name: str, image_id: str, spec: SandboxSpec, network: Mapping[str, Any]) -> None:
    environment, facts = spec.environment, _engine_facts(api)
    limits: dict[str, Any] = {"pids_limit": PROCESS_LIMIT}
    if megabytes := environment.resources.memory:
        limits["mem_limit"] = limits["memswap_limit"] = megabytes * 1024 * 1024
    # An engine drops the other limits where it cannot enforce them, but refuses this one.
    if (cpus := environment.resources.cpus) and facts.get("CpuCfsQuota"):
        limits["nano_cpus"] = round(min(max(cpus, _FEWEST_CPUS), facts["NCPU"]) * 10**9)
    with engine_errors("starting the container"):
        api.create_container(
            image_id,
            name=name,
            # Through a variable, so that `pkill -f` finds no word of the script.
            entrypoint=["bash", "-pc", 'eval "$LEMANS_INIT"'],
            command=["lemans", str(math.ceil(environment.sandbox_ttl)), str(_EXPIRED)],
            environment={"LEMANS_INIT": script("init")},
            user=ROOT,
            healthcheck={"test": ["NONE"]},
            labels=labels_for(spec),
            platform=environment.platform,
            use_config_proxy=False,
            host_config=api.create_host_config(init=False, **limits, **network),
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
                return "The container ran out of memory and stopped. Raise environment.resources.memory."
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
    api = connect()
    with engine_errors("listing containers"):
        containers = api.containers(all=True, filters={"label": f"{_BACKEND_LABEL}=docker"})
    return [
        Leftover(
            name=(container["Names"] or [container["Id"]])[0].lstrip("/"),
            labels={key: value for key, value in container["Labels"].items() if key != _BACKEND_LABEL},
            remove=partial(remove_container, api, container["Id"]),
        )
        for container in containers
    ]
