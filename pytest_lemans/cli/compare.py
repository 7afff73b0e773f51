"""Say whether B really beats A, on the tasks that both took."""

import argparse
from dataclasses import asdict
from pathlib import Path

from pytest_lemans.cli.flags import DEFAULT_RUNS, add_all_versions, add_filters
from pytest_lemans.commandline import print_verdict
from pytest_lemans.errors import ConfigError

_EPILOG = """\
A side is a runs directory, or a model, variant or agent in --runs-dir. Join names
with + and put a directory first with : to say more, as in old-runs:gpt-5.4+with-notes.
With --all-versions, NAME~1 is the version before the newest.

examples:
  lemans compare gpt-5.4 claude-sonnet-5-5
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
    add_all_versions(parser)
    parser.add_argument("--format", choices=("table", "json", "markdown"), default="table", help="(default: table)")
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


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.reports.selection import Filters
    from pytest_lemans.reports.statistics import pages
    from pytest_lemans.reports.statistics.comparison import compare
    from pytest_lemans.reports.statistics.regression import regression_gate
    from pytest_lemans.reports.statistics.sides import find_side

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
