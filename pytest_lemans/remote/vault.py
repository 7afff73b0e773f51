"""What is kept at Daytona: the orchestrators' snapshot, the vault and the orchestrators."""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import re
import shlex
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_lemans import __version__
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.remote import layout
from pytest_lemans.text import one_line, tail

if TYPE_CHECKING:
    from pytest_lemans.sandboxes.daytona.account import Service
    from pytest_lemans.sandboxes.daytona.machine import Machine

# The orchestrators' snapshot: Python, git, and the harness's dependencies at the versions installed here.

PREFIX = "lemans-remote-"
DISTRIBUTION = "pytest-lemans"
_EXTRAS_OF_TRIALS = ("claude-code", "codex", "mcp", "vertex")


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
    """Everything that the harness needs, directly or not, and the extras that trials use where they are installed."""
    from importlib import metadata

    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    versions: dict[str, str] = {}
    seen = set()
    wanted = [(DISTRIBUTION, extra) for extra in ("", *_EXTRAS_OF_TRIALS)]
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


# Reads and tidies the vault, through a helper sandbox. All that it holds was written in a sandbox, and is hostile.

RUN_LOG = "run.log"
_NAME = re.compile(r"[\w+][\w.+-]*")
_HELPER_TTL = 30 * 60
_COMMAND_TIMEOUT = 120
_LARGEST_LISTING = 256 * 1024**2
_LISTING = "/tmp/lemans-vault-listing"

# One line a run. A manifest travels as text, so that one that is huge or half written spoils no other.
_LISTER = f"""
import json, os
from concurrent.futures import ThreadPoolExecutor

def sizes(folder):
    if os.path.islink(folder) or not os.path.isdir(folder):
        return dict()
    return dict((e.name, e.stat().st_size) for e in os.scandir(folder) if e.is_file(follow_symlinks=False))

def describe(run):
    files, manifest = sizes(run.path), ""
    if {layout.MANIFEST!r} in files:
        with open(os.path.join(run.path, {layout.MANIFEST!r}), encoding="utf-8", errors="replace") as file:
            manifest = file.read(1024 * 1024)
    return json.dumps([run.name, manifest, files, sizes(os.path.join(run.path, {layout.TRIALS!r}))])

runs = [entry for entry in os.scandir({layout.VAULT!r}) if entry.is_dir(follow_symlinks=False)]
with open({_LISTING!r}, "w") as listing, ThreadPoolExecutor(16) as pool:
    for line in pool.map(describe, runs):
        print(line, file=listing)
"""


@dataclass(frozen=True)
class ArchivedRun:
    id: str
    manifest: dict[str, Any]
    """Empty if it is missing or unreadable."""
    files: dict[str, int]
    """Sizes by name."""
    trials: dict[str, int]
    """The sizes of the trials' own archives, by file name."""

    @property
    def status(self) -> str:
        return self.text("status") or "unknown"

    @property
    def finished(self) -> bool:
        return self.status in (layout.SUCCESS, layout.FAILED)

    @property
    def pulled(self) -> bool:
        return bool(self.text("pulled_at"))

    def text(self, key: str) -> str:
        value = self.manifest.get(key)
        return value if isinstance(value, str) else ""


