"""Sum up the merged shards of a run, and fail if one is missing or too few trials passed."""

import argparse

from pytest_lemans.cli.flags import add_runs_directory, runs_directory
from pytest_lemans.errors import ConfigError
from pytest_lemans.session.option_table import unprefixed


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It writes summary.json, summary.md and report.csv for the whole run into RUNS_DIR.\n\n"
        "example:\n  cp -r shard-*/runs/. runs && lemans gate runs --fail-under 0.8"
    )
    add_runs_directory(parser)
    parser.add_argument(
        "--fail-under", type=float, default=0, metavar="RATE", help="the share of scored trials that must pass (0)"
    )
    parser.add_argument(
        "--max-invalid", type=float, default=0, metavar="RATE", help="the share of trials that may be invalid (0)"
    )


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.reports.run_files import write_run_files
    from pytest_lemans.reports.summary import summary_lines
    from pytest_lemans.reports.unsupported import unsupported_lines
    from pytest_lemans.session.merged import merge_shards

    for flag, rate in (("--fail-under", options.fail_under), ("--max-invalid", options.max_invalid)):
        if not 0 <= rate <= 1:
            raise ConfigError(f"{flag} must be a rate from 0 to 1, such as 0.8, not {rate:g}")
    runs = runs_directory(options)
    outcome, grid = merge_shards(runs)
    try:
        write_run_files(
            runs,
            grid,
            outcome.rows,
            outcome.superseded,
            outcome.missing,
            outcome.budget_cut,
            unsupported=outcome.unsupported,
        )
    except OSError as error:
        raise ConfigError(f"the summary cannot be written to {runs}: {error.strerror}") from error
    passed, reason = outcome.gate(options.fail_under, options.max_invalid)
    print(*summary_lines(outcome.rows, superseded=outcome.superseded), sep="\n")
    for line in unsupported_lines(outcome.unsupported):
        print(unprefixed(line))
    print(unprefixed(f"the gate {'passes' if passed else 'fails'}: {reason}"))
    return int(not passed)
