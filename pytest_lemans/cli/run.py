"""The commands that run trials, gate them and clean up after them."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.cli.flags import (
    SESSION_OPTIONS,
    add_plugin_flags,
    add_runs_directory,
    add_session_flags,
    plugin_arguments,
    run_session,
    runs_directory,
)
from pytest_lemans.commandline import print_verdict
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.session.options import DECLARED, unprefixed
from pytest_lemans.text import one_line

if TYPE_CHECKING:
    from pytest_lemans.bench.task import Bench
    from pytest_lemans.results.store import StoredTrial
    from pytest_lemans.session.plan import CellSpec

_PASSED_OTHERWISE = ("bench", "registry", "require", "concurrency", *SESSION_OPTIONS)
_OTHER_OPTIONS = [name for name, *_ in DECLARED if name not in _PASSED_OTHERWISE]


def declare_run(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\nIt runs one trial for each task, model and attempt, in a random order.\n"
        "It exits 0 whatever the rewards; 1 for an error, an invalid trial or a broken task; 130 when interrupted.\n"
        "It ignores pytest's ini keys, addopts and PYTEST_ADDOPTS."
    )
    parser.epilog = (
        "examples:\n"
        "  lemans run --agent oracle                     check that every task's solution passes\n"
        "  lemans run --model MODEL -k 3 --max-cost 20   three attempts a task, for at most $20\n"
        "  lemans run --model MODEL -k 3 --resume        run what is left of that"
    )
    add_session_flags(parser)
    add_plugin_flags(parser, _OTHER_OPTIONS)
    parser.add_argument("--junit-xml", metavar="FILE", help="Also write this run's trials as JUnit XML.")


def run_command(options: argparse.Namespace) -> int:
    """Run a bench's trials, and report."""
    junit = [f"--junit-xml={options.junit_xml}"] if options.junit_xml else []
    return run_session(options, [*plugin_arguments(options, _OTHER_OPTIONS), *junit])


_FURTHER_OPTIONS = ("isolation", "network", "private_host", "host_path", "trust_compose", "retries", "max_cost")


def declare_restart(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trials", nargs="+", metavar="RUN", help="A trial's id or directory.")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--recover",
        dest="mode",
        action="store_const",
        const="recover",
        help="Go on with the interrupted step's conversation and partial work. For miniswen and codex.",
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
        "Earlier work comes back as its patches, without git-ignored files, changes outside the workdir or\n"
        "processes. Its spend counts against the new trial's cost_limit, and once in a report's total.\n\n"
        "examples:\n"
        "  lemans restart fix-cart__Qw3rT7a --recover\n"
        "  lemans restart runs/my-model/fix-cart__* --reverify"
    )


def restart_command(options: argparse.Namespace) -> int:
    """Continue stored trials as new ones, without paying again for what they did."""
    from pytest_lemans.trial.restart import find_sources

    sources = find_sources(options.trials, Path(options.runs_dir).expanduser())
    arguments = plugin_arguments(options, _FURTHER_OPTIONS)
    return run_session(options, arguments, cells=lambda bench: _cells(bench, sources, options))


def _cells(bench: Bench, sources: list[StoredTrial], options: argparse.Namespace) -> list[CellSpec]:
    from pytest_lemans.session.plan import CellSpec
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


def declare_gate(parser: argparse.ArgumentParser) -> None:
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


def gate_command(options: argparse.Namespace) -> int:
    """Sum up the merged shards of a run, and fail if one is missing or too few trials passed."""
    from pytest_lemans.reports.run_files import untried_lines
    from pytest_lemans.reports.summary import summary_lines
    from pytest_lemans.session.outcome import merge_shards, read_shards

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
    lines += untried_lines(outcome.broken, outcome.unsupported) + outcome.flagged.lines()
    print_verdict(unprefixed("\n".join([*lines, f"the gate {'passes' if passed else 'fails'}: {reason}"])))
    return int(not passed)


def _withdraw_page(runs: Path, error: ConfigError) -> None:
    """A CI job shows that page whatever the gate said, and an earlier run's would pass for this one's."""
    from pytest_lemans.reports.layout import markdown_block

    with suppress(OSError):
        if (page := runs / "summary.md").exists():
            page.write_text(f"## Bench results\n\n{markdown_block([f'the gate fails: {error}'])}\n", encoding="utf-8")


def declare_cleanup(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\n"
        "It takes only those that you started on this machine, from a process that has ended.\n"
        "A live run's sandboxes, other people's, images and stored results are never touched.\n"
        "It knows a machine by its host name and machine id, so do not run it on a clone of a busy one."
    )
    parser.add_argument("--backend", metavar="NAME", help="only this backend (default: all that can be reached)")
    parser.add_argument("--dry-run", action="store_true", help="list them, and remove nothing")


def cleanup_command(options: argparse.Namespace) -> int:
    """Remove the sandboxes and temporary folders that a killed run left behind."""
    from pytest_lemans.sandboxes.leftovers import TRIAL, Swept, is_abandoned, sweep
    from pytest_lemans.session.embedded import known_backends

    backends = known_backends(options.require)
    if options.backend and options.backend not in backends:
        raise ConfigError(f"unknown backend {options.backend!r}; give --backend one of: {', '.join(sorted(backends))}")
    failed = False
    for name in [options.backend] if options.backend else sorted(backends):
        try:
            backend = backends[name]()
            if options.dry_run:
                swept = Swept([leftover for leftover in backend.leftovers() if is_abandoned(leftover.labels)])
            else:
                swept = sweep(backend, is_abandoned)
        except LemansError as error:
            if options.backend:
                raise
            print(f"{name}: not checked: {one_line(str(error))}")
            continue
        for leftover in swept.removed:
            verb = "would remove" if options.dry_run else "removed"
            print(f"{name}: {verb} {one_line(leftover.name)}, of trial {one_line(leftover.labels.get(TRIAL, '?'))}")
        for failure in swept.failures:
            print(f"lemans: {name}: {one_line(failure, 500)}", file=sys.stderr)
        if not swept.removed and not swept.failures:
            print(f"{name}: nothing was left behind")
        failed |= bool(swept.failures)
    return int(_remove_folders(options.dry_run) or failed)


def _remove_folders(dry_run: bool) -> bool:
    """Those that belong to no sandbox that a backend knows. Returns whether any stays."""
    from pytest_lemans.results.files import abandoned_folders
    from pytest_lemans.sandboxes.local.backend import unlabelled_scratch
    from pytest_lemans.sandboxes.local.sandbox import remove_tree

    failed = False
    for folder in (*abandoned_folders("run"), *abandoned_folders("gateway"), *unlabelled_scratch()):
        try:
            if not dry_run:
                remove_tree(folder)
        except OSError as error:
            if folder.exists():
                failed = True
                print(f"lemans: {one_line(f'{folder} could not be removed: {error}', 500)}", file=sys.stderr)
        else:
            print(f"{'would remove' if dry_run else 'removed'} {one_line(str(folder))}")
    return failed
