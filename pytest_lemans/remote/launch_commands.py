"""The commands that start something at Daytona."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_lemans.bench.fetch import bench_at
from pytest_lemans.commandline import add_require, positive
from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import layout
from pytest_lemans.remote.vault import dockerfile, snapshot_name, warn

if TYPE_CHECKING:
    from pytest_lemans.bench.task import Bench
    from pytest_lemans.remote.fan_out import Assignment
    from pytest_lemans.results.store import StoredTrial

# The flags that `run` and `restart` share.


def declare_launch(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--bench", type=folder, default=".", metavar="DIR", help="The bench's folder. Default: the current one.")
    add("--runs-dir", type=folder, default="runs", metavar="DIR", help="Where trials are stored here. Default: runs.")
    add(
        "--env",
        action="append",
        default=[],
        metavar="NAME",
        help="Forward this variable too. Tasks cannot read it. Repeatable.",
    )
    add("--task-env", action="append", default=[], metavar="NAME", help="Forward it, and let tasks read ${NAME}.")
    add(
        "--max-cost",
        type=dollars,
        metavar="USD",
        help="The budget. It is split evenly, and an orchestrator cannot use what another has left.",
    )
    add("--run-in-band", "--runInBand", action="store_true", help="Share one orchestrator (for each attempt).")
    add(
        "--sync",
        action="store_true",
        help="Use one orchestrator, show its log, and bring its trials here. Exits as its run did, or 124 "
        "after a timeout.",
    )
    add("--keep", action="store_true", help="Leave the sandbox running, until an hour after --timeout.")
    add(
        "--timeout",
        type=_seconds,
        default="6h",
        metavar="TIME",
        help="Each orchestrator's time, after which it stores what it has. Default: 6h.",
    )
    add(
        "--launch-interval", type=_seconds, default="3", metavar="TIME", help="The pause between launches. Default: 3s."
    )
    add_require(parser, "extensions")


def extensions(options: argparse.Namespace) -> dict[str, Path]:
    """By where each lands."""
    files: dict[str, Path] = {}
    # `lemans remote` takes extensions before the command too.
    for file in map(folder, [*getattr(options, "require", ()), *options.extensions]):
        if not file.is_file():
            raise ConfigError(f"{file}: there is no such extension; give the path of a Python file")
        if (first := files.setdefault(f"{layout.REQUIRES}/{file.name}", file)) != file:
            raise ConfigError(f"the extensions {first} and {file} have the same name; rename one")
    return files


def task_variable_arguments(options: argparse.Namespace) -> list[str]:
    """Only the names: the values travel as the orchestrator's own variables."""
    require_exported("--task-env", options.task_env)
    return [f"--env={name}" for name in options.task_env]


def require_exported(flag: str, names: Sequence[str]) -> None:
    if any("=" in name for name in names):
        raise ConfigError(f"{flag} takes a variable's name, without a value: export the variable, then name it")
    if unset := [name for name in names if name not in os.environ]:
        raise ConfigError(f"{flag} {', '.join(unset)}: not set here; export it first")


def budget_share(total: float | None, part: int, whole: int) -> list[str]:
    """Rounded down, so that the shares never add up to more than the budget."""
    return [] if total is None else [f"--max-cost={math.floor(total * 1e6 * part / whole) / 1e6:.6f}"]


def folder(text: str | Path) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("it is empty: give it a folder")
    return bench_at(text)


def dollars(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not an amount of US dollars, such as 20")
    return float(text)


def _seconds(text: str) -> float:
    from pytest_lemans.bench.values import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


_BUILD_TIMEOUT = 900


def declare_provision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="Delete the snapshot first, and build it anew.")


def provision_command(options: argparse.Namespace) -> int:
    """Build the orchestrators' snapshot. It is needed once for each version and shape."""
    from pytest_lemans.bench.task import Resources
    from pytest_lemans.sandboxes.daytona.account import Service, build_snapshot

    service, name = Service.connect(), snapshot_name(options)
    if options.force:
        service.delete_snapshot(name)
    shape = Resources(options.cpus, options.memory * 1024, options.disk * 1024)
    build_snapshot(service, name, dockerfile(), shape, timeout=_BUILD_TIMEOUT, progress=warn)
    print(f"snapshot {name} is ready")
    return 0


