"""The entry point of `lemans`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from pytest_lemans import __version__
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.text import printable

# In the order of `lemans --help`. Each is a module here, with `declare(parser)` and `run(options)`.
COMMANDS = (
    "init",
    "tasks",
    "run",
    "restart",
    "report",
    "leaderboard",
    "compare",
    "clobber",
    "regrade",
    "invalidate",
    "cleanup",
    "version",
)
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exits 1, as the gem does, where argparse would exit 2."""
        raise ConfigError(f"{message}\nSee `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        parser = _parser()
        options = parser.parse_args(arguments)
        if "run" not in options:
            parser.print_help()
            return 0
        options.require = [*options.require, *options.required_later]
        status = int(options.run(options))
        sys.stdout.flush()
        return status
    except LemansError as error:
        print(f"lemans: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lemans",
        description="Benchmark coding agents.",
        epilog="`lemans COMMAND --help` explains each command.",
        allow_abbrev=False,
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    _add_require(parser, "require")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"pytest_lemans.cli.{name}")
        command = commands.add_parser(
            name,
            help=str(module.__doc__).replace("%", "%%"),
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.declare(command)
        _add_require(command, "required_later")
        command.set_defaults(run=module.run)
    return parser


def _add_require(parser: argparse.ArgumentParser, destination: str) -> None:
    parser.add_argument(
        "-r",
        "--require",
        dest=destination,
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="load a Python file that registers agents or backends; repeatable",
    )
