"""Shell commands that work in any sandbox."""

import shlex
from collections.abc import Mapping

from pytest_lemans.errors import LemansError
from pytest_lemans.sandboxes.protocol import DEFAULT_TIMEOUT, Sandbox
from pytest_lemans.text import tail

# The ceiling keeps a repository above the workdir from making git skip the patch's paths.
APPLY_PATCH = 'GIT_CEILING_DIRECTORIES="${PWD%/*}" git apply --binary --whitespace=nowarn'


class CommandError(LemansError):
    """A command that had to succeed did not. The sandbox itself still works."""


def run_checked(
    sandbox: Sandbox,
    purpose: str,
    command: str,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
) -> str:
    """The output of `command`. If it fails, the error starts with `purpose`."""
    ran = sandbox.exec(command, timeout=timeout, env=env, cwd=cwd)
    if ran.exit_code != 0:
        ending = f"timed out after {timeout:g} s" if ran.timed_out else f"failed with status {ran.exit_code}"
        raise CommandError(f"{purpose} {ending}\n{tail(ran.output)}".strip())
    return ran.output


def empty_directories(*directories: str) -> str:
    """A command that leaves each a real, empty folder. A link in its place is removed, not followed."""
    return f"""
for directory in {shlex.join(directories)}; do
    if [[ -L $directory || -e $directory && ! -d $directory ]]; then rm -f -- "$directory" || exit; fi
    [[ -d $directory ]] || mkdir -p -- "$directory" || exit
    [[ -r $directory && -w $directory && -x $directory ]] || chmod u+rwx -- "$directory" || exit
    shopt -s dotglob nullglob
    entries=("$directory"/*)
    if ((${{#entries[@]}})) && ! rm -rf -- "${{entries[@]}}" 2>/dev/null; then
        # Some are locked, or there are too many for one command line.
        chmod -R u+rwX -- "$directory"
        entries=("$directory"/*)
        printf '%s\\0' "${{entries[@]}}" | xargs -0 rm -rf -- || exit
    fi
done
"""


def remove_directories(*directories: str) -> str:
    """A command that removes each folder or, where the backend keeps it mounted, empties it."""
    return f"{empty_directories(*directories)}rmdir -- {shlex.join(directories)} 2>/dev/null || true\n"
