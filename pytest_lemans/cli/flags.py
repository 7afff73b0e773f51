"""Flags that several commands share."""

import argparse
from pathlib import Path

from pytest_lemans.errors import ConfigError

DEFAULT_RUNS = Path("runs")


def add_runs_directory(parser: argparse.ArgumentParser) -> None:
    """`[RUNS_DIR]`, and `--runs-dir` as its other spelling."""
    parser.add_argument("runs", nargs="?", type=Path, metavar="RUNS_DIR", help="where trials are stored (./runs)")
    parser.add_argument("--runs-dir", type=Path, metavar="DIR", help="the same as RUNS_DIR")


def runs_directory(options: argparse.Namespace) -> Path:
    if options.runs and options.runs_dir and options.runs != options.runs_dir:
        raise ConfigError(f"both {options.runs} and --runs-dir {options.runs_dir} were given; name one folder")
    return Path(options.runs or options.runs_dir or DEFAULT_RUNS)


def add_runs_directories(parser: argparse.ArgumentParser) -> None:
    """For a command that reads several stores as one."""
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUNS_DIR", help="where trials are stored (./runs)")
    parser.add_argument(
        "--runs-dir", action="append", default=[], type=Path, metavar="DIR", help="a further RUNS_DIR; repeatable"
    )


def runs_directories(options: argparse.Namespace) -> list[Path]:
    return [*options.runs, *options.runs_dir] or [DEFAULT_RUNS]


def add_all_versions(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all-versions", action="store_true", help="also show trials of older files or settings, as rows of their own"
    )


def add_filters(parser: argparse.ArgumentParser) -> None:
    for flag, metavar, meaning in (
        ("--task", "NAME", "only this task"),
        ("--tag", "TAG", "only tasks with this tag"),
        ("--model", "MODEL", "only this model, by full id or short name"),
        ("--metadata", "KEY:VALUE", "only tasks with this metadata (every pair must match)"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{meaning}; repeatable")
