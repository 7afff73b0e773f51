"""Sets a pytest session up to run a bench."""

from contextlib import ExitStack

import pytest

from pytest_lemans.session import options
from pytest_lemans.session.arguments import BenchRequest, aim_at
from pytest_lemans.session.collection import TrialCollection
from pytest_lemans.session.extensions import load_extension
from pytest_lemans.session.interrupts import Interrupts
from pytest_lemans.session.runner import Runner
from pytest_lemans.session.workers import from_controller
from pytest_lemans.text import one_line


def start(config: pytest.Config, request: BenchRequest) -> None:
    resources = ExitStack()
    config.add_cleanup(resources.close)
    for file in options.required_files(config):
        load_extension(config.pluginmanager, file)
    handed_down = from_controller(config)
    interrupts = Interrupts(impatient=not handed_down)
    if handed_down:
        plan, link = handed_down
        runner = Runner(plan, config.hook, link)
    else:
        # Workers never load this, nor all that reads a bench or writes a summary.
        from pytest_lemans.session.controller import lead, make_plan

        if not (made := make_plan(config, request, resources)):
            return
        plan, runner = made, lead(config, made, interrupts, resources).runner

    aim_at(config, request, plan.bench.directory, [task.directory for task in plan.bench.tasks])
    for tag in sorted({tag for task in plan.bench.tasks for tag in task.tags}):
        config.addinivalue_line("markers", f"{one_line(tag)}: a tag of the bench's tasks")
    resources.enter_context(interrupts.handled())
    config.pluginmanager.register(TrialCollection(plan, runner, only_trials=request.by_flag))
