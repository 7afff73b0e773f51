"""What the `daytona` fixture yields with LEMANS_TEST_DAYTONA=1."""

import os

import pytest


def real_service_wanted():
    return os.environ.get("LEMANS_TEST_DAYTONA") == "1"


class RealService:
    """A test that looks inside the service, or makes it misbehave, is skipped at that point."""

    def __init__(self):
        if not os.environ.get("DAYTONA_API_KEY"):
            pytest.fail("LEMANS_TEST_DAYTONA=1 needs DAYTONA_API_KEY.", pytrace=False)

    @property
    def environment(self):
        return {name: value for name, value in os.environ.items() if name.startswith("DAYTONA_")}

    def reset(self):
        """The account is not ours to empty."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        pytest.skip(f"only the stand-in for Daytona has `{name}`")

    def __setattr__(self, name, value):
        pytest.skip(f"only the stand-in for Daytona has `{name}`")
