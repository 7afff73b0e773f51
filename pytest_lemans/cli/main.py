"""The entry point of `lemans`."""

import argparse
import sys
from collections.abc import Sequence

from pytest_lemans.cli import cleanup
from pytest_lemans.errors import LemansError
from pytest_lemans.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lemans", description="Benchmark coding agents.", allow_abbrev=False)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    cleanup.declare(commands.add_parser("cleanup", help=cleanup.__doc__, allow_abbrev=False))
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except LemansError as error:
        print(f"lemans: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
