"""An image's ENTRYPOINT and HEALTHCHECK. Both run as ordinary commands, since process 1 is the harness's."""

import itertools
import shlex
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_lemans.bench.task import FROM_IMAGE
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.base import failure_reason, shared_script
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, Sandbox, SandboxSpec

HANDOVER_PATIENCE = 30
_LONGEST_PAUSE = 1.0
_DOCKERS_SHELL = ("/bin/sh", "-c")
_DOCKERS_INTERVAL = _DOCKERS_TIMEOUT = 30
_DOCKERS_RETRIES = 3


def start_up(sandbox: Sandbox, config: Mapping[str, Any], spec: SandboxSpec) -> None:
    """`config` holds the image's settings, as a Docker engine records them."""
    shell = list(config.get("Shell") or _DOCKERS_SHELL)
    if entrypoint := config.get("Entrypoint"):
        # Written in shell form, it drops the command, so there is no handover to wait for.
        in_shell_form = entrypoint[:-1] == shell and not any(use in entrypoint[-1] for use in ("$@", "$0", "$*"))
        _run_entrypoint(sandbox, entrypoint, 1 if in_shell_form else HANDOVER_PATIENCE, spec)
    check = config.get("Healthcheck") or {}
    kind, *words = check.get("Test") or ["NONE"]
    if kind != "NONE":
        _await_health(sandbox, shlex.join([*shell, *words] if kind == "CMD-SHELL" else words), check, spec)


def _run_entrypoint(sandbox: Sandbox, entrypoint: Sequence[str], patience: int, spec: SandboxSpec) -> None:
    command = f"entrypoint=({shlex.join(entrypoint)}) patience={patience}\n{shared_script('entrypoint')}"
    ran = sandbox.exec(command, timeout=patience + DEFAULT_TIMEOUT, env=spec.variables, user=FROM_IMAGE)
    if ran.exit_code != 0:
        raise SandboxError(f"The image's ENTRYPOINT failed: {failure_reason(ran)}")


def _await_health(sandbox: Sandbox, command: str, check: Mapping[str, Any], spec: SandboxSpec) -> None:
    """Asks more often than Docker would, and gives up no sooner, unless the build's time limit says so."""
    interval, timeout, start_period = (check.get(key, 0) / 1e9 for key in ("Interval", "Timeout", "StartPeriod"))
    interval, retries = interval or _DOCKERS_INTERVAL, check.get("Retries") or _DOCKERS_RETRIES
    began = time.monotonic()
    for attempt in itertools.count(1):
        asked = time.monotonic() - began
        ran = sandbox.exec(command, timeout=timeout or _DOCKERS_TIMEOUT, env=spec.variables, user=FROM_IMAGE)
        if ran.exit_code == 0:
            return
        if (
            attempt >= retries and asked >= start_period + retries * interval
        ) or asked >= spec.environment.build_timeout:
            raise SandboxError(f"The image's HEALTHCHECK still fails after {asked:.0f} s: {failure_reason(ran)}")
        time.sleep(min(interval, _LONGEST_PAUSE))
