import pytest


@pytest.fixture
def project(pytester):
    from tests.session.project import Project

    return Project(pytester)


@pytest.fixture(params=["-n0", "-n2"])
def workers(request):
    return request.param