def declare_run(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--args cannot hold --bench, --env, --runs-dir, --require or --shard.\n\n"
        "These variables are forwarded unasked: Daytona's, those that your models' providers read, the keys\n"
        "and addresses of the common providers, CLAUDE_CODE_OAUTH_TOKEN and the provider order. For Vertex,\n"
        "the file of credentials goes along. A gcloud login or an AWS profile does not, and is refused."
    )
    add = parser.add_argument
    add("--task", action="append", default=[], metavar="NAME", help="Run only this task. Repeatable.")
    add("--model", action="append", default=[], metavar="MODEL", help="Use this model. Repeatable.")
    add("--attempts", type=int, default=1, metavar="K", help="Trials for each task and model. Default: 1.")
    add("--args", default="", metavar="TEXT", help='More flags for `lemans run`, as in --args="--retries 2".')
    add(
        "--retry-runs",
        type=folder,
        metavar="DIR",
        help="Try each task and model with an invalid trial in DIR once more. A note in DIR/.retried keeps "
        "that from happening twice.",
    )
    add("-C", "--concurrency", type=positive, default=1, metavar="N", help="Launches at a time. Default: 1.")
    declare_launch(parser)


def run_command(options: argparse.Namespace) -> int:
    """Launch a bench's trials: one orchestrator for each task, model and attempt."""
    if options.attempts < 1:
        raise ConfigError(f"--attempts must be 1 or more, not {options.attempts}")
    if options.attempts > 1 and options.sync:
        raise ConfigError('--sync uses one orchestrator, so it refuses --attempts. Use --args="-k K"')
    if options.retry_runs and (options.task or options.attempts > 1):
        raise ConfigError("--retry-runs picks the tasks and runs one attempt, so it refuses --task and --attempts")
    from pytest_lemans.remote.fan_out import FanOut
    from pytest_lemans.remote.launch import launch_all

    fan_out = FanOut(options)
    assignments = fan_out.assignments()
    if not assignments:
        print("There is no invalid trial to retry.")
        return 0
    fan_out.rehearse()
    return launch_all(options, fan_out.bench, fan_out.overrides, assignments, options.concurrency)


def declare_restart(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trials", nargs="+", metavar="RUN", help="A trial's id or directory.")
    modes = parser.add_mutually_exclusive_group()
    for mode, description in {"recover": "Go on with the interrupted step.", "reverify": "Grade again first."}.items():
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=description)
    add("--allow-scored", action="store_true", help="Restart a trial even though it has a grade.")
    add("--max-output-tokens", type=int, metavar="N", help="Cap each model reply. 0 leaves it to the provider.")
    add("-c", "--concurrency", type=positive, default=4, metavar="N", help="Trials at a time in one orchestrator.")
    declare_launch(parser)


def restart_command(options: argparse.Namespace) -> int:
    """Continue stored trials in orchestrators, one for each."""
    from pytest_lemans.bench.load import load_bench
    from pytest_lemans.bench.task import Overrides
    from pytest_lemans.remote.launch import launch_all
    from pytest_lemans.trial.restart import find_sources

    sources = find_sources(options.trials, options.runs_dir)
    overrides = Overrides(max_output_tokens=options.max_output_tokens)
    bench = load_bench(options.bench, overrides)
    groups = [sources] if options.run_in_band or options.sync else [[source] for source in sources]
    return launch_all(options, bench, overrides, [_assignment(options, bench, group, len(groups)) for group in groups])


def _assignment(options: argparse.Namespace, bench: Bench, sources: list[StoredTrial], shares: int) -> Assignment:
    from pytest_lemans.remote.fan_out import Assignment, backend_arguments
    from pytest_lemans.trial.restart import plan_restart, task_as_it_was_run

    tasks = []
    for source in sources:
        try:
            tasks.append(task_as_it_was_run(bench, source.result, max_output_tokens=options.max_output_tokens))
            plan_restart(source, tasks[-1], options.mode, allow_scored=options.allow_scored)
        except ConfigError as error:
            raise ConfigError(f"nothing was launched: {source.result.trial}: {error}") from error
    command = ["restart", *(source.directory.id for source in sources), f"--concurrency={options.concurrency}"]
    command += task_variable_arguments(options)
    command += backend_arguments(task.environment.backend for task in tasks)
    command += [f"--{options.mode}"] if options.mode else []
    command += ["--allow-scored"] if options.allow_scored else []
    command += [] if options.max_output_tokens is None else [f"--max-output-tokens={options.max_output_tokens}"]
    names = {task.name for task in tasks}
    return Assignment(
        [task for task in bench.tasks if task.name in names],
        list(dict.fromkeys(source.result.model for source in sources if source.result.model)),
        [command + budget_share(options.max_cost, 1, shares)],
        sources=[source.directory.path for source in sources],
    )
