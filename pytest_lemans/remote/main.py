"""The entry point of `lemans-remote`."""

import argparse
from collections.abc import Sequence

from pytest_lemans.commandline import add_commands, execute, positive

# In the order of `lemans-remote --help`. Each is a module here, with `_` for `-`.
COMMANDS = (
    "provision",
    "run",
    "restart",
    "status",
    "logs",
    "pull-runs",
    "drop-orphans",
    "clobber",
    "snapshots",
    "deprovision",
)


def main(arguments: Sequence[str] | None = None) -> int:
    return execute("lemans-remote", "Run the harness itself in Daytona sandboxes.", declare, arguments)


def declare(parser: argparse.ArgumentParser) -> None:
    for command in add_commands(parser, "pytest_lemans.remote", COMMANDS):
        shape = command.add_argument_group("the orchestrators' shape, which picks the snapshot")
        shape.add_argument("--cpus", type=positive, default=2, metavar="N", help="Default: 2.")
        shape.add_argument("--memory", type=positive, default=4, metavar="GIB", help="Default: 4.")
        shape.add_argument("--disk", type=positive, default=10, metavar="GIB", help="Default: 10.")
