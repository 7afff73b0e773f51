import pytest


@pytest.fixture(params=["shared", "fresh"])
def isolation(request):
    return request.param
