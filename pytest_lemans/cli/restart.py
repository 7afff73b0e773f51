"""Continue stored trials as new ones, without paying again for what they did."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.cli.front import add_plugin_flags, add_session_flags, plugin_arguments, run_session
from pytest_lemans.errors import ConfigError

if TYPE_CHECKING:
    from pytest_lemans.bench.task import Bench
    from pytest_lemans.results.store import StoredTrial
    from pytest_lemans.session.grid import CellSpec

_FURTHER_OPTIONS = ("isolation", "host_path", "retries", "max_cost")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trials", nargs="+", metavar="RUN", help="A trial's id or directory.")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--recover",
        dest="mode",
        action="store_const",
        const="recover",
        help="Go on with the interrupted step's conversation and partial work.",
    )
    modes.add_argument(
        "--reverify",
        dest="mode",
        action="store_const",
        const="reverify",
        help="Grade the last graded step again with today's tests, then go on.",
    )
    parser.add_argument("--allow-scored", action="store_true", help="Restart a trial even though it has a grade.")
    add_session_flags(parser)
    add_plugin_flags(parser, _FURTHER_OPTIONS)
    parser.epilog = (
        "Without --recover or --reverify, a multistep trial keeps the steps that it had left behind\n"
        "and runs the rest afresh. The stored trial is never changed.\n\n"
        "examples:\n"
        "  lemans restart fix-cart__Qw3rT7a --recover\n"
        "  lemans restart runs/my-model/fix-cart__* --reverify"
    )


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.trial.restart import find_sources

    sources = find_sources(options.trials, Path(options.runs_dir).expanduser())
    arguments = plugin_arguments(options, _FURTHER_OPTIONS)
    return run_session(options, arguments, cells=lambda bench: _cells(bench, sources, options))


def _cells(bench: Bench, sources: list[StoredTrial], options: argparse.Namespace) -> list[CellSpec]:
    from pytest_lemans.session.grid import CellSpec
    from pytest_lemans.trial.restart import plan_restart, task_as_it_was_run

    cells, refusals = [], []
    for source in sources:
        result = source.result
        try:
            task = task_as_it_was_run(
                bench, result, agent=options.agent, backend=options.backend, max_output_tokens=options.max_output_tokens
            )
            restart = plan_restart(source, task, options.mode, allow_scored=options.allow_scored)
        except ConfigError as error:
            refusals.append(f"{result.trial}: {error}")
        else:
            cells.append(CellSpec(task, result.model, result.index or 1, result.trial, restart))
    if refusals:
        raise ConfigError("\n  ".join(["nothing was restarted:", *refusals]))
    return cells
