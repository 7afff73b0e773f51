"""Look for signs of cheating in stored trials."""

import argparse

from pytest_lemans.cli.flags import add_filters, add_runs_directories, runs_directories
from pytest_lemans.commandline import print_verdict
from pytest_lemans.errors import ConfigError

_EPILOG = """\
Plain rules read each trial's tool calls, patch and result. Solved trials come first.
A finding is a reason to read the trial: no grade changes, and nothing is written.

examples:
  lemans audit runs
  lemans audit --model gpt-5.4 --format markdown > audit.md
  lemans audit --fail-on solved               for CI"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add_runs_directories(parser)
    add_filters(parser)
    parser.add_argument("--format", choices=("table", "json", "markdown"), default="table", help="(default: table)")
    parser.add_argument(
        "--fail-on",
        choices=("any", "solved"),
        help="exit 1 if any trial, or a solved one, has a finding or could not be fully audited",
    )


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.reports.audit.report import AuditReport
    from pytest_lemans.reports.formats import unreadable_lines
    from pytest_lemans.reports.selection import Filters
    from pytest_lemans.reports.statistics.trials import read_trials

    directories = runs_directories(options)
    filters = (options.task, options.tag, options.model, options.metadata)
    trials, unreadable = read_trials(directories, Filters(*filters))
    if not trials:
        problem = f"no {'matching ' if any(filters) else ''}results in {', '.join(map(str, directories))}"
        raise ConfigError("\n".join([problem, *unreadable_lines(unreadable)]))

    report = AuditReport.of(trials, unreadable)
    print_verdict({"table": report.table, "json": report.json, "markdown": report.markdown}[options.format]().rstrip())
    return 1 if options.fail_on and not report.is_clean(only_solved=options.fail_on == "solved") else 0
