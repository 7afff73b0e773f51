"""What only the controller sets up. Workers never import this, nor all that reads a bench or writes a summary."""

import secrets
from contextlib import ExitStack

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Overrides
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.session import options
from pytest_lemans.session.arguments import BenchRequest
from pytest_lemans.session.board.plugin import attach
from pytest_lemans.session.controller import CONTROLLER, Controller
from pytest_lemans.session.dry_run import DryRun
from pytest_lemans.session.fronted import FRONT
from pytest_lemans.session.grid import cells_from, cells_of
from pytest_lemans.session.interrupts import Interrupts
from pytest_lemans.session.journal import Journal
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.runner import Runner
from pytest_lemans.session.shards import Shard


def make_plan(config: pytest.Config, request: BenchRequest, resources: ExitStack) -> Plan | None:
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
    options.announce(config, config.option)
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
        hidden=front.hidden if front else (),
    )


def lead(config: pytest.Config, plan: Plan, runner: Runner, interrupts: Interrupts) -> None:
    if plan.options.dry_run:
        config.pluginmanager.register(DryRun(config, plan, runner))
    else:
        config.stash[CONTROLLER] = Controller(config, plan, runner, interrupts)
        config.pluginmanager.register(config.stash[CONTROLLER])
        attach(config, config.stash[CONTROLLER])
