"""Say whether B really beats A, on the tasks that both took."""

import argparse
from pathlib import Path

from pytest_lemans.cli.flags import DEFAULT_RUNS, add_filters
from pytest_lemans.errors import ConfigError

_REGRESSION = 1
_MISSING_COVERAGE = 3

_EPILOG = """\
A side is a runs directory, or a model, variant or agent in --runs-dir. Join names
with + and put a directory first with : to say more, as in old-runs:gpt-5+with-notes.

examples:
  lemans compare gpt-5 claude-sonnet-4-5
  lemans compare main-runs branch-runs --fail-on-regression --margin 0.05"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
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
    parser.add_argument("--format", choices=("table", "json", "markdown"), default="table", help="(default: table)")
    parser.add_argument(
        "--fail-on-regression",
        action="store_true",
        help="exit 1 if B is worse beyond chance, else 3 if a side has no scored trial of some task",
    )
    parser.add_argument(
        "--margin", type=float, metavar="RATE", help="the fall in solve rate that is tolerated, 0 to 1 (default: 0)"
    )


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.reports.selection import Filters
    from pytest_lemans.reports.statistics import pages
    from pytest_lemans.reports.statistics.comparison import compare
    from pytest_lemans.reports.statistics.sides import find_side

    if options.margin is not None and not options.fail_on_regression:
        raise ConfigError("--margin has no effect by itself; add --fail-on-regression")
    margin = options.margin or 0.0
    if not 0 <= margin < 1:
        raise ConfigError(f"--margin {margin:g} is not a rate from 0 to below 1; write 0.05 for five points")
    filters = Filters(options.task, options.tag, options.model, options.metadata)
    sides = [find_side(name, options.runs_dir or [DEFAULT_RUNS], filters) for name in (options.a, options.b)]
    for side in sides:
        # To a gate, a run that stored nothing is missing coverage, and exit 1 would read as a regression.
        if not side.trials and not options.fail_on_regression:
            raise ConfigError(f"no matching results in {side.name}")
    comparison = compare(*sides)

    if not options.fail_on_regression:
        status, gate = 0, None
    elif comparison.regressed(margin):
        status, gate = _REGRESSION, "failed: a regression" + (f" beyond the margin of {margin:g}" if margin else "")
    elif comparison.lacks_coverage:
        status, gate = _MISSING_COVERAGE, "failed: coverage is missing; both sides need a scored trial of every task"
    elif comparison.verdict == "too_few_tasks":
        status, gate = 0, "passed, but with so few tasks no regression could fail it"
    else:
        status, gate = 0, "passed" + (f": the fall is within {margin:g}" if comparison.verdict == "worse" else "")

    if options.format == "json":
        print(pages.as_json(comparison, exit_code=status))
    else:
        page = pages.comparison_page(comparison, [f"gate {gate}"] if gate else [])
        print(page.show(markdown=options.format == "markdown"))
    return status
