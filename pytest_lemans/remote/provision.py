"""Build the orchestrators' snapshot. It is needed once for each version and shape."""

import argparse


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="Delete the snapshot first, and build it anew.")


def run(options: argparse.Namespace) -> int:
    raise NotImplementedError
