import pytest

from pytest_lemans.sandboxes.local.backend import LocalBackend
from tests.support.sandboxes import local_spec


@pytest.fixture
def start_local():
    started = []

    def start(*arguments, **fields):
        started.append(LocalBackend().start(local_spec(*arguments, **fields)))
        return started[-1]

    yield start
    for sandbox in started:
        sandbox.stop()


@pytest.fixture
def sandbox(start_local):
    return start_local()
