"""Keeps pytest out of the folders whose code belongs in a sandbox, or came from one."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import pytest

from pytest_lemans.bench.locate import bench_file, is_task_directory
from pytest_lemans.session.options import node_path

_SANDBOX_FOLDERS = ("verification", "environment")
_TRIAL_ID = re.compile(r"__[A-Za-z0-9]{7}\Z")


def is_sealed(directory: Path) -> bool:
    if is_task_directory(directory):
        return True
    if directory.name in _SANDBOX_FOLDERS and bench_file(directory.parent):
        return True
    # A stored trial holds whatever its sandbox left in $LOGS.
    return bool(_TRIAL_ID.search(directory.name)) and os.path.exists(directory / "result.json")


def sealed_folder_of(path: Path) -> Path | None:
    """The outermost sealed folder that `path` is, or is inside of."""
    return next((folder for folder in (*reversed(path.parents), path) if is_sealed(folder)), None)


class SealedFolder(pytest.Collector):
    """Not a `pytest.Directory`, because pytest imports the conftest.py of each of those."""

    @classmethod
    def at(cls, path: Path, parent: pytest.Collector, **details: Any) -> Self:
        nodeid = node_path(path, parent.config.rootpath)
        return cls.from_parent(parent, name=path.name, path=path, nodeid=nodeid, **details)

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        return ()
