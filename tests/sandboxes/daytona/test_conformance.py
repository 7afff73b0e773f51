import pytest

from pytest_lemans.bench.task import Image
from pytest_lemans.sandboxes.daytona.backend import DaytonaBackend
from pytest_lemans.testing.conformance import BackendConformance, BackendUnderTest


class TestDaytona(BackendConformance):
    @pytest.fixture
    def backend_under_test(self, daytona, tmp_path):
        dockerfile = tmp_path / "Dockerfile"
        dockerfile.write_text("FROM python:3.12-slim\nWORKDIR /app\n")
        image = Image("conformance", dockerfile=dockerfile)
        return BackendUnderTest(DaytonaBackend(), lambda sandbox: daytona.kill(sandbox._machine.id), image)
