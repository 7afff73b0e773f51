"""The entry point of `lemans`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_lemans.commandline import add_commands, add_require, execute
from pytest_lemans.results.unfinished import mark_unfinished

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
    words = list(sys.argv[1:] if arguments is None else arguments)
    command = next((word for word in words if word in COMMANDS), None)
    if command == "run" and words[0] != "help":
        _announce(words)
    # To a CI job, 1 from `compare` is a regression.
    return execute("lemans", "Benchmark coding agents.", _declare, words, error_status=2 if command == "compare" else 1)


def _announce(words: Sequence[str]) -> None:
    """Marks the runs directory before a mistyped flag can end the run."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--runs-dir", nargs="?")
    parser.add_argument("--shard", nargs="?", const="")
    parser.add_argument("-h", "--help", "--dry-run", dest="idle", nargs="?", const=True)
    given, _ = parser.parse_known_args(words)
    if not given.idle:
        mark_unfinished(Path(given.runs_dir or "runs").expanduser(), given.shard)


def _declare(parser: argparse.ArgumentParser) -> None:
    add_require(parser, "require")
    for command in add_commands(parser, "pytest_lemans.cli", COMMANDS):
        add_require(command, "required_later")
