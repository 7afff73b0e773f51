"""Show stored trials, one a line or aggregated."""

import argparse
import gc
import os
import sys
from typing import Any

from pytest_lemans.cli.flags import add_all_versions, add_filters, add_runs_directories, runs_directories
from pytest_lemans.errors import ConfigError

_EXAMPLES = """\
examples:
  lemans report runs -A                       a line for each task and model
  lemans report -A model -S score-^cost       best first, and the cheaper of equals
  lemans report --tag rails --format csv > rails.csv"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add_runs_directories(parser)
    add_filters(parser)
    add_all_versions(parser)
    parser.add_argument("--skip-invalid", action="store_true", help="leave out invalid trials, and their spend")
    parser.add_argument(
        "--format", choices=("table", "csv", "json", "markdown"), default="table", help="(default: table)"
    )
    parser.add_argument(
        "-A",
        "--aggregate",
        nargs="?",
        const="task-model",
        metavar="SPEC",
        help="group by any of task, agent, model and variant, joined by - (alone: task-model)",
    )
    parser.add_argument(
        "-S", "--sort", metavar="SPEC", help="columns joined by -; numbers go high to low, names A to Z; ^ reverses one"
    )
    parser.add_argument("--show-features", action="store_true", help="a column for each feature that the tasks share")
    parser.add_argument("--hide-columns", metavar="SPEC", help="columns joined by -; for table and markdown")


def run(options: argparse.Namespace) -> int:
    # Rows hold no cycles, and looking for some in a large store's takes a good part of the time.
    gc.disable()
    try:
        _report(options)
    finally:
        gc.enable()
    return 0


def _report(options: argparse.Namespace) -> None:
    from pytest_lemans.reports.aggregate import aggregate_view, parse_keys
    from pytest_lemans.reports.formats import Report, unreadable_lines
    from pytest_lemans.reports.selection import Filters, read_rows
    from pytest_lemans.reports.table import trial_view
    from pytest_lemans.reports.untried import note_lines, standing_notes
    from pytest_lemans.reports.versions import left_out_lines
    from pytest_lemans.reports.view import View

    keys = None if options.aggregate is None else parse_keys(options.aggregate)
    directories = runs_directories(options)
    filters = Filters(options.task, options.tag, options.model, options.metadata)
    rows, unreadable, left_out = read_rows(
        directories, filters, skip_invalid=options.skip_invalid, all_versions=options.all_versions
    )
    untried = note_lines(standing_notes(directories, [*rows, *left_out], filters.tasks))
    if not rows:
        filtered = options.skip_invalid or options.task or options.tag or options.model or options.metadata
        problem = f"no {'matching ' if filtered else ''}results in {', '.join(map(str, directories))}"
        raise ConfigError("\n".join([problem, *unreadable_lines(unreadable), *untried]))

    view: View[Any] = (
        aggregate_view(rows, keys, options.show_features) if keys else trial_view(rows, options.show_features)
    )
    if options.sort:
        view = view.sorted_by(options.sort)
    if options.hide_columns:
        view = view.hiding(options.hide_columns)
    report = Report(view, rows, unreadable, left_out, untried)

    if options.format == "table":
        sys.stdout.write(report.table(_wants_colour()))
    elif options.format == "markdown":
        sys.stdout.write(report.markdown())
    else:
        sys.stderr.writelines(f"lemans: {note}\n" for note in [*left_out_lines(left_out), *report.notes()])
        sys.stdout.write(report.csv() if options.format == "csv" else report.json())


def _wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
