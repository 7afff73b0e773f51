"""Asks a container about the engine's disk, which all containers share and the host may not see."""

import re
import shlex

from pytest_lemans.errors import SandboxError
from pytest_lemans.results.room import Room

_ANSWER = re.compile(r"^lemans-room" + r" (\d{1,20})" * 5 + r"\n", re.MULTILINE)


def room_probe(workdir: str) -> str:
    """A line of bash. In an image without `stat` it prints nothing."""
    return f"stat -f -c 'lemans-room %S %b %a %c %d' / {shlex.quote(workdir)} 2>/dev/null\n"


def require_room(answer: str, *, complained: bool) -> str:
    """Returns `answer` without the probe's lines. `complained` says that a command has just reported a full disk."""
    for figures in _ANSWER.findall(answer):
        room = Room.of(*map(int, figures))
        if room.full or (complained and room.low):
            raise SandboxError("The Docker engine's disk was full while the sandbox ran. Make room on it.")
    return _ANSWER.sub("", answer)
