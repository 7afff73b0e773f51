"""The orchestrators' snapshot: Python, git, and the harness's dependencies at the versions installed here."""

from __future__ import annotations

import argparse
import functools
import hashlib
import shlex
import sys
from typing import TYPE_CHECKING

from pytest_lemans import __version__
from pytest_lemans.errors import ConfigError

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.daytona.service import Service

PREFIX = "lemans-remote-"
DISTRIBUTION = "pytest-lemans"
_AGENT_EXTRAS = ("claude-code", "codex")


def snapshot_name(options: argparse.Namespace) -> str:
    digest = hashlib.sha256(f"{dockerfile()}{options.cpus}:{options.memory}:{options.disk}".encode()).hexdigest()
    return f"{PREFIX}{__version__.replace('.', '-').replace('+', '-')}-{digest[:12]}"


def require_snapshot(service: Service, options: argparse.Namespace) -> str:
    name = snapshot_name(options)
    snapshot = service.snapshot(name)
    if snapshot is None or snapshot.state != "active":
        shape = f"--cpus {options.cpus} --memory {options.memory} --disk {options.disk}"
        fault = f"the snapshot {name} is {snapshot.state}" if snapshot else f"there is no snapshot {name} yet"
        raise ConfigError(f"{fault}. Run: lemans-remote provision {shape}")
    return name


@functools.cache
def dockerfile() -> str:
    return (
        f"FROM python:{sys.version_info.major}.{sys.version_info.minor}-slim\n"
        "RUN apt-get update && apt-get install -y --no-install-recommends git curl ca-certificates"
        " && rm -rf /var/lib/apt/lists/*\n"
        f"RUN pip install --no-cache-dir {shlex.join(_pins())}\n"
    )


def _pins() -> list[str]:
    """Everything that the harness needs, directly or not, and its agents' extras where they are installed."""
    from importlib import metadata

    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    versions: dict[str, str] = {}
    seen = set()
    wanted = [(DISTRIBUTION, extra) for extra in ("", *_AGENT_EXTRAS)]
    while wanted:
        name, extra = each = wanted.pop()
        if each in seen:
            continue
        seen.add(each)
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            if name == DISTRIBUTION:
                raise ConfigError(f"{name} is not installed, so its dependencies are unknown; install it") from None
            continue
        versions[name] = distribution.version
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                wanted += [(canonicalize_name(requirement.name), extra) for extra in ("", *requirement.extras)]
    return [f"{name}=={version}" for name, version in sorted(versions.items()) if name != DISTRIBUTION]
