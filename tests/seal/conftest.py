import pytest

pytest.register_assert_rewrite("tests.seal.attempts")


@pytest.fixture(params=["shared", "fresh"])
def isolation(request):
    return request.param
