"""Open a terminal in a task's sandbox, with its grader at hand."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.cli.flags import DEFAULT_RUNS
from pytest_lemans.cli.front import add_plugin_flags
from pytest_lemans.errors import ConfigError

if TYPE_CHECKING:
    from pytest_lemans.authoring.shell.target import Target
    from pytest_lemans.bench.task import Bench
    from pytest_lemans.sandboxes.protocol import Backend


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{__doc__}\n\nYou stand where the agent would: in the workdir, under its network policy.\n"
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
    parser.add_argument("--bench", type=Path, default=Path(), metavar="DIR", help="the bench that holds the task (.)")
    parser.add_argument("--runs-dir", type=Path, default=DEFAULT_RUNS, metavar="DIR", help="where trials are (./runs)")
    parser.add_argument("--backend", metavar="NAME", help="local or docker (the task's, or where the trial ran)")
    parser.add_argument("--isolation", choices=("shared", "fresh"), help="where `grade` grades (likewise)")
    parser.add_argument(
        "--host-path",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="a host folder for `local`; repeatable",
    )
    add_plugin_flags(parser, ["env"])


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.authoring.shell.banner import banner
    from pytest_lemans.authoring.shell.visit import visit
    from pytest_lemans.bench.task import Task
    from pytest_lemans.cli.run_context import run_context, tell
    from pytest_lemans.session.option_table import unprefixed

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
        return visit(target, backend, context, reread, lambda: print(banner(target), file=sys.stderr, flush=True))
    except ConfigError as error:
        raise ConfigError(unprefixed(str(error))) from error


def _bench(options: argparse.Namespace) -> Bench:
    from pytest_lemans.bench.load import load_bench
    from pytest_lemans.bench.task import Overrides

    overrides = Overrides(agent="oracle", backend=options.backend, isolation=options.isolation)
    return load_bench(options.bench.expanduser().absolute(), overrides)


def _target(options: argparse.Namespace, bench: Bench, runs: Path) -> Target:
    from pytest_lemans.authoring.shell.target import find, task_target, trial_target
    from pytest_lemans.bench.task import Task
    from pytest_lemans.cli.run_context import tell

    found = find(options.name, bench, runs)
    if isinstance(found, Task):
        if found.unsupported:
            raise ConfigError(f"{found.name} cannot be opened, and a run skips it: {found.unsupported}")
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
    from pytest_lemans.bench.unknown_keys import suggest
    from pytest_lemans.sandboxes.registry import builtin_backends

    known = builtin_backends()
    if required or name not in known:
        from pytest_lemans.session.embedded import known_backends

        known = known_backends(required)
    if name not in known:
        raise ConfigError(f"unknown backend {name!r}; {suggest(name, sorted(known))}")
    return known[name]()
