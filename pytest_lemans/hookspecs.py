"""The hooks that an extension implements, in a `conftest.py`, an installed plugin or a `--lemans-require` file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_lemans.agents.protocol import Agent
    from pytest_lemans.sandboxes.protocol import Backend


@pytest.hookspec
def pytest_lemans_agents() -> Mapping[str, type[Agent]] | None:
    """Return agent classes by the name that `agent.name` and `--lemans-agent` use.

    They are laid over the built-in agents. Where two plugins give one name, the one registered later wins.
    """


@pytest.hookspec
def pytest_lemans_backends() -> Mapping[str, type[Backend]] | None:
    """Return backend classes by the name that `environment.backend` and `--lemans-backend` use.

    They are laid over the built-in backends. Where two plugins give one name, the one registered later wins.
    """
