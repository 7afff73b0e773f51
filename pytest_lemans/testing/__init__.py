"""The conformance suite that every backend passes. See `conformance.BackendConformance`."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.conformance")
