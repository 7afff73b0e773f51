"""What is checked once, before the first trial."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_lemans.errors import ConfigError, LemansError, UnsupportedError
from pytest_lemans.gateway.client import GatewayClient
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.runner import Runner
from pytest_lemans.text import one_line
from pytest_lemans.trial.preflight import preflight


def check_tasks(cells: Sequence[Cell], runner: Runner, *, only_support: bool = False) -> dict[str, str]:
    """Why each cell that cannot run here is skipped, by node id. Any other fault is raised, unless `only_support`."""
    reasons = {}
    for kind, cell in {_kind(cell): cell for cell in cells}.items():
        if cell.task.unsupported:
            reasons[kind] = cell.task.unsupported
            continue
        request = runner.request(cell)
        try:
            preflight(request)
        except UnsupportedError as error:
            reasons[kind] = str(error)
        except LemansError:
            if not only_support:
                raise
    return {cell.nodeid: one_line(reasons[_kind(cell)], 600) for cell in cells if _kind(cell) in reasons}


def _kind(cell: Cell) -> tuple[object, ...]:
    """Cells that one check speaks for. A probe or a mutant has its task's name, and steps with needs of their own."""
    task = cell.task
    return task.name, id(task.steps), task.environment.backend, task.agent.name, task.variant, cell.model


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
