"""The flags that `run` and `restart` share."""

import argparse
import math
import os
from pathlib import Path

from pytest_lemans.commandline import add_require
from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import layout


def declare_launch(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--bench", type=folder, default=".", metavar="DIR", help="The bench's folder. Default: the current one.")
    add("--runs-dir", type=folder, default="runs", metavar="DIR", help="Where trials are stored here. Default: runs.")
    add("--env", action="append", default=[], metavar="NAME", help="Forward this variable too. Repeatable.")
    add("--task-env", action="append", default=[], metavar="NAME", help="Forward it, and let tasks read ${NAME}.")
    add("--max-cost", type=dollars, metavar="USD", help="The budget, which is split among the orchestrators.")
    add("--run-in-band", "--runInBand", action="store_true", help="Share one orchestrator (for each attempt).")
    add("--sync", action="store_true", help="Use one orchestrator, show its log, and bring its trials here.")
    add("--keep", action="store_true", help="Leave the sandbox running after the run.")
    add("--timeout", type=_seconds, default="6h", metavar="TIME", help="Each orchestrator's time. Default: 6h.")
    add("--launch-interval", type=_seconds, default="3", metavar="TIME", help="Between launches. Default: 3s.")
    add_require(parser, "extensions")


def extensions(options: argparse.Namespace) -> dict[str, Path]:
    """By where each lands."""
    files: dict[str, Path] = {}
    # `lemans remote` takes extensions before the command too.
    for file in map(folder, [*getattr(options, "require", ()), *options.extensions]):
        if not file.is_file():
            raise ConfigError(f"{file}: there is no such extension; give the path of a Python file")
        if (first := files.setdefault(f"{layout.REQUIRES}/{file.name}", file)) != file:
            raise ConfigError(f"the extensions {first} and {file} have the same name; rename one")
    return files


def task_variable_arguments(options: argparse.Namespace) -> list[str]:
    """Only the names: the values travel as the orchestrator's own variables."""
    if any("=" in name for name in options.task_env):
        raise ConfigError("--task-env takes a variable's name, without a value: export the variable, then name it")
    if unset := [name for name in options.task_env if name not in os.environ]:
        raise ConfigError(f"--task-env {', '.join(unset)}: not set here; export it first")
    return [f"--env={name}" for name in options.task_env]


def budget_share(total: float | None, part: int, whole: int) -> list[str]:
    """Rounded down, so that the shares never add up to more than the budget."""
    return [] if total is None else [f"--max-cost={math.floor(total * 1e6 * part / whole) / 1e6:.6f}"]


def folder(text: str | Path) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("it is empty: give it a folder")
    return Path(os.path.abspath(os.path.expanduser(text)))


def dollars(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not an amount of US dollars, such as 20")
    return float(text)


def _seconds(text: str) -> float:
    from pytest_lemans.bench.values import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
