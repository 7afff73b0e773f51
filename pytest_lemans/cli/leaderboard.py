"""Rank agents, models and variants, with 95% intervals."""

import argparse
import sys

from pytest_lemans.cli.flags import add_all_versions, add_filters, add_runs_directories, runs_directories
from pytest_lemans.errors import ConfigError

_EPILOG = """\
Each task weighs the same. A higher rank need not be a real lead: `lemans compare` tests that.

examples:
  lemans leaderboard runs --tag rails --format markdown
  lemans leaderboard --by task          the tasks and checks that every model passes, or none"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add_runs_directories(parser)
    add_filters(parser)
    add_all_versions(parser)
    parser.add_argument("--by", choices=("model", "task"), default="model", help="what a row is (default: model)")
    parser.add_argument("-k", type=int, help="the k of pass@k and pass^k (default: the usual number of attempts)")
    parser.add_argument(
        "--format", choices=("table", "csv", "json", "markdown"), default="table", help="(default: table)"
    )


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.reports.selection import Filters
    from pytest_lemans.reports.statistics import pages
    from pytest_lemans.reports.statistics.cautions import cautions
    from pytest_lemans.reports.statistics.leaderboard import Leaderboard, leaderboard
    from pytest_lemans.reports.statistics.tasks import task_board
    from pytest_lemans.reports.statistics.trials import read_trials
    from pytest_lemans.reports.untried import note_lines, standing_notes

    if options.k is not None and options.k < 1:
        raise ConfigError(f"-k {options.k} is not a number of attempts; give 1 or more")
    if options.k and options.by == "task":
        raise ConfigError("--by task shows no pass@k; leave out -k")
    directories = runs_directories(options)
    filters = Filters(options.task, options.tag, options.model, options.metadata)
    trials, unreadable = read_trials(directories, filters, all_versions=options.all_versions)
    if not trials:
        filtered = options.task or options.tag or options.model or options.metadata
        problem = f"no {'matching ' if filtered else ''}results in {', '.join(map(str, directories))}"
        raise ConfigError("; ".join([problem, *cautions({}, (), unreadable)]))
    board = task_board(trials, unreadable) if options.by == "task" else leaderboard(trials, unreadable, options.k)
    board.warnings.extend(note_lines(standing_notes(directories, (trial.row for trial in trials), filters.tasks)))
    if options.format == "json":
        print(pages.as_json(board))
    elif options.format == "csv":
        print(pages.as_csv(board), end="")
        for warning in board.warnings:
            print(f"warning: {warning}", file=sys.stderr)
    else:
        page = pages.leaderboard_page(board) if isinstance(board, Leaderboard) else pages.task_page(board)
        print(page.show(markdown=options.format == "markdown"))
    return 0