@dataclass(frozen=True)
class Vault:
    runs: dict[str, ArchivedRun] = field(default_factory=dict)
    _helper: Machine | None = None

    def named(self, run_ids: Iterable[str]) -> list[ArchivedRun]:
        wanted = list(dict.fromkeys(run_ids))
        if unknown := [run_id for run_id in wanted if run_id not in self.runs]:
            raise ConfigError(f"the vault has no run {', '.join(unknown)}. See: lemans-remote status --history")
        return [self.runs[run_id] for run_id in wanted]

    @property
    def helper(self) -> Machine:
        assert self._helper is not None, "a vault that holds a run has a helper"
        return self._helper

    def path(self, run: ArchivedRun, name: str = "") -> str:
        return f"{layout.VAULT}/{run.id}/{name}".rstrip("/")

    def mark_pulled(self, run: ArchivedRun) -> None:
        manifest = run.manifest | {"pulled_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, layout.MANIFEST)
            file.write_text(json.dumps(manifest) + "\n")
            self.helper.put(file, self.path(run, layout.MANIFEST))

    def delete(self, run: ArchivedRun) -> None:
        run_checked(self.helper, f"rm -rf -- {shlex.quote(self.path(run))}", f"delete {run.id}")


@contextmanager
def opened(service: Service, options: argparse.Namespace) -> Iterator[Vault]:
    """A vault that does not exist yet is empty. Reading never creates it."""
    volume = service.volume(layout.VOLUME, create=False)
    if volume is None:
        yield Vault()
        return
    helper = service.create(
        require_snapshot(service, options),
        labels={layout.HELPER_LABEL: "1"},
        ttl=_HELPER_TTL,
        auto_delete=0,
        volumes={volume: layout.VAULT},
        progress=lambda note: print(one_line(note), file=sys.stderr),
    )
    try:
        yield Vault(_runs(helper), helper)
    finally:
        try:
            helper.delete()
        except SandboxError as error:
            warn(f"the helper sandbox {helper.id} is left to expire: {error}")


def run_checked(machine: Machine, command: str, purpose: str) -> str:
    """`command` must be safe to repeat."""
    code, output = machine.run_safely(command, _COMMAND_TIMEOUT)
    if code != 0:
        raise SandboxError(f"cannot {purpose} (exit {code}): {tail(output, 500)}")
    return output


def warn(message: str) -> None:
    print(f"lemans-remote: {one_line(message, 1000)}", file=sys.stderr)


def _runs(helper: Machine) -> dict[str, ArchivedRun]:
    run_checked(helper, f"python3 -I -c {shlex.quote(_LISTER)}", "list the vault")
    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "listing")
        helper.get(_LISTING, listing, _LARGEST_LISTING)
        with listing.open() as lines:
            for name, manifest, files, trials in map(json.loads, lines):
                if _NAME.fullmatch(name):
                    archives = {file: size for file, size in sorted(trials.items()) if _is_archive(file)}
                    runs[name] = ArchivedRun(name, _manifest(manifest), files, archives)
    return dict(sorted(runs.items()))


def _is_archive(name: str) -> bool:
    return name.endswith(".tar.gz") and bool(_NAME.fullmatch(name))


def _manifest(text: str) -> dict[str, Any]:
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


# The orchestrators that exist now, as their labels describe them.

STALE = "stale"
# Any other state counts as live, so that one we have never heard of is not deleted.
_STOPPED = frozenset({"stopped", "archived", "archiving", "error", "build_failed"})
_GONE = frozenset({"destroyed", "destroying"})
_LONG_AGO = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Orchestrator:
    machine: Machine

    @property
    def run_id(self) -> str:
        return self.machine.labels.get(layout.RUN_ID_LABEL) or "-"

    @property
    def live(self) -> bool:
        return self.machine.state not in _STOPPED

    @property
    def status(self) -> str:
        status = self.machine.labels.get(layout.STATUS_LABEL) or "unknown"
        return STALE if status == layout.RUNNING and not self.live else status

    @property
    def running(self) -> bool:
        return self.status == layout.RUNNING

    @property
    def started_at(self) -> datetime | None:
        return parsed_time(self.machine.labels.get(layout.STARTED_AT_LABEL, ""))


def orchestrators(service: Service) -> list[Orchestrator]:
    """Newest first."""
    machines = service.find({layout.LABEL: "1"})
    ours = [Orchestrator(each) for each in machines if each.labels.get(layout.LABEL) == "1" and each.state not in _GONE]
    return sorted(ours, key=lambda each: age_order(each.started_at), reverse=True)


def parsed_time(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def age_order(time: datetime | None) -> datetime:
    return time or _LONG_AGO


def shown_time(time: datetime | None) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if time else "-"
