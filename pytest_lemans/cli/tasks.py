"""List a bench's tasks."""

import argparse
import sys

from pytest_lemans.cli.front import add_bench_flag, bench_path
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import one_line


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  lemans tasks --bench example_bench --tag python"
    add_bench_flag(parser)
    parser.add_argument("--tag", action="append", default=[], help="Only the tasks with this tag. Repeatable.")


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.bench.load import load_bench
    from pytest_lemans.reports.layout import text_table
    from pytest_lemans.session.grid import chosen_tasks

    bench = load_bench(bench_path(options))
    for warning in bench.warnings:
        print(f"lemans: warning: {one_line(warning, 500)}", file=sys.stderr)
    if not bench.tasks:
        raise ConfigError(f"{bench.directory} has no tasks: add one as tasks/NAME/instruction.md")
    tasks = chosen_tasks(bench, (), options.tag)
    rows = [[task.name, task.difficulty, ",".join(task.tags), " ".join(task.description.split())] for task in tasks]
    print(text_table([["task", "difficulty", "tags", "description"], *rows]))
    for task in tasks:
        if task.unsupported:
            print(one_line(f"lemans: {task.name} will be skipped: {task.unsupported}", 600), file=sys.stderr)
    return 0
