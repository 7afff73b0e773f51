"""What is checked once, before the first trial."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_lemans.errors import ConfigError
from pytest_lemans.gateway.client import GatewayClient
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.runner import Runner
from pytest_lemans.trial.preflight import preflight


def check_tasks(cells: Sequence[Cell], runner: Runner) -> None:
    for cell in {
        (cell.task.name, cell.task.agent.name, cell.task.variant, cell.model): cell for cell in cells
    }.values():
        preflight(runner.request(cell))


def check_models(cells: Sequence[Cell], gateway: GatewayClient) -> None:
    """A task's own bench file can price a model differently."""
    priced = dict.fromkeys((cell.model, cell.task.agent.prices_of(cell.model)) for cell in cells if cell.model)
    for model, prices in priced:
        gateway.check(model, prices)


def check_runs_directory(runs: Path) -> None:
    try:
        runs.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=runs).close()
    except OSError as error:
        raise ConfigError(
            f"trials cannot be stored in {runs}: {error.strerror}. Name another folder with --lemans-runs-dir"
        ) from error
