"""Bash for the backends that run commands in containers. It marks their processes, so that a timeout finds them all."""

import shlex
from collections.abc import Mapping

from pytest_lemans.sandboxes.base import shared_script

FIRST_MARK = 1_900_000_001

# Otherwise one command that removes or locks the workdir would fail every later one, the one that mends it included.
_ENTER_WORKDIR = """{{ cd -- {0} 2>/dev/null || {{
    cd /
    [[ -d {0} ]] || {{ mv -f -- {0} {0}.replaced 2>/dev/null; mkdir -p -- {0}; }}
    chmod u+rwx -- {0} && cd -- {0}
}}; }}"""


def functions() -> str:
    """Bash that defines lemans_kill_marked and lemans_count_kills."""
    return shared_script("kill_marked") + shared_script("memory_kills")


def entering(cwd: str | None, *, workdir: str, default: str) -> str:
    """Bash that goes to a command's folder. The workdir is put back if need be, and `default` gives way to `/`."""
    if not cwd:
        return f"{{ cd -P -- {shlex.quote(default)} 2>/dev/null || cd /; }}"
    if cwd == workdir:
        return _ENTER_WORKDIR.format(shlex.quote(cwd))
    start = "" if cwd.startswith("/") else f"cd -- {shlex.quote(default)} && "
    return f"{start}CDPATH= cd -- {shlex.quote(cwd)}"


def invocation(command: str, mark: int, env: Mapping[str, str], enter: str) -> str:
    """Bash that sets lemans_mark and lemans_command, and defines lemans_prepare. `enter` comes from `entering`."""
    if any("\0" in text for text in (command, enter, *env, *env.values())):
        # Bash would drop the byte, and the rest may mean something else.
        command, env, enter = "echo bash: a command cannot hold a NUL byte; exit 126", {}, ":"
    steps = [enter, *(f"export -- {shlex.quote(f'{name}={value}')}" for name, value in env.items())]
    return f"lemans_prepare() {{ {' && '.join(steps)}; }}\nlemans_mark={mark} lemans_command={shlex.quote(command)}"
