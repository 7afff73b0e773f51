"""The commit that a bench was run at."""

import os
import subprocess
from pathlib import Path

from pytest_lemans.results.model import Revision

_DIRTY_MARK = "~!"
_HEAD = "# branch.oid "
_TIMEOUT = 60
# A git hook sets these for its own repository, which need not be the bench's.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def bench_revision(directory: Path) -> Revision:
    """From COMMIT_SHA if that is set, else from git. Both fields are None outside git."""
    if stated := os.environ.get("COMMIT_SHA", "").strip():
        return Revision(commit=stated.removesuffix(_DIRTY_MARK), dirty=stated.endswith(_DIRTY_MARK))
    lines = _git_status(directory).splitlines()
    commit = next((line.removeprefix(_HEAD) for line in lines if line.startswith(_HEAD)), None)
    if commit in (None, "(initial)"):
        return Revision(commit=None, dirty=None)
    return Revision(commit=commit, dirty=any(not line.startswith("# ") for line in lines))


def _git_status(directory: Path) -> str:
    # A downloaded bench brings its own git config, whose fsmonitor is a command.
    git = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false"]
    try:
        status = subprocess.run(
            [*git, "status", "--porcelain=v2", "--branch", "--no-ahead-behind"],
            cwd=directory,
            env={name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return status.stdout.decode(errors="replace")
