"""Continue stored trials in orchestrators, one for each."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from pytest_lemans.commandline import positive
from pytest_lemans.errors import ConfigError
from pytest_lemans.remote.launch_flags import budget_share, declare_launch, task_variable_arguments

if TYPE_CHECKING:
    from pytest_lemans.bench.task import Bench
    from pytest_lemans.remote.assignment import Assignment
    from pytest_lemans.results.store import StoredTrial


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trials", nargs="+", metavar="RUN", help="A trial's id or directory.")
    modes = parser.add_mutually_exclusive_group()
    for mode, description in {"recover": "Go on with the interrupted step.", "reverify": "Grade again first."}.items():
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=description)
    add("--allow-scored", action="store_true", help="Restart a trial even though it has a grade.")
    add("--max-output-tokens", type=int, metavar="N", help="Cap each model reply. 0 leaves it to the provider.")
    add("-c", "--concurrency", type=positive, default=4, metavar="N", help="Trials at a time in one orchestrator.")
    declare_launch(parser)


def run(options: argparse.Namespace) -> int:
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
    from pytest_lemans.remote.assignment import Assignment, backend_arguments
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
