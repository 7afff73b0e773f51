"""What `lemans` and `lemans-remote` share: subcommands, and the gem's exit codes."""

import argparse
import os
import shutil
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from pytest_lemans import __version__
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.text import printable

INTERRUPTED = 130

Command = tuple[Callable[[argparse.ArgumentParser], None], Callable[[argparse.Namespace], int]]
"""What declares a subcommand's flags, and what runs it. The docstring of the second is its help."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exits as any other error does, where argparse would exit 2."""
        raise ConfigError(f"{message}\nSee `{self.prog} --help`.")


def execute(
    program: str,
    description: str,
    declare: Callable[[argparse.ArgumentParser], None],
    arguments: Sequence[str] | None,
    *,
    error_status: int = 1,
) -> int:
    words = _with_args_joined(sys.argv[1:] if arguments is None else arguments)
    status = 0
    try:
        epilog = f"`{program} COMMAND --help` explains each command."
        parser = _Parser(prog=program, description=description, epilog=epilog, allow_abbrev=False)
        parser.add_argument("-v", "--version", action="version", version=__version__)
        declare(parser)
        # The shell sets this when it asks for completions, which are printed in place of running the command.
        if "_ARGCOMPLETE" in os.environ:
            import argcomplete

            argcomplete.autocomplete(parser, always_complete_options=False)
        options = parser.parse_args([*words[1:], "--help"] if words[:1] == ["help"] else words)
        if "run" not in options:
            parser.print_help()
            return 0
        if "required_later" in options:
            options.require = [*options.require, *options.required_later]
        status = int(options.run(options))
        sys.stdout.flush()
        return status
    except LemansError as error:
        if os.environ.get("LEMANS_DEBUG") == "1":
            print(printable(traceback.format_exc()), file=sys.stderr)
        print(f"{program}: {printable(str(error))}", file=sys.stderr)
        return error_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status


def print_verdict(text: str) -> None:
    """For a gate, whose exit code must stand even if nobody reads on."""
    with suppress(BrokenPipeError):
        print(text)


def _with_args_joined(arguments: Iterable[str]) -> list[str]:
    """The value of `--args` is itself flags, which argparse would take for our own."""
    rest = iter(arguments)
    return [f"--args={next(rest, '')}" if argument == "--args" else argument for argument in rest]


def add_groups(
    parser: argparse.ArgumentParser, groups: Mapping[str, Mapping[str, Command]]
) -> list[argparse.ArgumentParser]:
    """As `add_commands`, with a heading in the help for each group. The parser's own flags must be there already."""
    commands = {name: command for group in groups.values() for name, command in group.items()}
    usage = parser.format_usage().removeprefix("usage: ").strip()
    added = add_commands(parser, commands, listed=False)
    parser.usage, parser.formatter_class = f"{usage} COMMAND ...", argparse.RawDescriptionHelpFormatter
    column, width = max(map(len, commands)) + 4, max(shutil.get_terminal_size().columns - 4, 40)
    for title, group in groups.items():
        lines = [
            textwrap.fill(
                str(run.__doc__), width, initial_indent=f"  {name}".ljust(column), subsequent_indent=" " * column
            )
            for name, (_, run) in group.items()
        ]
        parser.add_argument_group(title, "\n".join(lines))
    return added


def add_commands(
    parser: argparse.ArgumentParser, commands: Mapping[str, Command], *, listed: bool = True
) -> list[argparse.ArgumentParser]:
    parsers = parser.add_subparsers(title="commands", metavar="COMMAND", help=None if listed else argparse.SUPPRESS)
    added = []
    for name, (declare, run) in commands.items():
        command = parsers.add_parser(
            name,
            help=str(run.__doc__).replace("%", "%%"),
            description=run.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(run=run)
        declare(command)
        added.append(command)
    return added


def add_require(parser: argparse.ArgumentParser, destination: str) -> None:
    """Given before the command or after it, the files end up in `options.require`."""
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


def confirm(question: str) -> bool:
    """No is the default, also when nobody is there to answer."""
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
