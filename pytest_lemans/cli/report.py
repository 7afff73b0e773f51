"""The commands that read stored trials."""

import argparse
import gc
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytest_lemans.cli.flags import DEFAULT_RUNS, add_all_versions, add_filters, add_runs_directories, runs_directories
from pytest_lemans.commandline import print_verdict
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import listed

_REPORT_EPILOG = """\
It exits 1 when no trial matches. A trial that is in several folders counts once.

In a table, - is a missing value, ? an unknown cost and $0.5+? a cost that is known in part.
pass@3 counts the tasks that one of three attempts solved.

With -A, `score` is solved / scored. `credit`, `cost`, `steps` and `tokens` are averaged within each
task and then over tasks, and `time` is the median of the tasks' means. Different agents, variants
and versions are never pooled.

The JSON has `format`, `rows` (the CSV's fields), `summary` (as in summary.json), `warnings` and
`unreadable`.

examples:
  lemans report runs -A                       a line for each task and model
  lemans report -A model -S score-^cost       best first, and the cheaper of equals
  lemans report --tag rails --format csv > rails.csv"""


def declare_report(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _REPORT_EPILOG
    add_runs_directories(parser)
    add_filters(parser)
    add_all_versions(parser)
    parser.add_argument("--skip-invalid", action="store_true", help="leave out invalid trials, and their spend")
    parser.add_argument(
        "--format",
        choices=("table", "csv", "json", "markdown", "swebench"),
        default="table",
        help="how to print it; swebench is a predictions file (default: table)",
    )
    parser.add_argument(
        "-A",
        "--aggregate",
        nargs="?",
        const="task-model",
        metavar="SPEC",
        help="group by any of task, agent, model and variant, joined by - (alone: task-model); put RUNS_DIR first",
    )
    parser.add_argument(
        "-S", "--sort", metavar="SPEC", help="columns joined by -; numbers go high to low, names A to Z; ^ reverses one"
    )
    parser.add_argument("--show-features", action="store_true", help="a column for each feature that the tasks share")
    parser.add_argument("--hide-columns", metavar="SPEC", help="columns joined by -; for table and markdown")


def report_command(options: argparse.Namespace) -> int:
    """Show stored trials, one a line or aggregated."""
    # Rows hold no cycles, and looking for some in a large store's takes a good part of the time.
    gc.disable()
    try:
        return _report(options)
    finally:
        gc.enable()


def _report(options: argparse.Namespace) -> int:
    from pytest_lemans.reports.layout import View
    from pytest_lemans.reports.rows import Filters, left_out_lines, read_rows
    from pytest_lemans.reports.run_files import note_lines, standing_notes
    from pytest_lemans.reports.tables import Report, aggregate_view, parse_keys, trial_view, unreadable_lines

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

    if options.format == "swebench":
        from pytest_lemans.reports.predictions import predictions

        lines, missing = predictions(rows, directories, filters)
        gaps = [*unreadable_lines(unreadable), *untried]
        gaps += [f"these tasks have no scored trial with a patch: {listed(missing, most=20)}"] if missing else []
        sys.stdout.write(lines)
        sys.stderr.writelines(f"lemans: {gap}\n" for gap in gaps)
        return int(bool(gaps))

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
    return 0


def _wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


_LEADERBOARD_EPILOG = """\
Each task weighs the same. A higher rank need not be a real lead: `lemans compare` tests that.

examples:
  lemans leaderboard runs --tag rails --format markdown
  lemans leaderboard --by task          the tasks and checks that every model passes, or none"""


def declare_leaderboard(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _LEADERBOARD_EPILOG
    add_runs_directories(parser)
    add_filters(parser)
    add_all_versions(parser)
    parser.add_argument("--by", choices=("model", "task"), default="model", help="what to rank (default: model)")
    parser.add_argument("-k", type=int, help="the k of pass@k and pass^k (default: the usual number of attempts)")
    parser.add_argument(
        "--format",
        choices=("table", "csv", "json", "markdown"),
        default="table",
        help="how to print it (default: table)",
    )


def leaderboard_command(options: argparse.Namespace) -> int:
    """Rank agents, models and variants, with 95% intervals."""
    from pytest_lemans.reports.rows import Filters
    from pytest_lemans.reports.run_files import note_lines, standing_notes
    from pytest_lemans.reports.statistics import pages
    from pytest_lemans.reports.statistics.leaderboard import Leaderboard, cautions, leaderboard, read_trials, task_board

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


_COMPARE_EPILOG = """\
A side is a runs directory, or a model, variant or agent in --runs-dir. Join names
with + and put a directory first with : to say more, as in old-runs:gpt-5.4+with-notes.
With --all-versions, NAME~1 is the version before the newest.

examples:
  lemans compare gpt-5.4 claude-sonnet-5-5
  lemans compare main-runs branch-runs --fail-on-regression --margin 0.05"""


def declare_compare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _COMPARE_EPILOG
    parser.add_argument("a", metavar="A", help="the baseline")
    parser.add_argument("b", metavar="B", help="the candidate")
    parser.add_argument(
        "--runs-dir",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="where to find a model or a variant (./runs); repeatable",
    )
    add_filters(parser)
    add_all_versions(parser)
    parser.add_argument(
        "--format", choices=("table", "json", "markdown"), default="table", help="how to print it (default: table)"
    )
    parser.add_argument(
        "--fail-on-regression",
        action="store_true",
        help="exit 1 if B solves these tasks less often, beyond chance; 3 if the evidence is not whole",
    )
    parser.add_argument(
        "--margin", type=float, metavar="RATE", help="the fall in solve rate that is tolerated, 0 to 1 (default: 0)"
    )
    parser.add_argument(
        "--max-invalid",
        type=float,
        metavar="RATE",
        help="the share of a side's trials that may be invalid (default: 0)",
    )


def compare_command(options: argparse.Namespace) -> int:
    """Say whether B really beats A, on the tasks that both took."""
    from pytest_lemans.reports.rows import Filters
    from pytest_lemans.reports.statistics import pages
    from pytest_lemans.reports.statistics.compare import compare, find_side, regression_gate

    for flag, rate in (("--margin", options.margin), ("--max-invalid", options.max_invalid)):
        if rate is not None and not options.fail_on_regression:
            raise ConfigError(f"{flag} has no effect by itself; add --fail-on-regression")
        if not 0 <= (rate or 0) < 1:
            raise ConfigError(f"{flag} {rate:g} is not a rate from 0 to below 1; write 0.05 for five points")
    filters = Filters(options.task, options.tag, options.model, options.metadata)
    runs = options.runs_dir or [DEFAULT_RUNS]
    a, b = (find_side(name, runs, filters, all_versions=options.all_versions) for name in (options.a, options.b))
    for side in (a, b):
        # To a gate, a run that stored nothing is missing evidence.
        if not side.trials and not options.fail_on_regression:
            raise ConfigError(f"no matching results in {side.name}")
    comparison = compare(a, b)
    gate = None
    if options.fail_on_regression:
        gate = regression_gate(a, b, comparison, filters, options.margin or 0, options.max_invalid or 0)
    status = gate.exit_code if gate else 0

    if options.format == "json":
        print_verdict(pages.as_json(comparison, gate=gate and asdict(gate), exit_code=status))
    else:
        page = pages.comparison_page(comparison, gate.lines if gate else [])
        print_verdict(page.show(markdown=options.format == "markdown"))
    return status


_AUDIT_EPILOG = """\
Plain rules read each trial's tool calls, patch and result. Solved trials come first.
A finding is a reason to read the trial: no grade changes, and nothing is written.

examples:
  lemans audit runs
  lemans audit --model gpt-5.4 --format markdown > audit.md
  lemans audit --fail-on solved               for CI"""


def declare_audit(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _AUDIT_EPILOG
    add_runs_directories(parser)
    add_filters(parser)
    parser.add_argument(
        "--format", choices=("table", "json", "markdown"), default="table", help="how to print it (default: table)"
    )
    parser.add_argument(
        "--fail-on",
        choices=("any", "solved"),
        help="exit 1 if any trial, or a solved one, has a finding or could not be fully audited",
    )


def audit_command(options: argparse.Namespace) -> int:
    """Look for signs of cheating in stored trials."""
    from pytest_lemans.reports.audit.report import AuditReport
    from pytest_lemans.reports.rows import Filters
    from pytest_lemans.reports.statistics.leaderboard import read_trials
    from pytest_lemans.reports.tables import unreadable_lines

    directories = runs_directories(options)
    filters = (options.task, options.tag, options.model, options.metadata)
    trials, unreadable = read_trials(directories, Filters(*filters))
    if not trials:
        problem = f"no {'matching ' if any(filters) else ''}results in {', '.join(map(str, directories))}"
        raise ConfigError("\n".join([problem, *unreadable_lines(unreadable)]))

    report = AuditReport.of(trials, unreadable)
    print_verdict({"table": report.table, "json": report.json, "markdown": report.markdown}[options.format]().rstrip())
    return 1 if options.fail_on and not report.is_clean(only_solved=options.fail_on == "solved") else 0
