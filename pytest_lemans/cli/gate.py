"""Sum up the merged shards of a run, and fail if one is missing or too few trials passed."""

import argparse
from contextlib import suppress
from pathlib import Path

from pytest_lemans.cli.flags import add_runs_directory, runs_directory
from pytest_lemans.commandline import print_verdict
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
    from pytest_lemans.reports.summary import summary_lines
    from pytest_lemans.reports.untried import untried_lines
    from pytest_lemans.session.merged import merge_shards, read_shards

    for flag, rate in (("--fail-under", options.fail_under), ("--max-invalid", options.max_invalid)):
        if not 0 <= rate <= 1:
            raise ConfigError(f"{flag} must be a rate from 0 to 1, such as 0.8, not {rate:g}")
    runs = runs_directory(options)
    try:
        shards = read_shards(runs)
        outcome = merge_shards(runs, shards)
    except ConfigError as error:
        _withdraw_page(runs, error)
        raise
    # After a run with a gap, running one shard again mends it. After a whole one, it begins the next.
    whole = not outcome.gap() and not outcome.invalid
    try:
        outcome.files(shards[0].shard.grid, shard_runs=[shard.run_id for shard in shards if whole]).write(runs)
    except OSError as error:
        raise ConfigError(f"the summary cannot be written to {runs}: {error.strerror}") from error
    passed, reason = outcome.gate(options.fail_under, options.max_invalid)
    lines = summary_lines(outcome.rows, uncounted=outcome.superseded)
    lines += untried_lines(outcome.broken, outcome.unsupported)
    print_verdict(unprefixed("\n".join([*lines, f"the gate {'passes' if passed else 'fails'}: {reason}"])))
    return int(not passed)


def _withdraw_page(runs: Path, error: ConfigError) -> None:
    """A CI job shows that page whatever the gate said, and an earlier run's would pass for this one's."""
    from pytest_lemans.reports.layout import markdown_block

    with suppress(OSError):
        if (page := runs / "summary.md").exists():
            page.write_text(f"## Bench results\n\n{markdown_block([f'the gate fails: {error}'])}\n", encoding="utf-8")
