import os
import signal

import pytest

from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.testing.conformance import BackendConformance, BackendUnderTest


class TestLocal(BackendConformance):
    @pytest.fixture
    def backend_under_test(self):
        return BackendUnderTest(LocalBackend(), kill=lambda sandbox: os.kill(sandbox._server_pid, signal.SIGKILL))
