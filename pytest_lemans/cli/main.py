"""The entry point of `lemans`."""

import argparse
from collections.abc import Sequence

from pytest_lemans.commandline import add_commands, add_require, execute

# In the order of `lemans --help`. Each is a module here, with `declare(parser)` and `run(options)`.
COMMANDS = (
    "init",
    "new",
    "tasks",
    "shell",
    "check",
    "doctor",
    "run",
    "restart",
    "report",
    "leaderboard",
    "compare",
    "gate",
    "audit",
    "view",
    "clobber",
    "regrade",
    "invalidate",
    "cleanup",
    "remote",
    "version",
)


def main(arguments: Sequence[str] | None = None) -> int:
    return execute("lemans", "Benchmark coding agents.", _declare, arguments)


def _declare(parser: argparse.ArgumentParser) -> None:
    add_require(parser, "require")
    for command in add_commands(parser, "pytest_lemans.cli", COMMANDS):
        add_require(command, "required_later")
