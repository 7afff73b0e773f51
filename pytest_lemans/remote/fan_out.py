"""Deals a run to orchestrators."""

import argparse
import os
import re
import secrets
import shlex
import string
import subprocess
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Bench, Overrides, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.remote import layout, pulling
from pytest_lemans.remote.launch_commands import budget_share, dollars, extensions, task_variable_arguments
from pytest_lemans.reports.rows import Row
from pytest_lemans.results.model import short_model
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.text import one_line, printable, tail

# One orchestrator's part of a run, with its id.

_LONGEST_PART = 48


@dataclass(frozen=True)
class Assignment:
    tasks: Sequence[Task]
    models: Sequence[str]
    commands: list[list[str]]
    """Arguments of `lemans`, without the bench, the runs directory and the extensions."""
    names_tasks: bool = True
    attempt: int | None = None
    sources: Sequence[Path] = ()
    """Stored trials that go along."""
    retried: Sequence[str] = ()
    """The ids of the invalid trials that this replaces."""


def run_id(bench: Bench, assignment: Assignment, now: datetime) -> str:
    tasks = [task for task in assignment.tasks if assignment.names_tasks and not task.unsupported]
    models = assignment.models
    parts = [
        bench.directory.name,
        f"{len(tasks)}tasks" if len(tasks) > 1 else "".join(task.name for task in tasks),
        short_model(models[0]) + (f"+{len(models) - 1}" if len(models) > 1 else "") if models else "",
        f"a{assignment.attempt}" if assignment.attempt else "",
        os.environ.get("LEMANS_REMOTE_USER") or os.environ.get("USER") or "anon",
        f"{now:%Y%m%dT%H%M%S}",
        "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(4)),
    ]
    cleaned = (re.sub(r"[^a-z0-9._+]+", "-", part.lower())[:_LONGEST_PART].strip("-.") for part in parts)
    return "-".join(filter(None, cleaned))


def backend_arguments(backends: Iterable[str]) -> list[str]:
    """An orchestrator has neither Docker nor bubblewrap. An extension's backend is left alone."""
    return ["--backend=daytona"] if set(backends) <= builtin_backends().keys() else []


# Deals the grid of `lemans-remote run`, and its budget, to orchestrators.

_SET_BY_US = ("bench", "runs_dir", "shard", "require")


class FanOut:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        read, self._passed_on = _read_args(options)
        self._max_cost = options.max_cost if read.max_cost is None else read.max_cost
        self._models = tuple(dict.fromkeys([*options.model, *read.model]))
        self._names = [unicodedata.normalize("NFC", name) for name in (*options.task, *read.task)]
        self._tags = read.tag
        agent = read.agent or (read.agent_command and "command")
        self.overrides = Overrides(agent, self._models, read.backend, agent_command=read.agent_command)
        self.bench = load_bench(options.bench, self.overrides)
        chosen = self._chosen_tasks()
        self._tasks = [task for task in chosen if not task.unsupported]
        self._skipped = [task for task in chosen if task.unsupported]
        self._passed_on += task_variable_arguments(options)
        self._passed_on += [f"--agent={read.agent}"] if read.agent else []
        self._passed_on += [f"--agent-command={read.agent_command}"] if read.agent_command else []
        self._passed_on += [f"--attempts={read.attempts}"] if read.attempts is not None else []
        backends = backend_arguments(task.environment.backend for task in self._tasks)
        self._passed_on += [f"--backend={read.backend}"] if read.backend else backends

    def assignments(self) -> list[Assignment]:
        options = self._options
        if options.retry_runs:
            return self._retries(options.retry_runs)
        groups: list[tuple[Sequence[Task], Sequence[str]]] = [([*self._tasks, *self._skipped], self._models)]
        if not (in_band := options.run_in_band or options.sync):
            # Each variant has models of its own, which a --model would replace.
            models = self._models or (() if self.bench.variants else self.bench.models)
            # Skipped tasks go with the first, to be noted there: otherwise the pulled results would look whole.
            parts = [[self._tasks[0], *self._skipped], *([task] for task in self._tasks[1:])]
            groups = [(part, each) for part in parts for each in [[model] for model in models] or [[]]]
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
        command = [*layout.LEMANS, *self._command(self._tasks, self._models, 1), *ours]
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
            if task.broken:
                raise ConfigError(f"{task.directory}: {task.unsupported}. Mend it, or name the other tasks")
            if task.unsupported:
                print(one_line(f"lemans-remote: {task.name} is skipped: {task.unsupported}", 600), file=sys.stderr)
        if all(task.unsupported for task in tasks):
            raise ConfigError(f"{self.bench.directory} has no task to run. `lemans tasks` lists its tasks and tags")
        return tasks

    def _retries(self, runs: Path) -> list[Assignment]:
        tasks = {task.name: task for task in self._tasks}
        # The trials that each retry could replace. One of another model replaces none.
        invalid: dict[tuple[str, str | None], list[Row]] = {}
        for row in pulling.due(runs, tasks):
            if row.variant and self.bench.variants and row.variant not in self.bench.variants:
                continue
            for model in self._models or [row.model]:
                invalid.setdefault((row.task, model), []).extend([row] if model == row.model else [])
        for rows in invalid.values():
            first = min((row.attempt or 1 for row in rows), default=1)
            rows[:] = [row for row in rows if (row.attempt or 1) == first]
        in_band = self._options.run_in_band or self._options.sync
        assignments = []
        for pairs in filter(None, [list(invalid)] if in_band else [[pair] for pair in invalid]):
            commands = []
            whole: dict[str | None, list[Task]] = {}
            for name, model in pairs:
                cells = self._cells(invalid[name, model])
                for attempt, number, count in cells:
                    # The shard takes its own part of the share.
                    command = self._command([tasks[name]], [model] if model else [], len(invalid) * len(cells), count)
                    commands.append([*command, f"--attempts={attempt}", f"--shard={number}/{count}"])
                if not cells:
                    whole.setdefault(model, []).append(tasks[name])
            for model, chosen in whole.items():
                commands.append(self._command(chosen, [model] if model else [], len(invalid), len(chosen)))
            chosen = [tasks[name] for name in dict.fromkeys(name for name, _ in pairs)]
            models = list(dict.fromkeys(model for _, model in pairs if model))
            retried = [row.trial for pair in pairs for row in invalid[pair]]
            assignments.append(Assignment(chosen, models, commands, retried=retried))
        return assignments

    def _cells(self, rows: Sequence[Row]) -> list[tuple[int, int, int]]:
        """For each trial, the attempts and the shard that hold just its variant and attempt; none if no cut is needed.

        A try replaces only one of its own attempt, and the other variants must not be paid for again.
        """
        variants: list[str | None] = [*self.bench.variants] or [None]
        cells = set()
        for row in rows:
            attempt = row.attempt or 1
            if row.variant in variants and attempt * len(variants) > 1:
                cells.add((attempt, attempt * (variants.index(row.variant) + 1), attempt * len(variants)))
        return sorted(cells)


def _shard(attempt: int, attempts: int) -> list[str]:
    return [f"--attempts={attempts}", f"--shard={attempt}/{attempts}"] if attempts > 1 else []


def _read_args(options: argparse.Namespace) -> tuple[argparse.Namespace, list[str]]:
    """Takes the flags that shape the fan-out out of --args."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for repeatable in ("--task", "--tag", "--model", "--env"):
        parser.add_argument(repeatable, action="append", default=[])
    for single in ("--agent", "--agent-command", "--backend", "--bench", "--runs-dir", "--shard"):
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
