"""Launch a bench's trials: one orchestrator for each task, model and attempt."""

import argparse

from pytest_lemans.commandline import positive
from pytest_lemans.errors import ConfigError
from pytest_lemans.remote.launch_flags import declare_launch, folder


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", action="append", default=[], metavar="NAME", help="Run only this task. Repeatable.")
    add("--model", action="append", default=[], metavar="MODEL", help="Use this model. Repeatable.")
    add("--attempts", type=int, default=1, metavar="K", help="Trials for each task and model. Default: 1.")
    add("--args", default="", metavar="TEXT", help='More flags for `lemans run`, as in --args="--retries 2".')
    add("--retry-runs", type=folder, metavar="DIR", help="Run each task with an invalid trial in DIR again.")
    add("-C", "--concurrency", type=positive, default=1, metavar="N", help="Launches at a time. Default: 1.")
    declare_launch(parser)


def run(options: argparse.Namespace) -> int:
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
