"""Check a bench before money is spent on it."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.cli.front import (
    add_bench_flag,
    add_concurrency_flag,
    add_plugin_flags,
    bench_path,
    plugin_arguments,
    worker_argument,
)
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.session.option_table import unprefixed, variable_names

if TYPE_CHECKING:
    from pytest_lemans.authoring.check.procedure import Check
    from pytest_lemans.authoring.check.report import Report

_SANDBOX_OPTIONS = ("backend", "isolation", "host_path", "env")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{__doc__}\n\nIt reads each task for known mistakes, then runs it. The solution and alternatives/*.patch\n"
        "must score 1; doing nothing and mutants/*.patch must score 0. It calls no model, and its\n"
        "trials show in no report. It exits 1 on any fault, and 130 when interrupted."
    )
    parser.epilog = (
        "examples:\n"
        "  lemans check --task fix-cart                  while you write a task\n"
        "  lemans check --static                         start no sandbox\n"
        "  lemans check --repeat 5 --probe --strict      before a sweep"
    )
    add_bench_flag(parser)
    add_plugin_flags(parser, ("task", "tag"))
    parser.add_argument("--static", action="store_true", help="Only read the bench. Start no sandbox.")
    parser.add_argument("--strict", action="store_true", help="Fail on warnings too.")
    parser.add_argument(
        "--repeat", type=int, default=1, metavar="N", help="Run the oracle and nop N times each, to find flaky checks."
    )
    parser.add_argument("--probe", action="store_true", help="Also try known cheats on each task.")
    parser.add_argument("--junit-xml", metavar="FILE", help="Also write the findings as JUnit XML.")
    add_concurrency_flag(parser)
    add_plugin_flags(parser, _SANDBOX_OPTIONS)
    parser.add_argument(
        "--runs-dir",
        metavar="DIR",
        help="Keep every trial, in DIR/.check, which reports skip. Default: only those behind a finding, in a cache.",
    )


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.authoring.check.procedure import check_bench
    from pytest_lemans.authoring.check.report import Report

    try:
        report = check_bench(_check(options), lambda line: print(line, file=sys.stderr, flush=True))
    except LemansError as error:
        report = Report(options.strict, error=unprefixed(str(error)))
    except KeyboardInterrupt:
        # The file of an earlier check must not speak for this one.
        _write_junit(Report(options.strict, error="the check was interrupted"), options)
        raise
    try:
        if report.tasks:
            print(report.text(), flush=True)
    except BrokenPipeError:
        # A reader that has had enough must not turn a failed check into exit status 0.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    _write_junit(report, options)
    if report.error is not None:
        raise LemansError(report.error)
    return int(not report.passed)


def _check(options: argparse.Namespace) -> Check:
    from pytest_lemans.authoring.check.procedure import Check
    from pytest_lemans.bench.task import Overrides

    variable_names(options.env)
    if options.repeat < 1:
        raise ConfigError(f"--repeat must be 1 or more, not {options.repeat}")
    if options.static and (options.probe or options.repeat > 1):
        raise ConfigError("--static starts no sandbox, and --probe and --repeat need one: leave one side out")
    for name in ("runs_dir", "junit_xml", "backend"):
        if getattr(options, name) == "":
            raise ConfigError(f"--{name.replace('_', '-')} is empty: give it a value, or leave it out")
    return Check(
        bench=bench_path(options),
        names=options.task or (),
        tags=options.tag or (),
        overrides=Overrides(backend=options.backend, isolation=options.isolation),
        static_only=options.static,
        strict=options.strict,
        repeat=options.repeat,
        probe=options.probe,
        runs=_path(options.runs_dir) if options.runs_dir else None,
        pytest_arguments=[worker_argument(options), *plugin_arguments(options, (*_SANDBOX_OPTIONS, "require"))],
    )


def _write_junit(report: Report, options: argparse.Namespace) -> None:
    from pytest_lemans.authoring.check.junit import write_junit

    if options.junit_xml:
        write_junit(report, _path(options.junit_xml))


def _path(given: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(given)))
