"""Dependencies without an image: `lemans-build.sh` fills /environment once, and sandboxes get it read-only."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from pytest_lemans.bench.task import BUILD_SCRIPT, Resources
from pytest_lemans.errors import SandboxError, UnsupportedError
from pytest_lemans.results.files import locked
from pytest_lemans.sandboxes.archive import pack_for_build, spool
from pytest_lemans.sandboxes.common import CommandError, cache_folder, run_checked
from pytest_lemans.sandboxes.local.sandbox import LocalSandbox, remove_tree
from pytest_lemans.sandboxes.protocol import SandboxSpec, SharedFolder

_CONTEXT = "/tmp/context"
# How each toolchain tells its own folder. A script can name only these, so it chooses nothing else of the host's.
_TOOLCHAINS = {
    "cargo": ("rustc", "--print", "sysroot"),
    "go": ("go", "env", "GOROOT"),
    "node": ("node", "-p", "path.resolve(process.execPath, '../..')"),
    "ruby": ("ruby", "-e", "print RbConfig::CONFIG['prefix']"),
}
_NEEDS = re.compile(rb"^# needs: (\w+)$", re.MULTILINE)


def with_toolchain(spec: SandboxSpec, program: str) -> SandboxSpec:
    """Shows it even where a version manager has put it in a home folder. Raises `UnsupportedError` if there is none."""
    if program not in _TOOLCHAINS or any(shutil.which(program, path=f"{path}/bin:{path}") for path in spec.host_paths):
        return spec
    folder = _toolchain(program)
    return replace(spec, host_paths=(*spec.host_paths, folder)) if folder else spec


@cache
def _toolchain(program: str) -> Path | None:
    """None for one of the system's, which every sandbox has."""
    try:
        # From the root folder, where no project's file chooses a version to download.
        said = subprocess.run(_TOOLCHAINS[program], cwd="/", capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise UnsupportedError(
            f"the local backend needs {program} on this machine; install it, or use docker"
        ) from None
    folder = Path(said.strip()).resolve()
    if folder.is_relative_to("/usr") and folder.name != "go":
        return None
    # A prefix such as ~/.local holds much else.
    if not re.search(rf"\d|{program}|rust", folder.name):
        raise UnsupportedError(f"{program} shares {folder} with other things; to show that, pass --lemans-host-path")
    return folder


def prepared(spec: SandboxSpec) -> SandboxSpec:
    script = spec.environment.image and spec.environment.image.build_script
    for program in _NEEDS.findall(script.read_bytes()) if script else ():
        spec = with_toolchain(spec, program.decode())
    return spec


class Builds:
    def __init__(self) -> None:
        self._failed: dict[str, str] = {}

    def folder_for(self, spec: SandboxSpec) -> SharedFolder | None:
        """Builds it if need be. `spec` is `prepared`."""
        image = spec.environment.image
        if not image or not image.build_script:
            return None
        made_with = [image.digest, spec.environment.workdir, sys.base_prefix, sys.version, *map(str, spec.host_paths)]
        name = hashlib.sha256(ascii(made_with).encode()).hexdigest()[:32]
        try:
            folder = cache_folder("environments") / name
            if not folder.is_dir():
                with locked(folder.with_suffix(".lock"), create=True):
                    self._once(name, folder, lambda draft: _build(spec, image.build_script or Path(), draft))
        except OSError as error:
            raise SandboxError(f"the environment cannot be kept in the cache: {error}. Set XDG_CACHE_HOME") from error
        return SharedFolder(folder)

    def _once(self, name: str, folder: Path, build: Callable[[Path], None]) -> None:
        if name in self._failed:
            raise SandboxError(self._failed[name])
        if folder.is_dir():
            return
        draft = folder.with_suffix(".draft")
        try:
            if draft.exists():
                remove_tree(draft)
            build(draft)
            draft.rename(folder)
        except CommandError as error:
            self._failed[name] = str(error)
            raise SandboxError(str(error)) from error
        finally:
            if draft.exists():
                remove_tree(draft)


def _build(spec: SandboxSpec, script: Path, folder: Path) -> None:
    environment = replace(spec.environment, resources=Resources(None, None, None))
    spec.progress(f"building the environment {script.parent.name}")
    bare = replace(spec, environment=environment, shared=None, network_of=None)
    sandbox = LocalSandbox(bare, SharedFolder(folder, writable=True))
    try:
        # As for Docker, a link brings no content.
        found = (Path(parent, name) for parent, _, names in os.walk(script.parent) for name in names)
        with spool() as archive:
            pack_for_build({str(path.relative_to(script.parent)): path for path in found}, archive)
            sandbox.upload(archive, _CONTEXT)
        timeout = environment.build_timeout
        run_checked(sandbox, f"building with {script}", f"bash {BUILD_SCRIPT}", timeout=timeout, cwd=_CONTEXT)
    finally:
        sandbox.stop()
