"""The bash that a trial runs inside its sandbox."""

import shlex
from functools import cache
from pathlib import Path

STAGING = "/lemans"
"""Where files wait on their way in or out. It is gone whenever the agent or a grader runs."""


@cache
def script(name: str) -> str:
    return (Path(__file__).with_name("scripts") / f"{name}.sh").read_text(encoding="utf-8")


def call(name: str, function: str, *arguments: object) -> str:
    """A command that calls one function of a script."""
    return f"{script(name)}\n{function} {shlex.join(map(str, arguments))}\n"
