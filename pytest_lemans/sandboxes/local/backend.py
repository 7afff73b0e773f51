"""Checks that this machine can run local sandboxes, and starts them."""

import shlex
import sys
from dataclasses import replace
from functools import cached_property

from pytest_lemans.bench.task import FROM_IMAGE, Resources
from pytest_lemans.errors import ConfigError, SandboxError, UnsupportedError
from pytest_lemans.sandboxes.dockerfile import refuse_startup
from pytest_lemans.sandboxes.local.bubblewrap import explain_failure, find_bwrap
from pytest_lemans.sandboxes.local.host import Installed, grant
from pytest_lemans.sandboxes.local.leftovers import scratch_folders
from pytest_lemans.sandboxes.local.sandbox import LocalSandbox
from pytest_lemans.sandboxes.local.system import package_directories
from pytest_lemans.sandboxes.protocol import Granted, Leftover, Sandbox, SandboxSpec
from pytest_lemans.sandboxes.terminal import Terminal, TerminalSpec
from pytest_lemans.text import printable, tail

_UNLIMITED = Resources(None, None, None)
_proven: set[object] = set()


class LocalBackend:
    def check(self, spec: SandboxSpec) -> None:
        _check_system()
        if named := sorted(set(spec.users) - {FROM_IMAGE}):
            raise UnsupportedError(
                f"The local backend has one user, and cannot run commands as {printable(named[0])}. "
                "Use --lemans-backend docker."
            )
        refuse_startup(spec.environment, "local", "ENTRYPOINT", "HEALTHCHECK")
        setting = (find_bwrap(), spec.environment.workdir, spec.writable, spec.host_paths, spec.hidden_paths)
        if setting not in _proven:
            _try_out(spec)
            _proven.add(setting)

    def start(self, spec: SandboxSpec) -> Sandbox:
        _check_system()
        return LocalSandbox(spec)

    def fingerprint(self, spec: SandboxSpec) -> str:
        return self._installed.fingerprint(spec.host_paths, spec.hidden_paths)

    def granted(self, spec: SandboxSpec) -> Granted:
        _check_system()
        return grant(spec.environment.resources)

    def open_terminal(self, sandbox: Sandbox, spec: TerminalSpec) -> Terminal:
        assert isinstance(sandbox, LocalSandbox)
        return sandbox.open_terminal(spec)

    def leftovers(self) -> list[Leftover]:
        return scratch_folders()

    @cached_property
    def _installed(self) -> Installed:
        return Installed()


def _check_system() -> None:
    system: str = sys.platform
    if system != "linux":
        raise ConfigError(
            f"The local backend needs Linux, and this machine runs {system}. "
            "Run the bench in a Linux virtual machine, or choose another backend with --lemans-backend."
        )


def _try_out(spec: SandboxSpec) -> None:
    """Only a real start shows whether the kernel, its security modules and the files' modes allow one."""
    try:
        sandbox = LocalSandbox(replace(spec, environment=replace(spec.environment, resources=_UNLIMITED)))
        try:
            folders = shlex.join(str(path.resolve()) for path in (*package_directories(), *spec.host_paths))
            result = sandbox.exec(f'for folder in {folders}; do ls "$folder/." >/dev/null || exit; done')
        finally:
            sandbox.stop()
    except SandboxError as error:
        raise ConfigError(f"The local backend cannot run here. {explain_failure(str(error))}") from None
    if result.exit_code != 0:
        raise ConfigError(
            f"A local sandbox cannot read a folder that it needs: {printable(tail(result.output))}\n"
            "Make it readable with: chmod -R o+rX FOLDER"
        )
