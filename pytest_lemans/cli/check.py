"""The commands that try a bench out."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.cli.flags import (
    DEFAULT_RUNS,
    add_bench_flag,
    add_concurrency_flag,
    add_plugin_flags,
    bench_path,
    plugin_arguments,
)
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.session.options import at_once, unprefixed, variable_names
from pytest_lemans.text import counted, printable

if TYPE_CHECKING:
    from pytest_lemans.authoring.check import Check, Report
    from pytest_lemans.authoring.shell import Target
    from pytest_lemans.bench.task import Bench
    from pytest_lemans.sandboxes.protocol import Backend


def declare_shell(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\nYou stand where the agent would: in the workdir, under its network policy.\n"
        "In that shell, `grade` runs the real grading, as often as you like. It stores nothing and calls no model.\n"
        "Commands piped to it run without a terminal, and give it their exit status."
    )
    parser.epilog = (
        "examples:\n  lemans shell cart\n  lemans shell cart__Xk3\n  echo grade | lemans shell cart --solved"
    )
    parser.add_argument(
        "name",
        metavar="TASK|TRIAL",
        help="a task; or a trial whose patch to apply: its id, the start of it, its folder",
    )
    parser.add_argument("--solved", action="store_true", help="apply the task's solution")
    parser.add_argument(
        "--step",
        type=int,
        metavar="N",
        help="in a multistep task: start at step N; with --solved or a trial, end there",
    )
    add_bench_flag(parser)
    parser.add_argument("--runs-dir", type=Path, default=DEFAULT_RUNS, metavar="DIR", help="where trials are (./runs)")
    parser.add_argument(
        "--backend", metavar="NAME", help="run on local or docker (default: the task's, or where the trial ran)"
    )
    parser.add_argument(
        "--isolation", choices=("sealed", "fresh", "shared"), help="where `grade` grades (default: likewise)"
    )
    parser.add_argument(
        "--host-path",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="a host folder for `local`; repeatable",
    )
    add_plugin_flags(parser, ["env", "trust_compose"])


def shell_command(options: argparse.Namespace) -> int:
    """Open a terminal in a task's sandbox, with its grader at hand."""
    from pytest_lemans.authoring.shell import banner, open_shell, run_context, tell
    from pytest_lemans.bench.task import Task

    bench, runs = _bench(options), options.runs_dir.expanduser()
    for warning in bench.warnings:
        tell(f"warning: {warning}")
    target = _target(options, bench, runs)
    trial_folders = [target.trial.directory.path] if target.trial else []
    context = run_context(options, bench, runs, *trial_folders)

    def reread() -> Task:
        for task in _bench(options).tasks:
            if task.name == target.task.name:
                return task
        raise ConfigError(f"{bench.directory} no longer has the task {target.task.name}")

    backend = _backend(target.task.environment.backend, options.require)
    try:
        return open_shell(target, backend, context, reread, lambda: print(banner(target), file=sys.stderr, flush=True))
    except ConfigError as error:
        raise ConfigError(unprefixed(str(error))) from error


def _bench(options: argparse.Namespace) -> Bench:
    from pytest_lemans.bench.load import load_bench
    from pytest_lemans.bench.task import Overrides

    overrides = Overrides(agent="oracle", backend=options.backend, isolation=options.isolation)
    return load_bench(bench_path(options), overrides)


def _target(options: argparse.Namespace, bench: Bench, runs: Path) -> Target:
    from pytest_lemans.authoring.shell import find, task_target, tell, trial_target
    from pytest_lemans.bench.task import Task

    found = find(options.name, bench, runs)
    if isinstance(found, Task):
        if found.unsupported:
            raise ConfigError(f"{found.name} cannot be opened, nor run: {found.unsupported}")
        return task_target(found, solved=options.solved, step=options.step)
    result = found.result
    if options.solved:
        raise ConfigError(f"--solved is for a task, and {result.trial} is a trial. Drop it, or name {result.task}.")
    target = trial_target(
        found, bench, step=options.step, backend=options.backend, keep_isolation=not options.isolation
    )
    if result.trial != options.name:
        tell(f"trial {result.trial}")
    if result.task_digest not in (None, target.task.task_digest):
        tell(f"warning: {result.task} has changed since that trial; its setup and tests are today's")
    return target


