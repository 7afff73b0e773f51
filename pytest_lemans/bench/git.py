"""Runs this machine's git. Every pytest run that names a bench imports this, so it uses only the standard library."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from pytest_lemans.errors import ConfigError

# A git hook sets these for its own repository.
_OF_A_HOOK = dict.fromkeys(("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"))
# A downloaded bench brings its own git config, whose fsmonitor is a command.
_SETTINGS = ("-c", "core.fsmonitor=false")


def run_git(
    folder: Path,
    *arguments: str,
    stdin: bytes = b"",
    variables: Mapping[str, str | None] | None = None,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """In the repository around `folder`. None in `variables` unsets one. Raises `ConfigError` without git."""
    merged = {**os.environ, **_OF_A_HOOK, **(variables or {})}
    environment = {name: value for name, value in merged.items() if value is not None}
    command = ["git", "-C", str(folder), *_SETTINGS, *arguments]
    try:
        return subprocess.run(command, input=stdin, capture_output=True, env=environment, timeout=timeout)
    except OSError as error:
        raise ConfigError(f"cannot run git: {error.strerror}; install it") from None
