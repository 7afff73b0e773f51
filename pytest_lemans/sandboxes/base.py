"""What the built-in backends' sandboxes have in common."""

import os
import posixpath
import shlex
import threading
from functools import cache
from pathlib import Path

from pytest_lemans.bench.task import Image, Resources
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.sandboxes.protocol import ExecResult, Granted, SandboxSpec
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


def asked_for(resources: Resources, granted: Granted) -> Granted:
    return {name: amount for name, amount in granted.items() if getattr(resources, name)}


def cache_folder(name: str) -> Path:
    """Made if it is missing. Raises OSError if it cannot be."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pytest-lemans", name)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@cache
def shared_script(name: str) -> str:
    return (Path(__file__).with_name("scripts") / f"{name}.sh").read_text(encoding="utf-8")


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