def _backend(name: str, required: list[Path]) -> Backend:
    from pytest_lemans.bench.problems import suggest
    from pytest_lemans.sandboxes import builtin_backends

    known = builtin_backends()
    if required or name not in known:
        from pytest_lemans.session.embedded import known_backends

        known = known_backends(required)
    if name not in known:
        raise ConfigError(f"unknown backend {name!r}; {suggest(name, sorted(known))}")
    return known[name]()


_SANDBOX_OPTIONS = ("backend", "isolation", "host_path", "env", "trust_compose")


def declare_check(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\n"
        "It reads each task for known mistakes, then runs it. The solution and alternatives/*.patch\n"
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
    parser.set_defaults(drafted=False)
    parser.add_argument("--probe", action="store_true", help="Also try known cheats on each task.")
    parser.add_argument("--junit-xml", metavar="FILE", help="Also write the findings as JUnit XML.")
    add_concurrency_flag(parser)
    add_plugin_flags(parser, _SANDBOX_OPTIONS)
    parser.add_argument(
        "--runs-dir",
        metavar="DIR",
        help="Keep every trial, in DIR/.check, which reports skip. Default: only those behind a finding, in a cache.",
    )
    parser.add_argument(
        "--trials", metavar="DIR", help="A run's stored trials, in which to look for suspect tests. Default: ./runs."
    )


def check_command(options: argparse.Namespace) -> int:
    """Check a bench before money is spent on it."""
    from pytest_lemans.authoring.check import Report, check_bench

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
    from pytest_lemans.authoring.check import Check
    from pytest_lemans.bench.task import Overrides

    variable_names(options.env)
    if options.repeat < 1:
        raise ConfigError(f"--repeat must be 1 or more, not {options.repeat}")
    if options.static and (options.probe or options.repeat > 1):
        raise ConfigError("--static starts no sandbox, and --probe and --repeat need one: leave one side out")
    for name in ("runs_dir", "trials", "junit_xml", "backend"):
        if getattr(options, name) == "":
            raise ConfigError(f"--{name.replace('_', '-')} is empty: give it a value, or leave it out")
    if options.trials and not _path(options.trials).is_dir():
        raise ConfigError(f"--trials: {options.trials} is no folder; name the runs directory of `lemans run`")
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
        stored=_path(options.trials or str(DEFAULT_RUNS)),
        drafted=options.drafted,
        pytest_arguments=[*at_once(options.concurrency), *plugin_arguments(options, (*_SANDBOX_OPTIONS, "require"))],
        required=options.require,
    )


def _write_junit(report: Report, options: argparse.Namespace) -> None:
    from pytest_lemans.authoring.check import write_junit

    if options.junit_xml:
        write_junit(report, _path(options.junit_xml))


def _path(given: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(given)))


_STATE_WIDTH = len("not set up  ")


def declare_doctor(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n\n"
        "It starts a sandbox on each backend, runs a command in it and removes it. In a bench it also looks for\n"
        "the agent's needs and each model's key and price. It calls no model and prints no key.\n"
        "With a Daytona key set it starts a sandbox there too, which costs money; --backend narrows that.\n\n"
        "The exit code is 1 when something that the bench needs fails."
    )
    parser.epilog = "examples:\n  lemans doctor\n  lemans doctor --bench example_bench --backend local"
    add_bench_flag(parser, None)
    parser.add_argument(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="Try only this backend, as if the bench ran on it. Repeatable.",
    )
    add_plugin_flags(parser, ["env", "trust_compose"])


def doctor_command(options: argparse.Namespace) -> int:
    """Find out what keeps a bench from running on this machine."""
    from pytest_lemans.authoring.doctor import examine
    from pytest_lemans.bench.locate import find_bench
    from pytest_lemans.results.redaction import Redactor

    allowed = variable_names(options.env)
    redactor = Redactor.from_environment()

    def show(state: str, text: str) -> None:
        lines = printable(unprefixed(redactor.text(text))).replace("\n", "\n" + " " * _STATE_WIDTH)
        print(f"{state:<{_STATE_WIDTH}}{lines}", flush=True)

    path = find_bench(Path.cwd()) if options.bench is None else bench_path(options)
    failures = 0
    trusted = bool(options.trust_compose)
    for diagnosis in examine(path, options.backend, options.require, lambda line: show("", line), allowed, trusted):
        show(diagnosis.state, f"{diagnosis.subject}: {diagnosis.detail}")
        failures += diagnosis.state == "FAILED"
    print(f"\n{counted(failures, 'problem')} to fix." if failures else "\nReady.")
    return int(bool(failures))
