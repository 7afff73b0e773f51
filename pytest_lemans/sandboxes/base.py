"""What the built-in backends' sandboxes have in common."""

import posixpath
import shlex
import threading

from pytest_lemans.bench.task import Image
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.protocol import ExecResult, SandboxSpec
from pytest_lemans.text import printable, tail

# git refuses to work in a folder that another user owns.
_PREPARE_FOLDERS = """
workdir={workdir} shared=
if [[ ! -d $workdir ]]; then
    mkdir -p -- "$workdir" || exit
    shared={has_users}
    [[ ! $shared ]] || chmod a+rwx -- "$workdir" || exit
fi
for folder in {writable}; do [[ -d $folder ]] || mkdir -p -- "$folder" || exit; done
if ((!EUID)) && [[ $shared || ! -O $workdir ]] && type -P git >/dev/null; then
    git config --system --add safe.directory "$workdir" || exit
fi
"""


class BaseSandbox:
    def __init__(self, workdir: str) -> None:
        self._workdir = workdir
        self._stopping = threading.RLock()
        self._stopped = False

    def _absolute(self, directory: str) -> str:
        return posixpath.normpath(posixpath.join(self._workdir, directory))

    def _require_not_stopped(self) -> None:
        if self._stopped:
            raise SandboxError("The sandbox was stopped.")


def prepare_folders(workdir: str, spec: SandboxSpec) -> str:
    """A command that makes what an image lacks. A workdir made for a task with users is open to all of them."""
    return _PREPARE_FOLDERS.format(
        workdir=shlex.quote(workdir), has_users="1" if spec.users else "", writable=shlex.join(spec.writable)
    )


def failure_reason(result: ExecResult) -> str:
    if result.timed_out:
        return f"it did not end within {result.duration:.0f} seconds."
    return printable(tail(result.output, 500)) or f"status {result.exit_code}"


def unknown_user(user: str) -> SandboxError:
    return SandboxError(
        f"The sandbox has no user {printable(user)}. Add that user to the image, or name another in the task."
    )


def required_image(spec: SandboxSpec, backend: str) -> Image:
    if spec.environment.image is None:
        raise ConfigError(
            f"The {backend} backend needs an image, and this task has none. "
            "Add environment/Dockerfile to the bench, or set environment.image in bench.yml."
        )
    return spec.environment.image
