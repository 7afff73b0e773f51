"""The conformance suite that every backend passes. See `conformance.BackendConformance`."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{module}" for module in ("commands", "helpers", "lifetime", "network", "transfers", "users"))
)
