"""Checks a trajectory with Harbor's own validator, whose wheel `bin/setup test` unpacks into the environment."""

import os
import sys
from pathlib import Path

import pytest

HARBOR = Path(sys.prefix, "harbor-reference")


def assert_valid(trajectory):
    if not HARBOR.is_dir():
        complain = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        complain("Harbor's validator is not installed; run bin/setup test")
    if str(HARBOR) not in sys.path:
        sys.path.append(str(HARBOR))
    from harbor.utils.trajectory_validator import TrajectoryValidator

    validator = TrajectoryValidator()
    assert validator.validate(trajectory), validator.get_errors()
