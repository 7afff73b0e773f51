import pytest


@pytest.fixture(params=["shared", "sealed"])
def isolation(request):
    return request.param
