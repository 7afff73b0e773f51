"""Bash for the backends that mark a command's processes, so that a timeout finds them all."""

import shlex
from collections.abc import Mapping
from functools import cache
from pathlib import Path

FIRST_MARK = 1_900_000_001


@cache
def killer() -> str:
    """Bash that defines lemans_kill_marked."""
    return (Path(__file__).with_name("scripts") / "kill_marked.sh").read_text(encoding="utf-8")


def invocation(command: str, mark: int, env: Mapping[str, str], cwd: str | None) -> str:
    """Bash that sets lemans_mark and lemans_command, and defines lemans_prepare."""
    if any("\0" in text for text in (command, cwd or "", *env, *env.values())):
        # Bash would drop the byte, and the rest may mean something else.
        command, env, cwd = "echo bash: a command cannot hold a NUL byte; exit 126", {}, None
    steps = [f"CDPATH= cd -- {shlex.quote(cwd)}"] if cwd else []
    steps += [f"export -- {shlex.quote(f'{name}={value}')}" for name, value in env.items()]
    return (
        f"lemans_prepare() {{ {' && '.join(steps) or ':'}; }}\nlemans_mark={mark} lemans_command={shlex.quote(command)}"
    )
