"""Flags that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.bench.fetch import bench_at
from pytest_lemans.errors import ConfigError
from pytest_lemans.session.options import DECLARED, at_once, flag, flag_settings, unprefixed

if TYPE_CHECKING:
    from pytest_lemans.bench.task import Bench
    from pytest_lemans.session.plan import CellSpec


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
        "--all-versions", action="store_true", help="also show trials of older files or settings, apart from the newest"
    )


def add_filters(parser: argparse.ArgumentParser) -> None:
    for name, metavar, meaning in (
        ("--task", "NAME", "only this task"),
        ("--tag", "TAG", "only tasks with this tag"),
        ("--model", "MODEL", "only this model, by full id or short name"),
        ("--metadata", "KEY:VALUE", "only tasks with this metadata (every pair must match)"),
    ):
        parser.add_argument(name, action="append", default=[], metavar=metavar, help=f"{meaning}; repeatable")


# What the commands that run trials share: flags, and a pytest session with the gem's display and exit codes.

SESSION_OPTIONS = ("runs_dir", "backend", "max_output_tokens", "agent", "env", "no_proof")
_SHORT_FLAGS = {"attempts": ["-k"]}


def add_session_flags(parser: argparse.ArgumentParser) -> None:
    add_bench_flag(parser)
    add_concurrency_flag(parser)
    add_plugin_flags(parser, SESSION_OPTIONS)
    parser.set_defaults(runs_dir="runs")


def add_bench_flag(parser: argparse.ArgumentParser, default: str | None = ".") -> None:
    parser.add_argument("--bench", default=default, metavar="DIR", help="The bench: a folder (.), or git+URL.")
    add_plugin_flags(parser, ["registry"])


def add_concurrency_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--concurrency", type=int, default=4, metavar="N", help="Trials at a time. Default: 4.")


def add_plugin_flags(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    for name, kind, metavar, description in DECLARED:
        if name in names:
            spellings = [*_SHORT_FLAGS.get(name, ()), flag(name, "--")]
            parser.add_argument(*spellings, default=None, help=unprefixed(description), **flag_settings(kind, metavar))


def plugin_arguments(options: argparse.Namespace, names: Collection[str]) -> list[str]:
    """Those of the named flags that were given, as pytest spells them."""
    arguments = []
    for name in names:
        value = getattr(options, name)
        if value is True:
            arguments.append(flag(name))
        elif value is not None:
            arguments += [f"{flag(name)}={each}" for each in (value if isinstance(value, list) else [value])]
    return arguments


def bench_path(options: argparse.Namespace) -> Path:
    if options.bench == "":
        raise ConfigError("--bench is empty: give it the bench's folder")
    return bench_at(options.bench or ".", registry=options.registry)


def run_session(
    options: argparse.Namespace, pytest_arguments: list[str], *, cells: Callable[[Bench], list[CellSpec]] | None = None
) -> int:
    """Passes on `-r` and the flags of `add_session_flags` by itself. With `cells`, the grid is exactly those."""
    arguments = [*at_once(options.concurrency), *plugin_arguments(options, (*SESSION_OPTIONS, "require"))]
    from pytest_lemans.session.embedded import run_and_report

    return run_and_report(bench_path(options), [*arguments, *pytest_arguments], cells).status
