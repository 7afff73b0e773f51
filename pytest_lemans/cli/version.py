"""Print the version."""

import argparse

from pytest_lemans import __version__


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`lemans -v` and `lemans --version` do the same."


def run(options: argparse.Namespace) -> int:
    print(__version__)
    return 0
