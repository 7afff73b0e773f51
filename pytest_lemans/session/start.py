"""Sets a pytest session up to run a bench."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

import pytest

from pytest_lemans.session import options
from pytest_lemans.session.arguments import BenchRequest, aim_at
from pytest_lemans.session.board import notices
from pytest_lemans.session.collection import TrialCollection
from pytest_lemans.session.extensions import load_extension
from pytest_lemans.session.interrupts import Interrupts
from pytest_lemans.session.journal import Journal
from pytest_lemans.session.quick_imports import quick_imports
from pytest_lemans.session.runner import Runner
from pytest_lemans.session.scheduling import PausingWorker
from pytest_lemans.session.workers import follow_controller, plan_from_controller
from pytest_lemans.text import one_line


def start(config: pytest.Config, request: BenchRequest) -> None:
    resources = ExitStack()
    config.add_cleanup(resources.close)
    for file in options.required_files(config):
        load_extension(config.pluginmanager, file)
    handed_down = plan_from_controller(config)
    if not handed_down:
        with quick_imports():
            from pytest_lemans.session import leading
    plan = handed_down or leading.make_plan(config, request, resources)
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
    else:
        leading.lead(config, plan, runner, interrupts)


def _progress_to_terminal(resources: ExitStack, journal: Journal) -> Callable[[str], None]:
    """Takes a copy of standard error now, since pytest captures it while a trial runs. Workers share it."""
    terminal = resources.enter_context(open(os.dup(2), "wb", buffering=0))  # noqa: SIM115

    def show(line: str) -> None:
        text = f"lemans: {one_line(line)}"
        if not notices.post(journal, text):
            with suppress(OSError, ValueError):
                terminal.write(f"{text}\n".encode())

    return show
