"""Deals the grid of `lemans-remote run`, and its budget, to orchestrators."""

import argparse
import re
import shlex
import subprocess
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Overrides, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import job
from pytest_lemans.remote.assignment import Assignment, backend_arguments
from pytest_lemans.remote.launch_flags import budget_share, dollars, extensions, task_variable_arguments
from pytest_lemans.results.claims import is_claimed
from pytest_lemans.results.store import Store, StoredTrial
from pytest_lemans.text import one_line, printable, tail

_SET_BY_US = ("bench", "runs_dir", "shard", "require")


class FanOut:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        read, self._passed_on = _read_args(options)
        self._max_cost = options.max_cost if read.max_cost is None else read.max_cost
        self._models = tuple(dict.fromkeys([*options.model, *read.model]))
        self._names = [unicodedata.normalize("NFC", name) for name in (*options.task, *read.task)]
        self._tags = read.tag
        self.overrides = Overrides(agent=read.agent, models=self._models, backend=read.backend)
        self.bench = load_bench(options.bench, self.overrides)
        self._tasks = self._chosen_tasks()
        self._passed_on += task_variable_arguments(options)
        self._passed_on += [f"--agent={read.agent}"] if read.agent else []
        self._passed_on += [f"--attempts={read.attempts}"] if read.attempts is not None else []
        backends = backend_arguments(task.environment.backend for task in self._tasks)
        self._passed_on += [f"--backend={read.backend}"] if read.backend else backends

    def assignments(self) -> list[Assignment]:
        options = self._options
        if options.retry_runs:
            return self._retries(options.retry_runs)
        groups: list[tuple[Sequence[Task], Sequence[str]]] = [(self._tasks, self._models)]
        if not (in_band := options.run_in_band or options.sync):
            # Each variant has models of its own, which a --model would replace.
            models = self._models or (() if self.bench.variants else self.bench.models)
            groups = [([task], each) for task in self._tasks for each in [[model] for model in models] or [[]]]
        attempts = options.attempts
        return [
            Assignment(
                tasks,
                models,
                # A shard holds one attempt of each task and model, and takes its own part of the share.
                [self._command(tasks, models, len(groups)) + _shard(attempt, attempts)],
                names_tasks=not in_band or bool(self._names or self._tags),
                attempt=attempt if attempts > 1 else None,
            )
            for attempt in range(1, attempts + 1)
            for tasks, models in groups
        ]

    def rehearse(self) -> None:
        """A dry run loads the extensions and reads every flag, so a mistake costs no sandbox."""
        required = [f"--require={file}" for file in extensions(self._options).values()]
        ours = ["--dry-run", f"--bench={self.bench.directory}", f"--runs-dir={self._options.runs_dir}", *required]
        command = [*job.LEMANS, *self._command(self._tasks, self._models, 1), *ours]
        ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if ran.returncode:
            raise ConfigError(f"nothing was launched. {tail(ran.stderr or ran.stdout, 4000)}")
        if skipped := re.search(r"^.* skipped as unsupported.*(\n  .*)*", ran.stdout, re.MULTILINE):
            print(printable(skipped[0].replace("--env ", "--task-env ")), file=sys.stderr)

    def _command(self, tasks: Sequence[Task], models: Sequence[str], shares: int, part: int = 1) -> list[str]:
        picked = [*(f"--task={task.name}" for task in tasks), *(f"--model={model}" for model in models)]
        return ["run", *picked, *self._passed_on, *budget_share(self._max_cost, part, shares)]

    def _chosen_tasks(self) -> list[Task]:
        known = [task.name for task in self.bench.tasks]
        if unknown := [name for name in self._names if name not in known]:
            raise ConfigError(f"{self.bench.directory} has no task {unknown[0]!r}. `lemans tasks` lists them")
        tasks = [task for task in self.bench.tasks if not self._names or task.name in self._names]
        tasks = [task for task in tasks if not self._tags or set(self._tags) & set(task.tags)]
        for task in tasks:
            if task.unsupported:
                print(one_line(f"lemans-remote: {task.name} is skipped: {task.unsupported}", 600), file=sys.stderr)
        tasks = [task for task in tasks if not task.unsupported]
        if not tasks:
            raise ConfigError(f"{self.bench.directory} has no task to run. `lemans tasks` lists its tasks and tags")
        return tasks

    def _retries(self, runs: Path) -> list[Assignment]:
        if not runs.is_dir():
            raise ConfigError(f"--retry-runs {runs} is not a folder; name a runs directory")
        tasks = {task.name: task for task in self._tasks}
        # The trial that each retry replaces. One of another model replaces none.
        invalid: dict[tuple[str, str | None], Path | None] = {}
        for found in Store(runs).scan():
            if isinstance(found, StoredTrial) and not found.result.scored and not is_claimed(found.directory.path):
                result = found.result
                if result.task in tasks:
                    for model in self._models or [result.model]:
                        own = found.directory.path if model == result.model else None
                        invalid[result.task, model] = invalid.get((result.task, model)) or own
        in_band = self._options.run_in_band or self._options.sync
        assignments = []
        for pairs in filter(None, [list(invalid)] if in_band else [[pair] for pair in invalid]):
            by_model = {model: [tasks[name] for name, its in pairs if its == model] for _, model in pairs}
            commands = [
                self._command(chosen, [model] if model else [], len(invalid), len(chosen))
                for model, chosen in by_model.items()
            ]
            chosen = [tasks[name] for name in dict.fromkeys(name for name, _ in pairs)]
            retried = [trial for pair in pairs if (trial := invalid[pair])]
            assignments.append(Assignment(chosen, list(filter(None, by_model)), commands, retried=retried))
        return assignments


def _shard(attempt: int, attempts: int) -> list[str]:
    return [f"--attempts={attempts}", f"--shard={attempt}/{attempts}"] if attempts > 1 else []


def _read_args(options: argparse.Namespace) -> tuple[argparse.Namespace, list[str]]:
    """Takes the flags that shape the fan-out out of --args."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for repeatable in ("--task", "--tag", "--model", "--env"):
        parser.add_argument(repeatable, action="append", default=[])
    for single in ("--agent", "--backend", "--bench", "--runs-dir", "--shard"):
        parser.add_argument(single)
    parser.add_argument("-r", "--require")
    parser.add_argument("-k", "--attempts", type=int)
    parser.add_argument("--max-cost", type=dollars)
    try:
        read, rest = parser.parse_known_args(shlex.split(options.args))
    except (ValueError, argparse.ArgumentError) as error:
        raise ConfigError(f"--args cannot be read: {error}") from None
    if read.env:
        raise ConfigError("--args cannot hold --env, as the variable would stay here; give --task-env NAME instead")
    for name in _SET_BY_US:
        if getattr(read, name) is not None:
            raise ConfigError(f"--args cannot hold --{name.replace('_', '-')}, which lemans-remote sets by itself")
    if read.max_cost is not None and options.max_cost is not None:
        raise ConfigError("--max-cost is given twice, once inside --args; keep one")
    if read.attempts is not None and options.attempts > 1:
        raise ConfigError("--attempts is given twice, once inside --args; keep one")
    return read, rest
