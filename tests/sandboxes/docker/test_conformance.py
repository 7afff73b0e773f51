import hashlib

import pytest

from pytest_lemans.bench.task import Image
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.docker.engine import connect
from pytest_lemans.sandboxes.leftovers import RUN
from pytest_lemans.testing.conformance import BackendConformance, BackendUnderTest
from tests.support.docker import test_image


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    dockerfile = tmp_path_factory.mktemp("image") / "Dockerfile"
    dockerfile.write_text(f"FROM {test_image('plain')}\nWORKDIR /app\n")
    return Image(hashlib.sha256(dockerfile.read_bytes()).hexdigest(), dockerfile=dockerfile)


class TestDocker(BackendConformance):
    @pytest.fixture
    def backend_under_test(self, sandbox_labels, image):
        def kill(_):
            for container in connect().containers(filters={"label": f"{RUN}={sandbox_labels[RUN]}"}):
                connect().kill(container)

        return BackendUnderTest(DockerBackend(), kill, image)
