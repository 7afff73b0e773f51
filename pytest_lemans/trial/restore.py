"""Keeps the paths of `restore` on the host, out of the agent's reach, and puts them back before grading."""

from typing import Self

from pytest_lemans.bench.task import Task
from pytest_lemans.sandboxes.commands import empty_directories, remove_directories, run_checked
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.sandboxes.transfer import spool
from pytest_lemans.trial.crossing import storage_bytes
from pytest_lemans.trial.shell import STAGING, call

_TIMEOUT = 300


class ProtectedPaths:
    def __init__(self, task: Task) -> None:
        self._paths = [path.rstrip("/") for path in task.verifier.restore]
        self._workdir = task.environment.workdir
        self._limit = storage_bytes(task.environment)
        self._archive = spool()

    def snapshot(self, sandbox: Sandbox) -> None:
        if self._paths:
            self._run(sandbox, empty_directories(STAGING) + call("restore", "set_aside", STAGING, *self._paths))
            sandbox.download(STAGING, self._archive, limit=self._limit)
            self._run(sandbox, remove_directories(STAGING))

    def restore(self, sandbox: Sandbox) -> None:
        """A path that was absent from the snapshot is removed."""
        if self._paths:
            self._run(sandbox, empty_directories(STAGING))
            self._archive.seek(0)
            sandbox.upload(self._archive, STAGING)
            self._run(sandbox, call("restore", "put_back", STAGING) + remove_directories(STAGING))

    def _run(self, sandbox: Sandbox, command: str) -> None:
        run_checked(sandbox, "copying the paths of `restore`", command, timeout=_TIMEOUT, cwd=self._workdir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()
