"""Run the harness itself in Daytona sandboxes. The same as `lemans-remote`."""

import argparse

from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import main


def declare(parser: argparse.ArgumentParser) -> None:
    main.declare(parser)


def run(options: argparse.Namespace) -> int:
    raise ConfigError(f"name a command: {', '.join(main.COMMANDS)}\nSee `lemans remote --help`.")
