"""Where a sandbox's workdir is, and whether the harness may treat it as the task's own folder."""

import posixpath
from pathlib import PurePosixPath

from pytest_lemans.bench.task import FROM_IMAGE, EnvironmentSettings
from pytest_lemans.sandboxes.commands import CommandError, run_checked
from pytest_lemans.sandboxes.protocol import HARNESS_DIRECTORIES, Sandbox
from pytest_lemans.text import one_line

_SYSTEM = ("/bin", "/sbin", "/lib", "/lib64", "/etc", "/run", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/local/bin")
_KERNEL = ("/proc", "/sys", "/dev")


def workdir_of(sandbox: Sandbox, environment: EnvironmentSettings) -> str:
    """Asks the sandbox only if the image decides. Call it before an agent has worked there."""
    if environment.workdir != FROM_IMAGE:
        return environment.workdir
    output = run_checked(sandbox, "finding the image's workdir", "pwd -P")
    # An image's BASH_ENV or a missing locale may print first.
    workdir = output.removesuffix("\n").rpartition("\n")[2]
    if not workdir.startswith("/"):
        raise CommandError(f"the image's workdir is not a folder: {one_line(output)}")
    return workdir


def holds_the_system(workdir: str) -> bool:
    """Such a workdir, `/` for one, must never be recorded, reset, walked or given other modes."""
    path = PurePosixPath(posixpath.normpath("/" + workdir.lstrip("/")))
    not_the_tasks = (*_KERNEL, *HARNESS_DIRECTORIES)
    holds = any(PurePosixPath(folder).is_relative_to(path) for folder in (*_SYSTEM, *not_the_tasks))
    return holds or any(map(path.is_relative_to, not_the_tasks))
