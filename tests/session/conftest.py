import pytest


@pytest.fixture
def project(pytester):
    from tests.session.project import Project

    return Project(pytester)


@pytest.fixture(params=["-n0", "-n1"])
def workers(request):
    """Without a worker and with one. A test whose trials must meet asks for two itself."""
    return request.param
