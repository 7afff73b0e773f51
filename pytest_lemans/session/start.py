"""Sets a pytest session up to run a bench."""

import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Overrides
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.session import options
from pytest_lemans.session.arguments import BenchRequest, aim_at
from pytest_lemans.session.board import notices
from pytest_lemans.session.board.plugin import attach
from pytest_lemans.session.collection import TrialCollection
from pytest_lemans.session.controller import CONTROLLER, Controller
from pytest_lemans.session.dry_run import DryRun
from pytest_lemans.session.extensions import load_extension
from pytest_lemans.session.fronted import FRONT
from pytest_lemans.session.grid import cells_from, cells_of
from pytest_lemans.session.interrupts import Interrupts
from pytest_lemans.session.journal import Journal
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.runner import Runner
from pytest_lemans.session.scheduling import PausingWorker
from pytest_lemans.session.shards import Shard
from pytest_lemans.session.workers import follow_controller, plan_from_controller
from pytest_lemans.text import one_line


def start(config: pytest.Config, request: BenchRequest) -> None:
    resources = ExitStack()
    config.add_cleanup(resources.close)
    for file in options.required_files(config):
        load_extension(config.pluginmanager, file)
    handed_down = plan_from_controller(config)
    plan = handed_down or _make_plan(config, request, resources)
    if plan is None:
        return

    aim_at(config, request, plan.bench.directory, [task.directory for task in plan.bench.tasks])
    for tag in sorted({tag for task in plan.bench.tasks for tag in task.tags}):
        config.addinivalue_line("markers", f"{one_line(tag)}: a tag of the bench's tasks")
    runner = Runner(config, plan, _progress_to_terminal(resources, plan.journal))
    interrupts = Interrupts(impatient=not handed_down)
    resources.enter_context(interrupts.handled())
    config.pluginmanager.register(TrialCollection(plan, runner, only_trials=request.by_flag))
    if handed_down:
        follow_controller(plan)
        config.pluginmanager.register(PausingWorker())
    elif plan.options.dry_run:
        config.pluginmanager.register(DryRun(config, plan, runner))
    else:
        config.stash[CONTROLLER] = Controller(config, plan, runner, interrupts)
        config.pluginmanager.register(config.stash[CONTROLLER])
        attach(config, config.stash[CONTROLLER])


def _progress_to_terminal(resources: ExitStack, journal: Journal) -> Callable[[str], None]:
    """Takes a copy of standard error now, since pytest captures it while a trial runs. Workers share it."""
    terminal = resources.enter_context(open(os.dup(2), "wb", buffering=0))  # noqa: SIM115

    def show(line: str) -> None:
        text = f"lemans: {one_line(line)}"
        if not notices.post(journal, text):
            with suppress(OSError, ValueError):
                terminal.write(f"{text}\n".encode())

    return show


def _make_plan(config: pytest.Config, request: BenchRequest, resources: ExitStack) -> Plan | None:
    chosen = options.read(config)
    # An IDE's "Run All" must be free.
    agent = "oracle" if request.by_ini and not chosen.agent and not chosen.models else chosen.agent
    overrides = Overrides(
        agent=agent,
        models=chosen.models,
        backend=chosen.backend,
        isolation=chosen.isolation,
        max_output_tokens=chosen.max_output_tokens,
    )
    bench = load_bench(request.path, overrides)
    if not bench.tasks:
        if request.by_flag or request.by_ini:
            raise ConfigError(f"{bench.directory} has no tasks: add one as tasks/NAME/instruction.md")
        # Other tools have a bench.yml too.
        return None
    front = config.stash.get(FRONT, None)
    grid = cells_from(front.cells(bench), config) if front and front.cells else cells_of(bench, chosen, config)
    shard = Shard.of(*chosen.shard, grid) if chosen.shard else None
    cells = {cell.nodeid: cell for cell in grid if not shard or shard.holds(cell)}
    elsewhere = tuple(cell for cell in grid if cell.nodeid not in cells)
    if shard and chosen.max_cost is not None:
        paying = [
            cell.nodeid in cells
            for cell in grid
            if cell.task.agent.name not in REFERENCE_AGENTS and not cell.task.unsupported
        ]
        chosen = chosen._replace(max_cost=chosen.max_cost * sum(paying) / max(len(paying), 1))
    journal = Journal.open()
    resources.callback(journal.discard)
    return Plan(
        secrets.token_hex(8),
        bench,
        chosen,
        cells,
        journal,
        shuffled=front is not None,
        shard=shard,
        elsewhere=elsewhere,
    )
